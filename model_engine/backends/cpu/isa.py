"""Chooses a node's ISA (which of the CPU's dot-product and matrix instructions it uses), and so its kernels."""

import ctypes
import sys
from importlib import import_module
from typing import Any, Literal, NamedTuple

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa
from model_engine.backends.cpu.target import FEATURES, INSTRUCTION_SET, IS_INTEL, PLAIN, SDOT, SMMLA, VNNI
from model_engine.weights import WeightPrecision


class IsaTraits(NamedTuple):
    vectors: str | None
    features: set[str]
    dot: int  # how it multiplies small integers
    bfloat16_as: Literal["bfloat16", "int16", "float32"]  # how it multiplies weights in bfloat16


# Fastest first.
ISAS = {
    CpuIsa.AMX: IsaTraits("avx512", {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"}, VNNI, "bfloat16"),
    CpuIsa.AVX512_BF16: IsaTraits("avx512", {"avx512vnni", "avx512bf16"}, VNNI, "bfloat16"),
    CpuIsa.AVX512_VNNI: IsaTraits("avx512", {"avx512vnni"}, VNNI, "int16"),
    CpuIsa.AVX_VNNI: IsaTraits("avx2", {"avxvnni"}, VNNI, "int16"),
    CpuIsa.AVX2: IsaTraits("avx2", set(), PLAIN, "int16"),
    CpuIsa.I8MM: IsaTraits("neon", {"dotprod", "i8mm"}, SMMLA, "float32"),
    CpuIsa.DOTPROD: IsaTraits("neon", {"dotprod"}, SDOT, "float32"),
    CpuIsa.BASELINE: IsaTraits(INSTRUCTION_SET, set(), PLAIN, "float32"),
}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def host_isas() -> list[CpuIsa]:
    return [isa for isa, traits in ISAS.items() if traits.vectors == INSTRUCTION_SET and traits.features <= FEATURES]


def candidates(requested: CpuIsa, precisions: set[WeightPrecision]) -> list[CpuIsa]:
    """The ISAs to try, in order. One that no weight could use becomes the baseline."""
    if requested not in (CpuIsa.AUTO, *host_isas()):
        raise SetupError(f"This CPU cannot run --cpu-isa {requested}; it has {', '.join(host_isas())}.")
    # Intel's cores multiply pairs of bfloat16 more slowly than they do floats.
    fast = [isa for isa in host_isas() if isa is not CpuIsa.AVX512_BF16 or not IS_INTEL]
    isas = fast if requested is CpuIsa.AUTO else [requested]
    return [isa if any(speeds_up(isa, each) for each in precisions) else CpuIsa.BASELINE for isa in isas]


def speeds_up(isa: CpuIsa, precision: WeightPrecision) -> bool:
    """Whether the ISA has its own way with such weights. Float16 and float32 stay floats, to keep all their digits."""
    if precision is WeightPrecision.BFLOAT16:
        return ISAS[isa].bfloat16_as != "float32"
    return precision.is_quantized and ISAS[isa].dot != PLAIN


def uses_bfloat16(isa: CpuIsa, precision: WeightPrecision) -> bool:
    """Whether a model of such weights takes the kernels in `kernels.x86`, whose attention is in bfloat16."""
    return ISAS[isa].bfloat16_as == "bfloat16" and speeds_up(isa, precision)


def numerics_name(isa: CpuIsa, precisions: set[WeightPrecision]) -> str:
    """Names the ISA only if it changes any bits. Sums of quantized weights are exact in every one."""
    rounds = any(uses_bfloat16(isa, each) or (speeds_up(isa, each) and not each.is_quantized) for each in precisions)
    if not rounds:
        return str(INSTRUCTION_SET)
    return f"{INSTRUCTION_SET}-int16" if ISAS[isa].bfloat16_as == "int16" else isa


def kernel_module(name: Literal["attention", "matmul"], isa: CpuIsa, precision: WeightPrecision) -> Any:
    """The x86 or the portable module. Its first import compiles it, and must be inside `compiled_code_cache`."""
    package = "kernels.x86" if uses_bfloat16(isa, precision) else "kernels"
    return import_module(f"model_engine.backends.cpu.{package}.{name}")


def request_amx() -> bool:
    """Asks Linux for the use of AMX. It kills a process that touches the tile registers without having asked."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*words)
