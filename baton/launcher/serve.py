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

from baton import unused_flags
from baton.flags import to_arguments, to_environment
from baton.launcher.added_models import AddedModelHosts, added_model_nodes
from baton.launcher.backend_choice import choose_backend
from baton.launcher.children import ChildSpec, killing_leftover_children
from baton.launcher.on_ray.connection import ray_hosts
from baton.launcher.placement.cluster_layout import UNIFIED, ReplicaPlacer
from baton.launcher.placement.gpu_layout import fit_to_gpus
from baton.launcher.placement.local_hosts import LocalHostProvider
from baton.launcher.placement.numa_layout import fit_to_domains
from baton.launcher.replicas import HostProvider
from baton.launcher.settings import RaySettings, RoleParallelSettings
from baton.launcher.supervision.changes import pair_or_unified
from baton.launcher.supervision.master_process import MasterProcess
from baton.launcher.supervision.replica_set import SupervisedNodeSet
from baton.launcher.supervision.supervisor import Supervisor
from baton.launcher.token_file import publishing_token
from baton.launcher.welcome import is_ready, welcome
from baton.transformers_import import import_transformers
from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.adapters import adapter_paths, open_adapter
from baton_common.errors import SetupError
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import listen, local_address
from baton_common.protocol.messages import Address, RoleName
from baton_common.protocol.scaling import NewWeights, RoleCounts, describe_counts
from baton_common.settings import (
    DiscoverySettings,
    EngineKind,
    ExternalEngineSettings,
    LogSettings,
    MasterSettings,
    ModelSettings,
    NodeSettings,
    SecuritySettings,
    TlsSettings,
)
from baton_common.system.host import usable_cores
from baton_common.system.numa import named_domains, require_domain
from model_engine.backends import device_names
from model_engine.models import model_family

logger = logging.getLogger(__name__)

_PROCESSORS = "image_processor", "video_processor", "feature_extractor"


class _SigtermReceived(BaseException):
    """Raised on SIGTERM, as `KeyboardInterrupt` is on SIGINT."""


