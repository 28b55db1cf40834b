"""Measures the peak arithmetic of each of this host's units, and its memory bandwidth, against which speed is judged.

A multiply-add counts as two operations, of floats and of integers alike.
"""

import platform
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numba
import numpy as np

from baton_common.settings import CpuIsa
from model_engine.backends.cpu.isa import host_isas, request_amx
from model_engine.backends.cpu.kernels.jit import Emitter, Floats, intrinsic
from model_engine.backends.cpu.kernels.vectors import LANES, accumulate, address, fma, lane_sum, load, splat
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.weights import WeightPrecision

_ROUNDS = 12
_ITERATIONS, _TILE_ITERATIONS = 8_000_000, 1_000_000  # about 20 ms, beside which the start of a thread is small
_BYTES = 1 << 30
_WIDE = INSTRUCTION_SET == "avx512"  # a vector takes one register, and so twice as many chains hide the latency
_STREAMS = 4


class HardwarePeaks(NamedTuple):
    flops_by_unit: dict[str, float]
    unit: str  # the fastest whose operands are at least as wide as the weights
    bytes_per_second: float

    @property
    def flops(self) -> float:
        return self.flops_by_unit[self.unit]


class _Unit(NamedTuple):
    bits: int  # of an operand
    loop: Callable[[Floats], float]
    operations: int  # in one call of the loop


def measure_peaks(threads: int, precision: str) -> HardwarePeaks:
    """`precision` is that of the weights, as a node names it."""
    units, parts = _host_units(), np.ones((threads, _BYTES // 4 // threads // 1024 * 1024), np.float32)
    read_s, *times_s = _best_times_s([_read, *(unit.loop for unit in units.values())], parts)
    flops = {name: threads * units[name].operations / time_s for name, time_s in zip(units, times_s, strict=True)}
    bits = WeightPrecision(precision.removeprefix("mostly-")).bits
    fastest = max((name for name, unit in units.items() if unit.bits >= bits), key=flops.__getitem__)
    return HardwarePeaks(flops, fastest, parts.nbytes / read_s)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()


def _host_units() -> dict[str, _Unit]:
    units = {"float32 FMA": _vector_unit(32, fma)}
    if CpuIsa.AVX512_VNNI in host_isas():
        units["VNNI int16"] = _vector_unit(16, _dot_product("vpdpwssd"))
        units["VNNI int8"] = _vector_unit(8, _dot_product("vpdpbusd"))
    if CpuIsa.AMX in host_isas() and request_amx():
        units["AMX bfloat16"] = _tile_unit(16, amx.multiply_bfloat16_tiles)
        units["AMX int8"] = _tile_unit(8, amx.multiply_int8_tiles)
    return units


def _best_times_s(loops: list[Callable[[Floats], float]], parts: Floats) -> list[float]:
    """Runs each loop on a thread for each part. The loops take turns, so that a busy moment costs each one round."""
    compiled = [numba.njit(loop, nogil=True) for loop in loops]
    with ThreadPoolExecutor(len(parts)) as pool:

        def time_s(loop: Callable[[Floats], float]) -> float:
            began_at = perf_counter()
            list(pool.map(loop, parts))
            return perf_counter() - began_at

        rounds = [[time_s(loop) for loop in compiled] for _ in range(_ROUNDS)]
    return [min(times_s) for times_s in zip(*rounds, strict=True)]


def _dot_product(instruction: str) -> Callable[..., Any]:
    """The instruction, with the operands of `fma`. It takes the vectors' bits as integers."""

    def define(_: Any, a: Any, b: Any, sums: Any) -> Emitter:
        return sums(a, b, sums), lambda _, builder, __, args: accumulate(builder, instruction, args[2], *args[:2])

    return intrinsic(define)


def _vector_unit(bits: int, mac: Callable[..., Any]) -> _Unit:
    """`mac` multiplies and accumulates: into each 32-bit lane, as many products as it has room for operands."""

    def loop(ones: Floats) -> float:
        x = splat(ones[0] / 2)
        a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
        g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
        for _ in range(_ITERATIONS):
            a, b, c, d, e, f = mac(x, x, a), mac(x, x, b), mac(x, x, c), mac(x, x, d), mac(x, x, e), mac(x, x, f)
            if _WIDE:
                g, h, i, j, k, m = mac(x, x, g), mac(x, x, h), mac(x, x, i), mac(x, x, j), mac(x, x, k), mac(x, x, m)
        return float(lane_sum(a + b + c + d + e + f + g + h + i + j + k + m))

    return _Unit(bits, loop, _ITERATIONS * (12 if _WIDE else 6) * 2 * LANES * (32 // bits))


def _tile_unit(bits: int, multiply: Callable[..., None]) -> _Unit:
    def loop(_: Floats) -> float:
        amx.configure_tiles(amx.ROWS, amx.ROW_BYTES)
        for _iteration in range(_TILE_ITERATIONS):
            multiply(0, 4, 6)
            multiply(1, 4, 7)
            multiply(2, 5, 6)
            multiply(3, 5, 7)
        amx.release_tiles()
        return 0.0

    return _Unit(bits, loop, _TILE_ITERATIONS * 4 * 2 * amx.ROWS * LANES * (amx.ROW_BYTES * 8 // bits))


def _read(values: Floats) -> float:
    """Reads several streams at once, since one does not keep enough reads in flight."""
    total, length = splat(0), len(values) // _STREAMS
    for at in range(0, length, LANES):
        for stream in range(_STREAMS):
            total += load(address(values, stream * length + at), LANES, 0)
    return float(lane_sum(total))
