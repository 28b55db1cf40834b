"""The operations that treat each row by itself: norms, RoPE, sums, copies and LoRA. A unit of work is a row."""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.jit import FloatsAt, IndicesAt, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    copy_scaled,
    fma,
    lane_sum,
    load,
    splat,
    store,
    sum_of_squares,
)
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
    pairs: int
    distance: int
    angles: FloatsAt
    axes: IndicesAt
    has_axes: int


@routine
def _rotate_head(op: RopeArgs, head: Pointer, angles: Pointer) -> None:
    for at in range(0, op.pairs, LANES):
        left = op.pairs - at
        cos, sin = load(advance(angles, at), left, 0), load(advance(angles, op.pairs + at), left, 0)
        first, second = load(advance(head, at), left, 0), load(advance(head, op.distance + at), left, 0)
        store(advance(head, at), left, first * cos - second * sin)
        store(advance(head, op.distance + at), left, second * cos + first * sin)


@kernel(RopeArgs)
def rope(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    gathered = np.empty(2 * op.pairs, np.float32)
    for row in range(first, end):
        positions = advance(step.rope_positions, 3 * row)
        for index in range(len(gathered) * op.has_axes):
            gathered[index] = op.angles[positions[op.axes[index % op.pairs]] * len(gathered) + index]
        angles = address(gathered, 0) if op.has_axes else advance(op.angles, positions[0] * len(gathered))
        for head in range(op.heads):
            _rotate_head(op, advance(row_of(step, op.x, op.width, row), head * op.head_dim), angles)
    gathered[0] = 0  # keeps the array alive up to here, which a pointer into it does not


@routine
def add_scaled(source: Pointer, factor: float, target: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        total = fma(load(advance(source, at), count - at, 0), splat(factor), load(advance(target, at), count - at, 0))
        store(advance(target, at), count - at, total)


class AddArgs(NamedTuple):
    x: int
    width: int
    factor: FloatsAt
    out: int
    adds_to_out: int


@kernel(AddArgs)
def add(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out = row_of(step, op.x, op.width, row), row_of(step, op.out, op.width, row)
        if op.adds_to_out:
            add_scaled(x, op.factor[0], out, op.width)
        else:
            copy_scaled(x, op.factor[0], out, op.width)


class SelectArgs(NamedTuple):
    x: int
    width: int
    moves: IndicesAt  # pairs of a feature of `x` and its place in `out`
    move_count: int
    out: int
    out_width: int


@kernel(SelectArgs)
def select(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out = row_of(step, op.x, op.width, row), row_of(step, op.out, op.out_width, row)
        for move in range(op.move_count):
            out[op.moves[2 * move + 1]] = x[op.moves[2 * move]]


class LowRankArgs(NamedTuple):
    x: int
    depth: int
    down: FloatsAt  # [adapters, rank, depth]
    up: FloatsAt  # [adapters, rank, width]
    rank: int
    width: int
    out: int
    out_width: int
    column: int


@kernel(LowRankArgs)
def add_low_rank(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, out = row_of(step, op.x, op.depth, row), advance(row_of(step, op.out, op.out_width, row), op.column)
        for index in range(max(0, step.adapters[row] - 1) * op.rank, step.adapters[row] * op.rank):
            down, total = advance(op.down, index * op.depth), splat(0)
            for at in range(0, op.depth, LANES):
                total = fma(load(advance(x, at), op.depth - at, 0), load(advance(down, at), op.depth - at, 0), total)
            add_scaled(advance(op.up, index * op.width), lane_sum(total), out, op.width)
