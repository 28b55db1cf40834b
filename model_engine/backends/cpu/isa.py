"""Chooses a node's ISA (which of the CPU's dot-product and matrix instructions it uses), and so its kernels."""

import ctypes
import sys
from importlib import import_module
from typing import Any, Literal

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa
from model_engine.backends.cpu.target import FEATURES, INSTRUCTION_SET
from model_engine.weights import WeightPrecision

# Fastest first. Each ISA also uses the instructions of those after it.
_NEEDED_FEATURES = {
    CpuIsa.AMX: {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"},
    CpuIsa.AVX512_BF16: {"avx512vnni", "avx512bf16"},
    CpuIsa.AVX512_VNNI: {"avx512vnni"},
}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def host_isas() -> list[CpuIsa]:
    offered = [isa for isa, needed in _NEEDED_FEATURES.items() if INSTRUCTION_SET == "avx512" and needed <= FEATURES]
    return [*offered, CpuIsa.BASELINE]


def candidates(requested: CpuIsa, precisions: set[WeightPrecision]) -> list[CpuIsa]:
    """The ISAs to try, in order. One that no weight could use becomes the baseline, to share its numerics class."""
    if requested not in (CpuIsa.AUTO, *host_isas()):
        raise SetupError(f"This CPU cannot run --cpu-isa {requested}; it has {', '.join(host_isas())}.")
    # Intel's cores multiply pairs of bfloat16 more slowly than they do floats. SSE4a marks a core as AMD's.
    fast = [isa for isa in host_isas() if isa is not CpuIsa.AVX512_BF16 or "sse4a" in FEATURES]
    isas = fast if requested is CpuIsa.AUTO else [requested]
    return [isa if any(has_dot_products(isa, each) for each in precisions) else CpuIsa.BASELINE for isa in isas]


def has_dot_products(isa: CpuIsa, precision: WeightPrecision) -> bool:
    """Whether the ISA multiplies such weights. Float16 and float32 take the portable kernels, to keep all digits."""
    if precision is WeightPrecision.BFLOAT16:
        return isa in (CpuIsa.AMX, CpuIsa.AVX512_BF16)
    return precision.is_quantized and isa is not CpuIsa.BASELINE


def kernel_module(name: Literal["attention", "matmul"], isa: CpuIsa, precision: WeightPrecision) -> Any:
    """The x86 or the portable module. Its first import compiles it, and must be inside `compiled_code_cache`."""
    package = "kernels.x86" if has_dot_products(isa, precision) else "kernels"
    return import_module(f"model_engine.backends.cpu.{package}.{name}")


def request_amx() -> bool:
    """Asks Linux for the use of AMX. It kills a process that touches the tile registers without having asked."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*words)
