"""The host's vector unit and dot-product instructions, and the tile shape that fills its registers."""

import ctypes
import platform
import sys

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_IS_ARM = platform.machine() in ("aarch64", "arm64")
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# For each feature: its word and bit in Linux's auxiliary vector, and its name on macOS.
_ARM_FEATURES = {"dotprod": (_AT_HWCAP, 20, b"FEAT_DotProd"), "i8mm": (_AT_HWCAP2, 13, b"FEAT_I8MM")}


def _arm_has(word: int, bit: int, name: bytes) -> bool:
    """Asks the system, since LLVM does not report these."""
    libc = ctypes.CDLL(None)
    if sys.platform == "linux":
        return bool(libc.getauxval(ctypes.c_ulong(word)) >> bit & 1)
    answer, size = ctypes.c_int(), ctypes.c_size_t(4)
    libc.sysctlbyname(b"hw.optional.arm." + name, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(answer.value)


def _features() -> set[str]:
    if _IS_ARM:
        return {feature for feature, place in _ARM_FEATURES.items() if _arm_has(*place)}
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()
IS_INTEL = not _IS_ARM and "sse4a" not in FEATURES  # only AMD's cores have SSE4a


def _instruction_set() -> str | None:
    if {"avx512f", "avx512bw"} <= FEATURES:
        return "avx512"
    if {"avx2", "fma", "f16c"} <= FEATURES:
        return "avx2"
    return "neon" if _IS_ARM else None


INSTRUCTION_SET = _instruction_set()

# A tile of sums is TILE_ROWS by PANEL. That is 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of
# NEON's 32, and leaves the rest for one row of weights and one input.
TILE_ROWS, PANEL = (12, 32) if INSTRUCTION_SET == "avx512" else (6, 16)

# The ways to take dot products of small integers. The kernels are compiled with each that the host has.
PLAIN, VNNI, SDOT, SMMLA = range(4)
_DOT_FEATURES = {VNNI: "avx512vnni" if INSTRUCTION_SET == "avx512" else "avxvnni", SDOT: "dotprod", SMMLA: "i8mm"}
HOST_DOTS = PLAIN, *(dot for dot, feature in _DOT_FEATURES.items() if feature in FEATURES)
