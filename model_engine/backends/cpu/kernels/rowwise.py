"""RMS norm, layer norm and RoPE. A unit of work is a row."""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.jit import FloatsAt, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.vectors import LANES, advance, fma, lane_sum, load, splat, store, sum_of_squares
from model_engine.backends.cpu.kernels.workspace import row_of


class RmsNormArgs(NamedTuple):
    """Normalizes each head from `first_head` up to `end_head`. The norm of a whole row is that of one wide head."""

    x: int
    width: int
    first_head: int
    end_head: int
    size: int
    scale: FloatsAt
    eps: float
    out: int


@kernel(RmsNormArgs)
def rms_norm(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        for head in range(op.first_head, op.end_head):
            x = advance(row_of(step, op.x, op.width, row), head * op.size)
            out = advance(row_of(step, op.out, op.width, row), head * op.size)
            factor = splat(1 / np.sqrt(sum_of_squares(x, op.size) / op.size + op.eps))
            for at in range(0, op.size, LANES):
                left = op.size - at
                scale = load(advance(op.scale, at), left, 0)
                store(advance(out, at), left, load(advance(x, at), left, 0) * factor * scale)


class LayerNormArgs(NamedTuple):
    x: int
    width: int
    scale: FloatsAt
    bias: FloatsAt
    eps: float
    out: int


@kernel(LayerNormArgs)
def layer_norm(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out, total = row_of(step, op.x, op.width, row), row_of(step, op.out, op.width, row), splat(0)
        for at in range(0, op.width, LANES):
            total += load(advance(x, at), op.width - at, 0)
        mean = splat(lane_sum(total) / op.width)
        for at in range(0, op.width, LANES):  # a row has room for a whole last vector
            store(advance(out, at), LANES, load(advance(x, at), op.width - at, 0) - mean)
        factor = splat(1 / np.sqrt(sum_of_squares(out, op.width) / op.width + op.eps))
        for at in range(0, op.width, LANES):
            scale, bias = load(advance(op.scale, at), op.width - at, 0), load(advance(op.bias, at), op.width - at, 0)
            store(advance(out, at), LANES, fma(load(advance(out, at), LANES, 0) * factor, scale, bias))


class RopeArgs(NamedTuple):
    x: int
    width: int
    heads: int
    head_dim: int
    half: int
    angles: FloatsAt


@routine
def _rotate_head(head: Pointer, angles: Pointer, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        cos, sin = load(advance(angles, at), left, 0), load(advance(angles, half + at), left, 0)
        first, second = load(advance(head, at), left, 0), load(advance(head, half + at), left, 0)
        store(advance(head, at), left, first * cos - second * sin)
        store(advance(head, half + at), left, second * cos + first * sin)


@kernel(RopeArgs)
def rope(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, angles = row_of(step, op.x, op.width, row), advance(op.angles, step.positions[row] * 2 * op.half)
        for head in range(op.heads):
            _rotate_head(advance(x, head * op.head_dim), angles, op.half)
