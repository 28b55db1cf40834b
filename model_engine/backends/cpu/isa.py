"""Chooses which of the CPU's dot-product and matrix instructions a node uses."""

import ctypes
import sys

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa
from model_engine.backends.cpu.target import FEATURES, INSTRUCTION_SET
from model_engine.weights import Precision

# Each also uses the instructions of those below it.
_NEEDED_FEATURES = {
    CpuIsa.AMX: {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"},
    CpuIsa.AVX512_BF16: {"avx512vnni", "avx512bf16"},
    CpuIsa.AVX512_VNNI: {"avx512vnni"},
}
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def host_isas() -> list[CpuIsa]:
    offered = [isa for isa, needed in _NEEDED_FEATURES.items() if INSTRUCTION_SET == "avx512" and needed <= FEATURES]
    return [*offered, CpuIsa.BASELINE]


def candidates(asked: CpuIsa, precisions: set[Precision]) -> list[CpuIsa]:
    """What to try for a model, in order. An ISA that could change nothing is left out, and so parts no nodes."""
    if asked not in (CpuIsa.AUTO, *host_isas()):
        raise SetupError(f"This CPU cannot run --cpu-isa {asked}; it has {', '.join(host_isas())}.")
    # Intel's cores multiply pairs of bfloat16 more slowly than they do floats. Only AMD's have SSE4a.
    fast = [isa for isa in host_isas() if isa is not CpuIsa.AVX512_BF16 or "sse4a" in FEATURES]
    isas = fast if asked is CpuIsa.AUTO else [asked]
    return [isa if any(multiplies(isa, each) for each in precisions) else CpuIsa.BASELINE for isa in isas]


def multiplies(isa: CpuIsa, precision: Precision) -> bool:
    """Whether it has dot products for such weights. Those in float16 or float32 keep all their digits."""
    if precision is Precision.BFLOAT16:
        return isa in (CpuIsa.AMX, CpuIsa.AVX512_BF16)
    return precision.is_quantized and isa is not CpuIsa.BASELINE


def allow_amx() -> bool:
    """Linux kills a process that uses the tile registers without having asked."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*words)
