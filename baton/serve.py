"""`baton serve`: a whole cluster from one command, with its nodes on this machine or on Ray."""

import logging
import secrets
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from baton.children import Child
from baton.flags import to_arguments, to_environment
from baton.fleet.layout import Layout
from baton.fleet.local import LocalHosts
from baton.fleet.master import Master
from baton.fleet.nodes import Fleet
from baton.fleet.replicas import Hosts
from baton.fleet.settings import LayoutSettings, RaySettings
from baton.fleet.supervisor import Supervisor
from baton.on_ray.connection import connected
from baton.token_file import leaving_token
from baton.welcome import is_ready, welcome
from common.checkpoint import Checkpoint
from common.endpoint import Endpoint
from common.messages import Address, RoleName
from common.network import listen, local_address
from common.scaling import Counts, describe_counts
from common.settings import (
    DiscoverySettings,
    LogSettings,
    MasterSettings,
    ModelSettings,
    NodeSettings,
    SecuritySettings,
    TlsSettings,
)
from model_engine.models import model_family

log = logging.getLogger(__name__)


class _Terminated(BaseException):
    """To SIGTERM what `KeyboardInterrupt` is to SIGINT."""


def run_cluster(
    counts: Counts,
    model: ModelSettings,
    master: MasterSettings,
    node: NodeSettings,
    sides: LayoutSettings,
    ray: RaySettings,
    tls: TlsSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
) -> None:
    layout = Layout(node, sides)
    layout.check(counts)
    master = replace(master, served_model_name=master.served_model_name or model.model)
    # A config server and its other clients could not know a token that is made here.
    makes_token = not (security.cluster_token or security.insecure or discovery.config_server)
    own_token = secrets.token_hex(32) if makes_token else None
    tls_ca = security.tls_ca or tls.tls_cert
    security = replace(security, cluster_token=security.cluster_token or own_token, tls_ca=tls_ca and tls_ca.absolute())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)

    with suppress(KeyboardInterrupt, _Terminated), ExitStack() as stack:
        # Bound here, so that a busy port is known before any download, and stays ours while a master restarts.
        listener = stack.enter_context(listen(Address(master.host, master.port), "--port", security))
        endpoint = for_nodes = Endpoint(local_address(listener), tls.tls_cert is not None, tls.tls_cert)
        endpoint.tls()
        if own_token is not None:
            stack.enter_context(leaving_token(endpoint.address, own_token))

        def child(command: str, *groups: Any, flags: Sequence[str], inherited: tuple[int, ...] = ()) -> Child:
            groups = (*groups, discovery, security, logs)
            return Child(command, [*to_arguments(*groups), *flags], to_environment(*groups), inherited)

        def node_command(role: RoleName, settings: NodeSettings, flags: Sequence[str]) -> Child:
            return child(role, nodes_model, settings, flags=[f"--master={for_nodes}", *flags])

        hosts: Hosts = LocalHosts(node_command)
        if ray.ray_address is not None:
            bound = Address(*listener.getsockname()[:2])
            hosts, address = stack.enter_context(connected(ray, node, bound, security, node_command))
            for_nodes = replace(endpoint, address=address)
        own_model, nodes_model = _find(model, nodes_are_here=ray.ray_address is None)

        log.info("starting a master and %s", describe_counts(counts))
        fleet = stack.enter_context(closing(Fleet(hosts)))
        descriptor = listener.fileno()
        command = child("master", own_model, master, tls, flags=[f"--listen-fd={descriptor}"], inherited=(descriptor,))
        head = stack.enter_context(Master(command, sum(counts.values())))
        supervisor = Supervisor(head, fleet, layout)
        try:
            supervisor.start(counts, lambda: is_ready(endpoint))
            welcome(endpoint, Checkpoint(own_model), master)
            supervisor.run()
        except (_Terminated, KeyboardInterrupt) as stop:  # the nodes go last, since the master needs them to finish
            listener.close()
            head.stop(master.shutdown_timeout if isinstance(stop, _Terminated) else 0)


def _find(model: ModelSettings, *, nodes_are_here: bool) -> tuple[ModelSettings, ModelSettings]:
    """Fetches the model once, and returns settings for the master and for the nodes, which all name one revision."""
    log.info("looking for %s", model.model)
    checkpoint = Checkpoint(model)
    model_family(checkpoint)
    here = replace(
        model,
        model=str((checkpoint.gguf_file or checkpoint.folder).absolute()),
        tokenizer=str(checkpoint.tokenizer_folder.absolute()),
        max_model_len=checkpoint.max_model_len,
        cache_dir=model.cache_dir and model.cache_dir.absolute(),
    )
    if nodes_are_here:
        log.info("the weights are %.0f MB", sum(file.stat().st_size for file in checkpoint.weight_files) / 1e6)
        return here, here
    # Other hosts fetch for themselves what came from the hub, whose folders are named for their commits.
    there = here if _is_path(model.model) else replace(here, model=model.model, revision=checkpoint.folder.name)
    return here, there if model.tokenizer and _is_path(model.tokenizer) else replace(there, tokenizer=model.tokenizer)


def _is_path(name: str) -> bool:
    return Path(name).expanduser().exists()


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Terminated
