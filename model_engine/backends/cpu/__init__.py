"""The tuned back end: activations in float32, and kernels that Numba compiles for this host."""

from pathlib import Path

from model_engine.backends.cpu.code_cache import compiled_code_cache
from model_engine.backends.interface import Backend
from model_engine.cores import Cores
from model_engine.weights import Weights


def create_cpu_backend(weights: Weights, page_size: int, cores: Cores, cache_folder: Path) -> Backend:
    with compiled_code_cache(cache_folder):
        from model_engine.backends.cpu.backend import CpuBackend  # this import compiles or loads every kernel

    return CpuBackend(weights, page_size, cores, cache_folder)
