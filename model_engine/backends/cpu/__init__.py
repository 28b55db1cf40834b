"""The tuned back end: activations in float32, and kernels that Numba compiles for this host."""

from pathlib import Path

from common.settings import NodeSettings
from model_engine.backends.cpu.code_cache import compiled_code_cache
from model_engine.backends.interface import Backend
from model_engine.cores import Cores
from model_engine.weights import Weights


def create_cpu_backend(weights: Weights, settings: NodeSettings, cores: Cores, cache_folder: Path) -> Backend:
    with compiled_code_cache(cache_folder):
        from model_engine.backends.cpu.backend import CpuBackend  # this import compiles or loads every kernel
        from model_engine.backends.cpu.packed_file import PackedFile

    file = PackedFile(weights, cache_folder, int(settings.max_cache_gb * 1e9))
    return CpuBackend(weights, settings.page_size, cores, file)
