"""The tuned back end: kernels that Numba compiles for this host."""

import logging
from importlib import import_module
from pathlib import Path

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa, NodeSettings
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.code_cache import compiled_code_cache
from model_engine.backends.cpu.isa import candidates, multiplies
from model_engine.backends.interface import Backend
from model_engine.weights import Precision, Weights

log = logging.getLogger(__name__)


def create_cpu_backend(weights: Weights, settings: NodeSettings, cores: CoreShare, cache_folder: Path) -> Backend:
    isas = candidates(settings.cpu_isa, weights.matrix_precisions)
    with compiled_code_cache(cache_folder):  # these imports compile or load the kernels
        from model_engine.backends.cpu.backend import CpuBackend
        from model_engine.backends.cpu.check import problem_with
        from model_engine.backends.cpu.packed_file import PackedWeightFile
        from model_engine.backends.cpu.thread_pool import ThreadPool

        if isas[0] is not CpuIsa.BASELINE:
            import_module("model_engine.backends.cpu.kernels.x86.matmul")
        if multiplies(isas[0], Precision.BFLOAT16):
            import_module("model_engine.backends.cpu.kernels.x86.attention")

    team = ThreadPool(cores)
    while problem := problem_with(isa := isas.pop(0), team):
        if not isas:
            raise SetupError(f"Cannot use --cpu-isa {isa}: {problem}.")
        log.warning("not using this CPU's %s, since %s; trying the slower %s", isa, problem, isas[0])
    if isa is not CpuIsa.BASELINE:
        log.info("computing with %s", isa)
    file = PackedWeightFile(weights, isa, cache_folder, int(settings.max_cache_gb * 1e9))
    return CpuBackend(weights, settings.page_size, cores, team, file, isa)
