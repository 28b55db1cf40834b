"""Activations as integers, for products with quantized weights. A unit of work is a row.

No code could show a value that is not finite, so its scale becomes NaN.
"""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.jit import Floats, Pointer, StepArgs, kernel, routine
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
)
from model_engine.backends.cpu.kernels.workspace import row_of
from model_engine.weights.quantization import ROTATED

_LEAST_RANGE = 1e-30  # so that a scale has an inverse


@routine
def _largest_size(values: Pointer, count: int) -> np.float32:
    top = splat(_LEAST_RANGE)
    for at in range(0, count, LANES):
        vector = load(advance(values, at), LANES, 0)
        sizes = if_above(vector, splat(0), vector, splat(0) - vector)
        top = if_above(sizes, top, sizes, top)
    return np.float32(lane_max(top))


class QuantizeArgs(NamedTuple):
    """Of so many `features` from `skipped` on, padded with zeros to `depth`."""

    x: int
    width: int
    skipped: int
    features: int
    depth: int
    rotates: int  # as `weights.quantization` does a long group
    group: int  # features that share a scale in eight bits
    run: int  # and those that share an offset, which is the sum of their codes times the factor
    factor: int
    out: int
    out_width: int


@routine
def _padded(op: QuantizeArgs, step: StepArgs, row: int, own: Floats) -> Pointer:
    x, out = advance(row_of(step, op.x, op.width, row), op.skipped), aligned(own)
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
    top, poison = _largest_size(x, op.depth), splat(0)
    for at in range(0, op.depth, LANES):
        values = load(advance(x, at), LANES, 0)
        store_rounded(advance(out, at // 2), values * splat(32767 / top), 16)
        poison += values * splat(0)
    out[op.depth // 2] = top / 32767 + lane_sum(poison)


@routine
def _round_to_int8(op: QuantizeArgs, x: Pointer, out: Pointer) -> None:
    at, notes = 0, advance(out, op.depth // 4)
    while at < op.depth:
        group_end, scale = min(at + op.group, op.depth), notes
        top = _largest_size(advance(x, at), group_end - at)
        inverse, poison = splat(np.float32(127) / top), np.float32(0)
        while at < group_end:
            total, run_end, notes = splat(0), min(at + op.run, group_end), advance(notes, 1)
            while at < run_end:
                codes = rounded(load(advance(x, at), LANES, 0) * inverse)
                store_rounded(advance(out, at // 4), codes, 8)
                total, at = total + codes, at + LANES
            notes[0] = np.float32(op.factor) * lane_sum(total)
            poison *= notes[0]
        scale[0], notes = top / np.float32(127) + poison, advance(notes, 1)


@kernel(QuantizeArgs)
def quantize(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A row of `out` is its codes, and then for each group its scale and its offsets.

    With no group, the codes have sixteen bits and one scale.
    """
    op, step = operands[0], steps[0]
    own = np.empty(op.depth + ROTATED + LANES, np.float32)
    for row in range(first, end):
        x, out = _padded(op, step, row, own), row_of(step, op.out, op.out_width, row)
        if op.group:
            _round_to_int8(op, x, out)
        else:
            _round_to_int16(op, x, out)
