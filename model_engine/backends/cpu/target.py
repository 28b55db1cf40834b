"""The host's vector unit, and the tile shape that fills its registers."""

import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features


def _features() -> set[str]:
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()


def _instruction_set() -> str | None:
    if {"avx512f", "avx512bw"} <= FEATURES:
        return "avx512"
    if {"avx2", "fma", "f16c"} <= FEATURES:
        return "avx2"
    return "neon" if platform.machine() in ("aarch64", "arm64") else None


INSTRUCTION_SET = _instruction_set()

# A tile of sums is TILE_ROWS by PANEL. That is 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of
# NEON's 32, and leaves the rest for one row of weights and one input.
TILE_ROWS, PANEL = (12, 32) if INSTRUCTION_SET == "avx512" else (6, 16)
