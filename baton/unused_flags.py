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
from baton.launcher.placement.cluster_layout import spans_cards
from baton.launcher.settings import LayoutSettings, RaySettings
from baton_common.errors import SetupError
from baton_common.protocol.scaling import RoleCounts
from baton_common.settings import (
    BackendName,
    BackendSettings,
    DiscoverySettings,
    KernelChoice,
    MasterSettings,
    ModelSettings,
    NodeSettings,
)

log = logging.getLogger(__name__)


def check_model(model: ModelSettings) -> None:
    if Path(model.model).expanduser().exists():
        _refuse(model, ["revision"], f"{model.model} is on this disk, and not the name of a model on the hub")


def check_master(master: MasterSettings, discovery: DiscoverySettings) -> None:
    if discovery.config_server is None:
        _refuse(master, ["announce_url"], "there is no --config-server")


def check_ray(ray: RaySettings) -> None:
    if ray.ray_address is None:
        _refuse(ray, ["ray_placement", "master_cpus"], "there is no --ray-address")


def check_sides(sides: LayoutSettings, counts: RoleCounts) -> None:
    present = {role for role, count in counts.items() if count}
    for role in ("prefill", "decode"):
        if role not in present:
            reason = f"there is no {role} node; --tp and --pp are for nodes of every role"
            _refuse(sides, [f"{role}_tp", f"{role}_pp"], reason)


def check_routing(master: MasterSettings, backend: BackendSettings) -> None:
    """For a master whose engine is known. Nodes of any role may join it later, but none with another engine."""
    if backend.backend == BackendName.BATON:
        _refuse(master, ["allowed_backend_options"], "Baton's own engine takes no backend_options")
    else:
        _refuse(master, ["handoff", "auto_balance"], f"with {backend.backend} all nodes are unified")


def check_node(node: NodeSettings, backend: BackendSettings, most_ranks: int, *, on_ray: bool = False) -> None:
    """Of the flags that another engine could take, `external_node.selection` refuses those that it cannot."""
    if node.devices and not any(node.device in (name, name.partition(":")[0]) for name in _devices(node)):
        _refuse(node, ["device"], f"--devices is {node.devices}")
    if backend.backend == BackendName.BATON:
        if most_ranks == 1:
            _refuse(node, ["tp_master_addr"], "without --tp or --pp a node has one rank")
    else:
        _check_other_engine(node, backend, on_ray=on_ray)
    if node.kernels in (KernelChoice.CUDA, KernelChoice.REFERENCE) or all(
        name.startswith("cuda") for name in _devices(node)
    ):
        _refuse(node, ["cpu_isa"], "the cpu kernels are not used")
    if all(name == "cpu" for name in _devices(node)) or node.kernels is KernelChoice.CPU:
        _refuse(node, ["gpu_memory_utilization"], "no GPU is used; on a CPU, give --kv-memory-fraction or --kv-tokens")
    elif all(name.startswith("cuda") for name in _devices(node)):
        _refuse(node, ["kv_memory_fraction"], "the KV is on a GPU; give --gpu-memory-utilization or --kv-tokens")


def _check_other_engine(node: NodeSettings, backend: BackendSettings, *, on_ray: bool) -> None:
    # Not --advertise, which the chart gives to every node.
    _refuse(node, ["kv_transport", "kv_listen"], f"with {backend.backend} no KV moves")
    _refuse(node, ["tp_master_addr", "latent_tokens"], f"it is for Baton's own engine, and not for {backend.backend}")
    threads = ["cores"] if on_ray else ["cores", "threads"]  # there it says how many CPUs to reserve
    if backend.backend_url is not None:
        hardware = ["devices", "device", "gpu_memory_utilization", "kv_memory_fraction"]
        _refuse(node, [*threads, *hardware, "chunk_tokens"], "the engine at --backend-url runs already")
        return
    if backend.backend != BackendName.LLAMA_CPP:
        _refuse(node, threads, f"{backend.backend} counts its own threads")
    if backend.backend != BackendName.VLLM:
        _refuse(node, ["kv_memory_fraction"], f"the pool of {backend.backend} is sized by --kv-tokens")


def check_devices_are_used(node: NodeSettings, backend: BackendSettings) -> None:
    """For a node by itself. Under `baton serve`, spare devices are for the nodes that `baton scale` adds."""
    spare = _devices(node)[node.ranks :]
    if spare and not spans_cards(backend, _devices(node)):
        ranks = "one rank" if node.ranks == 1 else f"{node.ranks} ranks"
        flag = _given_as("devices" if node.devices else "device")
        raise SetupError(f"{flag} would leave {spare[0]} unused, since the node has {ranks}; raise --tp or --pp.")


def check_split_variables(role: str, node: NodeSettings) -> None:
    """Variables that speak of a prefill or decode node, but whose flags its command does not have."""
    for field in fields(BackendSettings):
        variable = variable_name(field.name)
        if os.environ.get(variable, "").lower() not in ("", BackendName.AUTO, BackendName.BATON):
            raise SetupError(f"{variable} would have no effect, since only `baton unified` runs another engine.")
    for name, value in (("tp", node.tp), ("pp", node.pp)):
        variable = variable_name(f"{role}_{name}")
        if os.environ.get(variable, "") not in ("", str(value)):
            raise SetupError(f"{variable} would have no effect, since it is for `baton serve`; give --{name}.")


def note_memory_flag(asked: NodeSettings, devices: Collection[str]) -> None:
    """With `--device auto`, one command line serves hosts with and without a GPU, so the other kind's is no error."""
    if all(name == "cpu" for name in devices) and _is_given(asked, "gpu_memory_utilization"):
        log.warning("--gpu-memory-utilization has no effect on the CPU, where --kv-memory-fraction sizes the pool")
    if all(name.startswith("cuda") for name in devices) and _is_given(asked, "kv_memory_fraction"):
        log.warning("--kv-memory-fraction has no effect on a GPU, where --gpu-memory-utilization sizes the pool")


def unknown_variables(known: Collection[str]) -> list[str]:
    """A complaint for each. They are not refused, since Kubernetes makes such names for a Service called baton."""
    prefix, complaints = variable_name(""), []
    names = [each.removeprefix(prefix) for each in known]
    for variable in sorted(os.environ):
        if variable.startswith(prefix) and variable not in known:
            near = difflib.get_close_matches(variable.removeprefix(prefix), names, 1, cutoff=0.8)
            hint = f"; did you mean {prefix}{near[0]}?" if near else "."
            complaints.append(f"{variable} is ignored, since no command has such a flag{hint}")
    return complaints


def _refuse(settings: Any, names: Sequence[str], reason: str) -> None:
    for name in names:
        if _is_given(settings, name):
            raise SetupError(f"{_given_as(name)} would have no effect, since {reason}.")


def _is_given(settings: Any, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(type(settings), name))


def _given_as(name: str) -> str:
    """A variable that was exported long ago is hard to think of."""
    return flag_name(name) + (f" ({variable_name(name)})" if os.environ.get(variable_name(name)) else "")


def _devices(node: NodeSettings) -> list[str]:
    return [name.strip() for name in (node.devices or node.device).split(",") if name.strip()]
