"""Refuses a flag that the other flags would leave without effect, since whoever gave it expects something else.

Only what an operator started is checked. A launcher has done so for its children, and hands each of them its whole
settings and environment. A limit that merely never binds, such as `--video-frames` for a text model, is kept.
"""

import difflib
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from baton.flags import flag_name, variable_name
from baton.launcher.placement.cluster_layout import spans_gpus
from baton.launcher.settings import RaySettings, RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.protocol.scaling import RoleCounts
from baton_common.settings import (
    DiscoverySettings,
    EngineKind,
    ExternalEngineSettings,
    KernelBackendName,
    MasterSettings,
    ModelSettings,
    NodeSettings,
)
from baton_common.system.numa import named_domains

logger = logging.getLogger(__name__)


def check_model(model: ModelSettings) -> None:
    if Path(model.model).expanduser().exists():
        _refuse(model, ["revision"], f"{model.model} is on this disk, and not the name of a model on the hub")


def check_master(master: MasterSettings, discovery: DiscoverySettings) -> None:
    if discovery.config_server is None:
        _refuse(master, ["announce_url"], "there is no --config-server")


def check_ray(ray: RaySettings, node: NodeSettings) -> None:
    if ray.ray_address is None:
        _refuse(ray, ["ray_placement", "master_cpus"], "there is no --ray-address")
    elif named_domains(node.numa):
        _refuse(node, ["numa"], "Ray places the nodes, and knows no NUMA domains")


def check_per_role(per_role: RoleParallelSettings, counts: RoleCounts) -> None:
    present = {role for role, count in counts.items() if count}
    for role in ("prefill", "decode"):
        if role not in present:
            reason = f"there is no {role} node; --tp and --pp are for nodes of every role"
            _refuse(per_role, [f"{role}_tp", f"{role}_pp"], reason)


def check_routing(master: MasterSettings, backend: ExternalEngineSettings) -> None:
    """Checks a master's flags against its engine. Nodes of any role may join later, but none with another engine."""
    if backend.backend == EngineKind.BATON:
        _refuse(master, ["allowed_backend_options"], "Baton's own engine takes no backend_options")
    else:
        _refuse(
            master, ["handoff", "auto_balance", "no_kv_replication"], f"with {backend.backend} all nodes are unified"
        )


def check_node(node: NodeSettings, backend: ExternalEngineSettings, most_ranks: int, *, on_ray: bool = False) -> None:
    """Checks a node's flags. `external_node.selection` checks those that only some other engines support."""
    if node.devices and not any(node.device in (name, name.partition(":")[0]) for name in _devices(node)):
        _refuse(node, ["device"], f"--devices is {node.devices}")
    if backend.backend == EngineKind.BATON:
        if most_ranks == 1:
            _refuse(node, ["tp_master_addr"], "without --tp or --pp a node has one rank")
    else:
        _check_other_engine(node, backend, on_ray=on_ray)
    if node.no_prefix_cache:
        _refuse(node, ["kv_cache_dir", "kv_host_gb"], "--no-prefix-cache is given")
    if node.kv_cache_dir is None:
        _refuse(node, ["kv_cache_gb"], "there is no --kv-cache-dir")
    only_gpus = all(name.startswith("cuda") for name in _devices(node))
    if named_domains(node.numa) and (only_gpus or backend.backend != EngineKind.BATON):
        _refuse(node, ["numa"], "only Baton's own engine on a CPU is pinned")
    if node.kernels in (KernelBackendName.CUDA, KernelBackendName.REFERENCE) or only_gpus:
        _refuse(node, ["cpu_isa"], "the cpu kernels are not used")
    if all(name == "cpu" for name in _devices(node)) or node.kernels is KernelBackendName.CPU:
        _refuse(node, ["gpu_memory_utilization"], "no GPU is used; on a CPU, give --kv-memory-fraction or --kv-tokens")
    elif only_gpus:
        _refuse(node, ["kv_memory_fraction"], "the KV is on a GPU; give --gpu-memory-utilization or --kv-tokens")


