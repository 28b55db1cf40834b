"""The implementations of the kernel interface. Each is imported only when chosen, since each is slow to import."""

import logging
from pathlib import Path

from common.errors import SetupError
from common.host import usable_cores
from common.settings import Kernels, NodeSettings
from model_engine.backends.interface import Backend
from model_engine.cores import Cores
from model_engine.weights import Weights

log = logging.getLogger(__name__)


def create_backend(settings: NodeSettings, weights: Weights, cache_folder: Path) -> Backend:
    cores = Cores(usable_cores(), settings.threads, cache_folder)
    if _use_cpu_kernels(settings):
        from model_engine.backends.cpu import create_cpu_backend

        return create_cpu_backend(weights, settings.page_size, cores, cache_folder)

    from model_engine.backends.reference import ReferenceBackend

    return ReferenceBackend(weights, settings.page_size, cores, settings.device)


def _use_cpu_kernels(settings: NodeSettings) -> bool:
    if settings.kernels is Kernels.REFERENCE:
        return False
    from model_engine.backends.cpu.target import INSTRUCTION_SET

    if settings.device == "cpu" and INSTRUCTION_SET is not None:
        return True
    reason = "need AVX2 or NEON" if settings.device == "cpu" else f"do not run on {settings.device}"
    if settings.kernels is Kernels.CPU:
        raise SetupError(f"The cpu kernels {reason}; use --kernels reference.")
    log.warning("the cpu kernels %s, so this node uses the slow reference kernels", reason)
    return False
