"""Measures this host's peak FLOPS and memory bandwidth, against which the kernels are judged."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import numba
import numpy as np

from model_engine.backends.cpu.kernels.jit import Floats
from model_engine.backends.cpu.kernels.vectors import LANES, address, fma, lane_sum, load, splat
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.target import INSTRUCTION_SET

_ROUNDS = 40
_ITERATIONS, _TILE_ITERATIONS = 20_000_000, 2_000_000
_BYTES = 1 << 30
_WIDE = INSTRUCTION_SET == "avx512"  # a vector takes one register, and so twice as many chains hide the latency
_STREAMS = 4


class HardwarePeaks(NamedTuple):
    flops: float
    bytes_per_second: float


def measure_peaks(threads: int, *, amx: bool) -> HardwarePeaks:
    """The FLOPS are those of bfloat16 with AMX, and otherwise those of float32."""
    multiply, read = numba.njit(_multiply_tiles if amx else _multiply, nogil=True), numba.njit(_read, nogil=True)
    parts = np.ones((threads, _BYTES // 4 // threads // 1024 * 1024), np.float32)
    flops = threads * (
        _TILE_ITERATIONS * 4 * 2 * 16 * 16 * 32 if amx else _ITERATIONS * 2 * LANES * (12 if _WIDE else 6)
    )
    return HardwarePeaks(flops / _best_s(multiply, parts), parts.nbytes / _best_s(read, parts))


def _best_s(work: Callable[[Floats], float], parts: Floats) -> float:
    times_s = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(_ROUNDS):
            began_at = perf_counter()
            list(pool.map(work, parts))
            times_s.append(perf_counter() - began_at)
    return min(times_s)


def _multiply(ones: Floats) -> float:
    x = splat(ones[0] / 2)
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
    for _ in range(_ITERATIONS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
        if _WIDE:
            g, h, i, j, k, m = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    return float(lane_sum(a + b + c + d + e + f + g + h + i + j + k + m))


def _multiply_tiles(_: Floats) -> float:
    amx.configure_tiles(amx.ROWS, amx.ROW_BYTES)
    for _iteration in range(_TILE_ITERATIONS):
        amx.multiply_bfloat16_tiles(0, 4, 6)
        amx.multiply_bfloat16_tiles(1, 4, 7)
        amx.multiply_bfloat16_tiles(2, 5, 6)
        amx.multiply_bfloat16_tiles(3, 5, 7)
    amx.release_tiles()
    return 0.0


def _read(values: Floats) -> float:
    """Reads several streams at once, since one does not keep enough reads in flight."""
    total, length = splat(0), len(values) // _STREAMS
    for at in range(0, length, LANES):
        for stream in range(_STREAMS):
            total += load(address(values, stream * length + at), LANES, 0)
    return float(lane_sum(total))