def _check_other_engine(node: NodeSettings, backend: ExternalEngineSettings, *, on_ray: bool) -> None:
    # --advertise is allowed, since the Helm chart gives it to every node.
    _refuse(node, ["kv_transport", "kv_listen", "no_kv_encryption"], f"with {backend.backend} no KV moves")
    own = ["tp_master_addr", "latent_tokens", "kv_cache_dir", "kv_host_gb"]
    _refuse(node, own, f"it is for Baton's own engine, and not for {backend.backend}")
    threads = ["cores"] if on_ray else ["cores", "threads"]  # on Ray, --threads is how many CPUs to reserve
    if backend.backend_url is not None:
        hardware = ["devices", "device", "gpu_memory_utilization", "kv_memory_fraction"]
        _refuse(node, [*threads, *hardware, "chunk_tokens"], "the engine at --backend-url is already running")
        return
    if backend.backend != EngineKind.LLAMA_CPP:
        _refuse(node, threads, f"{backend.backend} counts its own threads")
    if backend.backend != EngineKind.VLLM:
        _refuse(node, ["kv_memory_fraction"], f"the pool of {backend.backend} is sized by --kv-tokens")


def check_devices_are_used(node: NodeSettings, backend: ExternalEngineSettings) -> None:
    """Only for a standalone node. Under `baton serve`, spare devices are for nodes that `baton scale` adds."""
    spare = _devices(node)[node.ranks :]
    ranks = "one rank" if node.ranks == 1 else f"{node.ranks} ranks"
    if spare and not spans_gpus(backend, _devices(node)):
        flag = _given_as("devices" if node.devices else "device")
        raise SetupError(f"{flag} would leave {spare[0]} unused, since the node has {ranks}; raise --tp or --pp.")
    if len(domains := named_domains(node.numa)) > node.ranks:
        raise SetupError(f"{_given_as('numa')} names {len(domains)} domains, but the node has {ranks}; give one each.")


def check_split_variables(role: str, node: NodeSettings) -> None:
    """Refuses `BATON_*` variables that seem to apply to a prefill or decode node, but that its command ignores."""
    for field in fields(ExternalEngineSettings):
        variable = variable_name(field.name)
        if os.environ.get(variable, "").lower() not in ("", EngineKind.AUTO, EngineKind.BATON):
            raise SetupError(f"{variable} would have no effect, since only `baton unified` runs another engine.")
    for name, value in (("tp", node.tp), ("pp", node.pp)):
        variable = variable_name(f"{role}_{name}")
        if os.environ.get(variable, "") not in ("", str(value)):
            raise SetupError(f"{variable} would have no effect, since it is for `baton serve`; give --{name}.")


def note_memory_flag(asked: NodeSettings, devices: Collection[str]) -> None:
    """Only warns, since with `--device auto` one command line serves hosts both with and without a GPU."""
    if all(name == "cpu" for name in devices) and _is_given(asked, "gpu_memory_utilization"):
        logger.warning("--gpu-memory-utilization has no effect on the CPU, where --kv-memory-fraction sizes the pool")
    if all(name.startswith("cuda") for name in devices) and _is_given(asked, "kv_memory_fraction"):
        logger.warning("--kv-memory-fraction has no effect on a GPU, where --gpu-memory-utilization sizes the pool")


def unknown_variables(known: Collection[str]) -> list[str]:
    """A warning for each unknown `BATON_*` variable. Kubernetes sets some for a Service named baton, so no error."""
    prefix, warnings = variable_name(""), []
    names = [each.removeprefix(prefix) for each in known]
    for variable in sorted(os.environ):
        if variable.startswith(prefix) and variable not in known:
            near = difflib.get_close_matches(variable.removeprefix(prefix), names, 1, cutoff=0.8)
            hint = f"; did you mean {prefix}{near[0]}?" if near else "."
            warnings.append(f"{variable} is ignored, since no command has such a flag{hint}")
    return warnings


def _refuse(settings: Any, names: Sequence[str], reason: str) -> None:
    for name in names:
        if _is_given(settings, name):
            raise SetupError(f"{_given_as(name)} would have no effect, since {reason}.")


def _is_given(settings: Any, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(type(settings), name))


def _given_as(name: str) -> str:
    """The flag's name, and its variable's if that is set, since an old export is easy to forget."""
    return flag_name(name) + (f" ({variable_name(name)})" if os.environ.get(variable_name(name)) else "")


def _devices(node: NodeSettings) -> list[str]:
    return [name.strip() for name in (node.devices or node.device).split(",") if name.strip()]