def run_cluster(
    counts: RoleCounts,
    add_models: Sequence[str],
    model: ModelSettings,
    master: MasterSettings,
    node: NodeSettings,
    backend: ExternalEngineSettings,
    per_role: RoleParallelSettings,
    ray: RaySettings,
    tls: TlsSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
) -> None:
    """Runs until a signal. Empty `counts` mean the backend's default nodes, or those that fit the GPUs or Ray."""
    unused_flags.check_model(model)
    unused_flags.check_master(master, discovery)
    unused_flags.check_ray(ray, node)
    added = added_model_nodes(add_models, model, node)
    for number in named_domains(node.numa):
        require_domain(number)
    if counts:  # checked now, so that a mistake is reported before any download
        ReplicaPlacer(node, per_role).check(counts)
        unused_flags.check_per_role(per_role, counts)
    master = replace(master, served_model_name=master.served_model_name or [model.model])
    # No token is generated with a config server, since it and its other clients could not know the token.
    makes_token = not (security.cluster_token or security.insecure or discovery.config_server)
    own_token = secrets.token_hex(32) if makes_token else None
    tls_ca = security.tls_ca or tls.tls_cert
    security = replace(security, cluster_token=security.cluster_token or own_token, tls_ca=tls_ca and tls_ca.absolute())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)

    with suppress(KeyboardInterrupt, _SigtermReceived), killing_leftover_children(), ExitStack() as stack:
        # Bound here, so that a busy port is known before any download, and stays ours while a master restarts.
        listener = stack.enter_context(listen(Address(master.host, master.port), "--port", security))
        endpoint = for_nodes = HttpEndpoint(local_address(listener), tls.tls_cert is not None, tls.tls_cert)
        endpoint.tls()
        if own_token is not None:
            stack.enter_context(publishing_token(endpoint.address, own_token))

        def child(command: str, *groups: Any, flags: Sequence[str], inherited: tuple[int, ...] = ()) -> ChildSpec:
            groups = (*groups, discovery, security, logs)
            return ChildSpec(command, [*to_arguments(*groups), *flags], to_environment(*groups), inherited)

        def node_command(role: RoleName, settings: NodeSettings, flags: Sequence[str]) -> ChildSpec:
            groups = (settings, backend) if role == "unified" else (settings,)
            return child(role, nodes_models[settings.weights_version], *groups, flags=[f"--master={for_nodes}", *flags])

        hosts: HostProvider = LocalHostProvider(node_command)
        if ray.ray_address is not None:
            bound = Address(*listener.getsockname()[:2])
            hosts, address = stack.enter_context(ray_hosts(ray, node, bound, security, node_command))
            for_nodes = replace(endpoint, address=address)

        logger.info("looking for %s", model.model)
        checkpoint, nodes_are_here = Checkpoint(model), ray.ray_address is None
        import_transformers(checkpoint, builds_model=backend.backend_url is None)
        for each in added:  # they start last, so a wrong name is better reported now
            Checkpoint(ModelSettings(each.source, cache_dir=model.cache_dir)).task  # noqa: B018
        for path in adapter_paths(model).values() if nodes_are_here else ():
            open_adapter(path)  # so that a mistake is reported before the model is downloaded
        backend = choose_backend(checkpoint, node, backend, security.tls_ca, is_here=nodes_are_here)
        generates = checkpoint.task == "generate"
        counts = counts if generates else counts or UNIFIED
        layout = ReplicaPlacer(node, per_role, backend, generates=generates)
        layout.check(expected := counts or layout.default_counts)
        unused_flags.check_per_role(per_role, expected)
        unused_flags.check_routing(master, backend)
        unused_flags.check_node(node, backend, layout.most_ranks(expected), on_ray=not nodes_are_here)
        master_model, nodes_model = _fetch_model(checkpoint, backend, nodes_are_here=nodes_are_here)
        master_models, nodes_models = {node.weights_version: master_model}, {node.weights_version: nodes_model}
        served = _all_but_weights(checkpoint)
        if nodes_are_here and backend.backend == EngineKind.BATON:
            asked, (node, counts) = node, fit_to_gpus(checkpoint, node, per_role, counts)
            unused_flags.note_memory_flag(asked, device_names(node))
            node = fit_to_domains(checkpoint, node, per_role, counts)
        elif nodes_are_here:  # other engines cannot share cores dynamically, so each gets a fixed part
            threads = (node.cores or usable_cores()) // expected["unified"]
            node = replace(node, threads=node.threads or max(1, threads))
        elif backend.backend == EngineKind.BATON and not counts and per_role == RoleParallelSettings():
            counts = pair_or_unified(hosts, layout)
            if counts != expected:
                logger.info("the layout is one unified node, since Ray has no room for a prefill and a decode node")
        layout, counts = ReplicaPlacer(node, per_role, backend, generates=generates), counts or expected

        logger.info("starting a master and %s", describe_counts(counts))
        replica_set = stack.enter_context(closing(SupervisedNodeSet(hosts)))
        added_hosts = AddedModelHosts(lambda flags: child("unified", flags=[f"--master={endpoint}", *flags]))
        added_set, fd = stack.enter_context(closing(SupervisedNodeSet(added_hosts))), listener.fileno()

        def master_command() -> ChildSpec:
            settings = master_models[layout.weights_version]  # the files of older weights may be gone by a restart
            return child("master", settings, master, tls, flags=[f"--listen-fd={fd}"], inherited=(fd,))

        def fetch_weights(weights: NewWeights) -> int:
            if backend.backend_url is not None:
                raise SetupError("The engine at --backend-url has its own weights.")
            new = Checkpoint(replace(model, model=weights.model, revision=weights.revision))
            if other := [part for part, content in _all_but_weights(new).items() if content != served[part]]:
                raise SetupError(f"{weights.model} has another {other[0]}; serve it as a further model, with --add-as.")
            version = max(nodes_models) + 1
            master_models[version], nodes_models[version] = _fetch_model(new, backend, nodes_are_here=nodes_are_here)
            return version

        master_process = MasterProcess(master_command, sum(counts.values()) + len(added))
        supervisor = Supervisor(stack.enter_context(master_process), replica_set, layout, added_set, fetch_weights)
        try:
            supervisor.start(counts, added, lambda: is_ready(endpoint))
            welcome(endpoint, Checkpoint(master_model), master, [each.name for each in added])
            supervisor.run()
        except (_SigtermReceived, KeyboardInterrupt) as stop:  # nodes stop last; the master's requests need them
            listener.close()
            master_process.stop(master.shutdown_timeout if isinstance(stop, _SigtermReceived) else 0)


def _all_but_weights(checkpoint: Checkpoint) -> dict[str, object]:
    """What the master has read of a checkpoint, and goes on using after an update."""
    return {
        "config": checkpoint.config_digest,
        "tokenizer": checkpoint.tokenizer_digest,
        "chat template": checkpoint.chat_template_source,
        "generation_config.json": checkpoint.generation_config | {"transformers_version": None},
        "processor config": [checkpoint.processor_config(part) for part in _PROCESSORS],
    }


def _fetch_model(
    checkpoint: Checkpoint, backend: ExternalEngineSettings, *, nodes_are_here: bool
) -> tuple[ModelSettings, ModelSettings]:
    """Downloads the model once, and returns settings for the master and for the nodes, pinned to one revision."""
    model, is_own = checkpoint.settings, backend.backend == EngineKind.BATON
    if is_own:
        model_family(checkpoint)
    here = replace(
        model,
        model=str((checkpoint.gguf_file or checkpoint.folder).absolute()),
        tokenizer=str(checkpoint.tokenizer_folder.absolute()),
        max_model_len=checkpoint.max_model_len,
        cache_dir=model.cache_dir and model.cache_dir.absolute(),
    )
    if nodes_are_here and is_own:
        files = [*checkpoint.weight_files, *checkpoint.dense_files.values()]
        logger.info("the weights are %.0f MB", sum(file.stat().st_size for file in files) / 1e6)
        return here, here
    # Other hosts and other engines download a hub model themselves, so they get its name and not our path.
    there = replace(here, max_model_len=model.max_model_len)
    if not _is_path(model.model):
        there = replace(there, model=model.model, revision=checkpoint.commit or model.revision)
    return here, there if model.tokenizer and _is_path(model.tokenizer) else replace(there, tokenizer=model.tokenizer)


def _is_path(name: str) -> bool:
    return Path(name).expanduser().exists()


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _SigtermReceived
