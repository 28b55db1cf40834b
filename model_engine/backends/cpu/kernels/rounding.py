"""Activations as integers, for products with quantized weights. A unit of work is a row.

No code could show a value that is not finite, so its scale becomes NaN.
"""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.jit import Pointer, kernel, routine
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    advance,
    if_above,
    lane_max,
    lane_sum,
    load,
    rounded,
    splat,
    store_rounded,
)
from model_engine.backends.cpu.kernels.workspace import row_of

_LEAST_RANGE = 1e-30  # so that a scale has an inverse


@routine
def _largest_size(values: Pointer, count: int) -> np.float32:
    top = splat(_LEAST_RANGE)
    for at in range(0, count, LANES):
        vector = load(advance(values, at), count - at, 0)
        sizes = if_above(vector, splat(0), vector, splat(0) - vector)
        top = if_above(sizes, top, sizes, top)
    return np.float32(lane_max(top))


class Rounding(NamedTuple):
    x: int
    width: int
    out: int
    out_width: int


@kernel(Rounding)
def quantize_to_int16(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A row of `out` is codes, two to a float and padded with zeros, and last the scale of all of them."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out = row_of(step, op.x, op.width, row), row_of(step, op.out, op.out_width, row)
        top, poison = _largest_size(x, op.width), splat(0)
        for at in range(0, 2 * (op.out_width - 1), LANES):
            values = load(advance(x, at), op.width - at, 0)
            store_rounded(advance(out, at // 2), values * splat(32767 / top), 16)
            poison += values * splat(0)
        out[op.out_width - 1] = top / 32767 + lane_sum(poison)


class Quantizing(NamedTuple):
    """Of so many `features` from `skipped` on, padded with zeros to `depth`."""

    x: int
    width: int
    skipped: int
    features: int
    depth: int
    group: int  # features that share a scale
    run: int  # features that share an offset, which is the sum of their codes times the factor
    factor: int
    out: int
    out_width: int


@kernel(Quantizing)
def quantize_to_int8(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A row of `out` is codes, four to a float, and then for each group its scale and its offsets."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out = advance(row_of(step, op.x, op.width, row), op.skipped), row_of(step, op.out, op.out_width, row)
        group, notes = 0, advance(out, op.depth // 4)
        while group < op.depth:
            top, at, stop = _largest_size(advance(x, group), min(op.group, op.features - group)), group, group
            scale, inverse = notes, splat(np.float32(127) / top)
            scale[0], notes, group = top / np.float32(127), advance(notes, 1), min(group + op.group, op.depth)
            while at < group:
                total, stop = splat(0), min(stop + op.run, group)
                while at < stop:
                    codes = rounded(load(advance(x, at), op.features - at, 0) * inverse)
                    store_rounded(advance(out, at // 4), codes, 8)
                    total, at = total + codes, at + LANES
                notes[0] = np.float32(op.factor) * lane_sum(total)
                scale[0], notes = scale[0] + np.float32(0) * notes[0], advance(notes, 1)
