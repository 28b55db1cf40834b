"""Quantizes activations to integers, for matmuls with weights in integers.

No integer code can stand for a value that is not finite, so such a value makes its scale NaN.
"""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.jit import Floats, KernelStepArgs, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.tiles.shorts import MAX_ROW_LENGTH
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    advance,
    aligned,
    hadamard,
    if_above,
    lane_max,
    lane_sum,
    load,
    rounded,
    splat,
    store,
    store_rounded,
    sum_of_squares,
)
from model_engine.backends.cpu.kernels.workspace import row_of, scale_index
from model_engine.weights.quantization import ROTATED

_MIN_RANGE = 1e-30  # so that a scale has an inverse


@routine
def max_abs(values: Pointer, count: int) -> np.float32:
    peak = splat(_MIN_RANGE)
    for at in range(0, count, LANES):
        vector = load(advance(values, at), count - at, 0)
        magnitudes = if_above(vector, splat(0), vector, splat(0) - vector)
        peak = if_above(magnitudes, peak, magnitudes, peak)
    return np.float32(lane_max(peak))


class QuantizeArgs(NamedTuple):
    """Quantizes `features` features from index `skipped` on, padded with zeros to `depth`."""

    x: int
    width: int
    skipped: int
    features: int
    depth: int
    rotates: int  # whether to apply the Hadamard rotation, as `weights.quantization` does to long groups
    group: int  # features that share a scale in int8. Zero asks for int16, with one scale for the row.
    run: int  # features that share an offset, which is the sum of their codes times `factor`
    factor: int
    out: int
    out_width: int


@routine
def _padded(op: QuantizeArgs, step: KernelStepArgs, row: int, buffer: Floats) -> Pointer:
    x, out = advance(row_of(step, op.x, op.width, row), op.skipped), aligned(buffer)
    if op.features == op.depth and not op.rotates:
        return x
    for at in range(0, op.depth, ROTATED):
        a, b = load(advance(x, at), op.features - at, 0), load(advance(x, at + 16), op.features - at - 16, 0)
        c, d = load(advance(x, at + 32), op.features - at - 32, 0), load(advance(x, at + 48), op.features - at - 48, 0)
        if op.rotates:
            scale = splat(ROTATED**-0.5)
            a, b, c, d = hadamard(a * scale), hadamard(b * scale), hadamard(c * scale), hadamard(d * scale)
            a, b, c, d = a + b + (c + d), a - b + (c - d), a + b - (c + d), a - b - (c - d)
        for offset, vector in ((0, a), (16, b), (32, c), (48, d)):
            store(advance(out, at + offset), LANES, vector)
    return out


@routine
def _round_to_int16(op: QuantizeArgs, x: Pointer, out: Pointer) -> None:
    length = np.sqrt(sum_of_squares(x, op.depth) + _MIN_RANGE)
    scale = max(max_abs(x, op.depth) / 32767, length / MAX_ROW_LENGTH)
    for at in range(0, op.depth, LANES):
        store_rounded(advance(out, at // 2), load(advance(x, at), LANES, 0) * splat(1 / scale), 16)
    out[op.depth // 2] = scale + 0 * length


@routine
def _round_to_int8(op: QuantizeArgs, x: Pointer, out: Pointer) -> None:
    at, cursor = 0, advance(out, scale_index(op.depth, 0, 0))
    while at < op.depth:
        group_end, scale = min(at + op.group, op.depth), cursor
        peak = max_abs(advance(x, at), group_end - at)
        inverse, zero_or_nan = splat(np.float32(127) / peak), np.float32(0)
        while at < group_end:
            total, run_end, cursor = splat(0), min(at + op.run, group_end), advance(cursor, 1)
            while at < run_end:
                codes = rounded(load(advance(x, at), LANES, 0) * inverse)
                store_rounded(advance(out, at // 4), codes, 8)
                total, at = total + codes, at + LANES
            cursor[0] = np.float32(op.factor) * lane_sum(total)
            zero_or_nan *= cursor[0]
        scale[0], cursor = peak / np.float32(127) + zero_or_nan, advance(cursor, 1)


@kernel(QuantizeArgs)
def quantize(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit of work is a row. In int16 a row of `out` is the codes and then the scale; for int8 see `scale_index`."""
    op, step = operands[0], steps[0]
    buffer = np.empty(op.depth + ROTATED + LANES, np.float32)
    for row in range(first, end):
        x, out = _padded(op, step, row, buffer), row_of(step, op.out, op.out_width, row)
        if op.group:
            _round_to_int8(op, x, out)
        else:
            _round_to_int16(op, x, out)
