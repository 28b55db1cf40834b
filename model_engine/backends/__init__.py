"""Chooses a rank's device and backend. A backend is slow to import, so only the chosen one is imported."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from baton_common.errors import SetupError
from baton_common.settings import KernelBackendName, KvCacheDtype, NodeSettings
from baton_common.system.host import usable_cores
from model_engine.backends.core_share import CoreShare
from model_engine.backends.gpus import INSTALL_TORCH, UsableGpu, automatic_gpus, survey_gpus
from model_engine.backends.interface import Backend
from model_engine.weights import WeightLoader

logger = logging.getLogger(__name__)


class BrokenKernel(Exception):
    """A cuda kernel has failed its check at start-up."""


def load_or_fall_back(load: Callable[[NodeSettings], None], settings: NodeSettings) -> None:
    """Calls a function that builds a model and loads its weights, and if a kernel is broken calls it again."""
    try:
        return load(settings)
    except BrokenKernel as error:
        if settings.tp > 1:  # its peers pad their steps for graphs, so their sums would have other sizes than its own
            raise SetupError(f"Cannot use --tp, since {error}; give all ranks --kernels reference.") from error
        logger.warning("%s, so this node uses the slow reference kernels", error)
    return load(replace(settings, kernels=KernelBackendName.REFERENCE))


def share_cores(settings: NodeSettings, cache_folder: Path) -> CoreShare:
    return CoreShare(settings.cores or usable_cores(), settings.threads, cache_folder)


def create_backend(
    settings: NodeSettings, weights: WeightLoader, cache_folder: Path, rank: int = 0, cores: CoreShare | None = None
) -> Backend:
    cores = cores or share_cores(settings, cache_folder)
    device = device_of(settings, rank)
    kernels = _choose_kernels(settings.kernels, device)
    if settings.kv_cache_dtype is KvCacheDtype.INT8 and kernels is not KernelBackendName.CPU:
        raise SetupError(f"--kv-cache-dtype int8 needs the cpu kernels, but this node would use the {kernels} kernels.")
    match kernels:
        case KernelBackendName.CPU:
            from model_engine.backends.cpu import create_cpu_backend

            return create_cpu_backend(weights, settings, cores, cache_folder)
        case KernelBackendName.CUDA:
            from model_engine.backends.cuda.backend import CudaBackend

            return CudaBackend(weights, settings, device, cache_folder)
    from model_engine.backends.reference import ReferenceBackend

    return ReferenceBackend(weights, settings.page_size, cores, device)


def device_names(settings: NodeSettings) -> list[str]:
    names = [name.strip() for name in (settings.device if settings.devices is None else settings.devices).split(",")]
    if not all(names):
        raise SetupError(f"--devices takes names with commas between, such as cpu,cuda:0, not {settings.devices!r}.")
    return names


def device_of(settings: NodeSettings, rank: int) -> str:
    """The rank's device. Ranks that are given no particular GPU take the host's usable ones in turn."""
    names, gpus = device_names(settings), tuple[UsableGpu, ...]()
    device = names[rank % len(names)]
    if device == "auto" and settings.kernels is not KernelBackendName.CPU:
        gpus = automatic_gpus()
    elif device == "cuda" and settings.ranks > 1:
        gpus = survey_gpus().usable
    if not gpus:
        return "cpu" if device == "auto" else device
    earlier = sum(names[each % len(names)] in ("auto", "cuda") for each in range(rank))
    return gpus[earlier % len(gpus)].device


def require_torch(feature: str) -> None:
    if find_spec("torch") is None:
        raise SetupError(f"{feature} needs torch; {INSTALL_TORCH}.")


def has_triton() -> bool:
    return find_spec("triton") is not None


def _choose_kernels(requested: KernelBackendName, device: str) -> KernelBackendName:
    if device != "cpu":
        require_torch(f"--device {device}")
    elif requested in (KernelBackendName.CUDA, KernelBackendName.REFERENCE):
        require_torch(f"--kernels {requested}")
    if requested is KernelBackendName.REFERENCE:
        return requested
    default = KernelBackendName.CUDA if device.startswith("cuda") else KernelBackendName.CPU
    tuned = default if requested is KernelBackendName.AUTO else requested
    if (problem := _cuda_problem(device) if tuned is KernelBackendName.CUDA else _cpu_problem(device)) is None:
        return tuned
    if requested is tuned:
        raise SetupError(f"The {tuned} kernels {problem}; use --kernels reference.")
    require_torch(f"The {tuned} kernels {problem}, and --kernels reference")
    logger.warning("the %s kernels %s, so this node uses the slow reference kernels", tuned, problem)
    return KernelBackendName.REFERENCE


def _cpu_problem(device: str) -> str | None:
    if device != "cpu":
        return f"do not run on {device}"
    from model_engine.backends.cpu.target import INSTRUCTION_SET

    return None if INSTRUCTION_SET else "need AVX2 or NEON"


def _cuda_problem(device: str) -> str | None:
    if not device.startswith("cuda") and os.environ.get("TRITON_INTERPRET") != "1":
        return f"do not run on {device}"
    return None if has_triton() else "need Triton"
