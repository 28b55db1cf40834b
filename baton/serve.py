"""`baton serve`: a whole cluster on this machine."""

import logging
import secrets
import signal
from contextlib import ExitStack, suppress
from dataclasses import replace
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

from baton.children import Child, Children
from baton.flags import to_arguments, to_environment
from baton.restarts import Restarts
from baton.token_file import leaving_token
from baton.welcome import POLL_S, is_ready, welcome
from common.checkpoint import Checkpoint
from common.endpoint import Endpoint
from common.errors import SetupError
from common.messages import Address
from common.network import kv_addresses, listen, local_address
from common.settings import (
    GPU_UTILIZATION,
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


def serve_locally(
    counts: dict[str, int],
    model: ModelSettings,
    master: MasterSettings,
    node: NodeSettings,
    tls: TlsSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
) -> None:
    roles = [role for role, count in counts.items() for _ in range(count)]
    if "unified" not in roles and not {"prefill", "decode"} <= set(roles):
        raise SetupError("A cluster needs both --prefill and --decode nodes, or --unified ones.")
    if kv_addresses(node)[1].port and len(roles) > 1:
        raise SetupError("Several nodes cannot share a port; give --advertise only a host.")
    master = replace(master, served_model_name=master.served_model_name or model.model)
    # A config server and its other clients could not know a token that is made here.
    makes_token = not (security.cluster_token or security.insecure or discovery.config_server)
    own_token = secrets.token_hex(32) if makes_token else None
    security = replace(
        security, cluster_token=security.cluster_token or own_token, tls_ca=security.tls_ca or tls.tls_cert
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)

    with suppress(KeyboardInterrupt, _Terminated), ExitStack() as stack:
        # Bound here, so that a busy port is known before any download, and stays ours while a master restarts.
        listener = stack.enter_context(listen(Address(master.host, master.port), "--port", security))
        endpoint = Endpoint(local_address(listener), tls.tls_cert is not None, tls.tls_cert)
        endpoint.tls()
        if own_token is not None:
            stack.enter_context(leaving_token(endpoint.address, own_token))
        model = _download(model)

        def child(command: str, *groups: Any, flags: list[str], inherited: tuple[int, ...] = ()) -> Child:
            groups = (model, *groups, discovery, security, logs)
            return Child(command, [*to_arguments(*groups), *flags], to_environment(*groups), inherited)

        log.info("starting a master and %s", ", ".join(f"{n} {role}" for role, n in counts.items() if n))
        handover = [f"--listen-fd={listener.fileno()}", f"--expected-nodes={len(roles)}"]
        head = child("master", master, tls, flags=handover, inherited=(listener.fileno(),))
        children = stack.enter_context(Children())
        children.start(head)
        for role in roles:
            children.start(child(role, _share_of(node, len(roles)), flags=[f"--master={endpoint}"]))

        try:
            while not is_ready(endpoint):
                if ended := children.next_exit(POLL_S):
                    raise SetupError(ended.reason)
            welcome(endpoint, Checkpoint(model), master)
            _supervise(children)
        except (_Terminated, KeyboardInterrupt) as stop:  # the nodes go last, since the master needs them to finish
            listener.close()
            children.stop(head, master.shutdown_timeout if isinstance(stop, _Terminated) else 0)


def _share_of(node: NodeSettings, count: int) -> NodeSettings:
    utilization = GPU_UTILIZATION if node.gpu_memory_utilization is None else node.gpu_memory_utilization
    return replace(node, kv_memory_fraction=node.kv_memory_fraction / count, gpu_memory_utilization=utilization / count)


def _download(model: ModelSettings) -> ModelSettings:
    """Fetches the model once, and returns settings that name its folders, so all children see one revision."""
    log.info("looking for %s", model.model)
    checkpoint = Checkpoint(model)
    model_family(checkpoint)
    log.info("the weights are %.0f MB", sum(file.stat().st_size for file in checkpoint.weight_files) / 1e6)
    path, tokenizer_folder = (
        (checkpoint.gguf_file or checkpoint.folder).absolute(),
        checkpoint.tokenizer_folder.absolute(),
    )
    return replace(model, model=str(path), tokenizer=str(tokenizer_folder), max_model_len=checkpoint.max_model_len)


def _supervise(children: Children) -> NoReturn:
    restarts = Restarts()
    while True:
        if ended := children.next_exit(restarts.wait_s(monotonic())):
            delay_s = restarts.schedule(ended.child, monotonic(), failed=ended.status != 0)
            log.log(
                logging.ERROR if ended.status else logging.INFO, "%s It starts again in %g s.", ended.reason, delay_s
            )
        for child in restarts.take_due(monotonic()):
            children.start(child)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Terminated
