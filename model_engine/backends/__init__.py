"""The implementations of the kernel interface. Each is imported only when chosen, since each is slow to import."""

import ctypes
import logging
import os
from importlib.util import find_spec
from pathlib import Path

from common.errors import SetupError
from common.host import usable_cores
from common.settings import Kernels, NodeSettings
from model_engine.backends.interface import Backend
from model_engine.cores import Cores
from model_engine.weights import Weights

log = logging.getLogger(__name__)


def create_backend(settings: NodeSettings, weights: Weights, cache_folder: Path, rank: int = 0) -> Backend:
    cores, device = Cores(settings.cores or usable_cores(), settings.threads, cache_folder), device_of(settings, rank)
    match _kernels(settings.kernels, device):
        case Kernels.CPU:
            from model_engine.backends.cpu import create_cpu_backend

            return create_cpu_backend(weights, settings, cores, cache_folder)
        case Kernels.CUDA:
            from model_engine.backends.cuda.backend import CudaBackend

            return CudaBackend(weights, settings.page_size, cores, device, settings.max_num_seqs)
    from model_engine.backends.reference import ReferenceBackend

    return ReferenceBackend(weights, settings.page_size, cores, device)


def device_of(settings: NodeSettings, rank: int) -> str:
    """Ranks that are given no particular GPU take the host's in turn."""
    names = [name.strip() for name in (settings.device if settings.devices is None else settings.devices).split(",")]
    if not all(names):
        raise SetupError(f"--devices takes names with commas between, such as cpu,cuda:0, not {settings.devices!r}.")
    if (device := names[rank % len(names)]) == "auto":
        device = "cuda" if settings.kernels is not Kernels.CPU and _has_gpu() else "cpu"
    if device == "cuda" and settings.ranks > 1 and _has_gpu():
        import torch

        earlier = sum(names[each % len(names)] in ("auto", "cuda") for each in range(rank))
        return f"cuda:{earlier % torch.cuda.device_count()}"
    return device


def _has_gpu() -> bool:
    """The driver is looked for first, so that a host without one never imports torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    import torch

    if torch.version.cuda is None:
        log.warning("this host has an NVIDIA driver, but its torch was built without CUDA")
    return torch.cuda.is_available()


def _kernels(asked: Kernels, device: str) -> Kernels:
    if asked is Kernels.REFERENCE:
        return asked
    tuned = asked if asked is not Kernels.AUTO else Kernels.CUDA if device.startswith("cuda") else Kernels.CPU
    if (obstacle := _cuda_obstacle(device) if tuned is Kernels.CUDA else _cpu_obstacle(device)) is None:
        return tuned
    if asked is tuned:
        raise SetupError(f"The {tuned} kernels {obstacle}; use --kernels reference.")
    log.warning("the %s kernels %s, so this node uses the slow reference kernels", tuned, obstacle)
    return Kernels.REFERENCE


def _cpu_obstacle(device: str) -> str | None:
    if device != "cpu":
        return f"do not run on {device}"
    from model_engine.backends.cpu.target import INSTRUCTION_SET

    return None if INSTRUCTION_SET else "need AVX2 or NEON"


def _cuda_obstacle(device: str) -> str | None:
    if not device.startswith("cuda") and os.environ.get("TRITON_INTERPRET") != "1":
        return f"do not run on {device}"
    return None if find_spec("triton") else "need Triton"
