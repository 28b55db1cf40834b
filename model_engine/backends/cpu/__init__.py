"""The CPU backend: kernels that Numba compiles for this host, and keeps in a cache on disk.

Numba notices a change only in a function's own file, and loads a damaged entry without a check. So its cache lives in a
folder that is named for all the kernels' sources, and is emptied if it no longer matches its checksum.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa, NodeSettings
from baton_common.system import disk_cache
from model_engine.backends import interface
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu import target
from model_engine.backends.cpu.isa import candidates, kernel_module
from model_engine.backends.cpu.target import HOST_DOTS, INSTRUCTION_SET
from model_engine.backends.interface import Backend
from model_engine.cache import state
from model_engine.sampling import sampler
from model_engine.weights import WeightLoader, WeightPrecision, quantization

logger = logging.getLogger(__name__)


def create_cpu_backend(weights: WeightLoader, settings: NodeSettings, cores: CoreShare, cache_folder: Path) -> Backend:
    isas = candidates(settings.cpu_isa, weights.matrix_precisions)
    with compiled_code_cache(cache_folder):  # these imports compile or load the kernels
        from model_engine.backends.cpu.backend import CpuBackend
        from model_engine.backends.cpu.check import check_isa
        from model_engine.backends.cpu.packed_file import PackedWeightFile
        from model_engine.backends.cpu.thread_pool import KernelThreadPool

        for isa in (*isas, CpuIsa.BASELINE):  # each is checked against the baseline
            kernel_module("matmul", isa, WeightPrecision.BFLOAT16)
            kernel_module("attention", isa, WeightPrecision.BFLOAT16)

    threads = KernelThreadPool.of(cores)
    while problem := check_isa(isa := isas.pop(0), threads):
        if not isas:
            raise SetupError(f"Cannot use --cpu-isa {isa}: {problem}.")
        logger.warning("not using this CPU's %s, since %s; trying the slower %s", isa, problem, isas[0])
    if isa is not CpuIsa.BASELINE:
        logger.info("computing with %s", isa)
    file = PackedWeightFile(weights, isa, cache_folder, int(settings.max_cache_gb * 1e9))
    return CpuBackend(weights, settings.page_size, cores, threads, file, isa)


@cache
def code_digest() -> str:
    """A hash of everything that can change the compiled code, including the modules whose constants kernels import."""
    modules = interface, quantization, sampler, state, target
    sources = [*Path(__file__).with_name("kernels").rglob("*.py"), *(Path(str(each.__file__)) for each in modules)]
    # Numba keeps a copy for each place where Baton is installed, and only a folder of its own lets that be evicted.
    return disk_cache.checksum(sources, f"{numba.__version__} {INSTRUCTION_SET} {HOST_DOTS} {Path(__file__).resolve()}")


@contextmanager
def compiled_code_cache(cache_folder: Path) -> Iterator[None]:
    """Kernels that are defined inside this block are loaded from the cache, or compiled into it."""
    folder = cache_folder / "kernels" / code_digest()
    with disk_cache.verified_folder(folder) as is_intact:
        if not is_intact:
            logger.info("compiling kernels for this CPU; later starts reuse them")
        numba.config.CACHE_DIR = str(folder)
        yield
