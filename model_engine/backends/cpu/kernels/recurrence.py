"""Layers whose state is a slot. A prompt goes through them token by token, just as an answer does."""

import math
from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.curves import silu
from model_engine.backends.cpu.kernels.jit import FloatsAt, Pointer, Step, kernel, routine
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    advance,
    fma,
    load,
    scratch,
    splat,
    store,
    sum_of_squares,
)
from model_engine.backends.cpu.kernels.workspace import row_of

STRIP = 256  # features that are worked on together
_LEAST_LENGTH_SQUARED = 1e-6


class Convolution(NamedTuple):
    x: int
    width: int
    taps: FloatsAt
    kept_rows: int
    slots: FloatsAt


@kernel(Convolution)
def convolve(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """In place. A unit is a strip of features."""
    op, step = operands[0], steps[0]
    for row in range(step.rows):
        x, kept = row_of(step, op.x, op.width, row), advance(op.slots, step.slots[row] * op.kept_rows * op.width)
        for at in range(first * STRIP, min(end * STRIP, op.width), LANES):
            left = op.width - at
            newer = load(advance(x, at), left, 0)
            total = newer * load(advance(op.taps, op.kept_rows * op.width + at), left, 0)
            for offset in range((op.kept_rows - 1) * op.width + at, -1, -op.width):
                older = load(advance(kept, offset), left, 0) if step.positions[row] else splat(0)
                total = fma(older, load(advance(op.taps, offset), left, 0), total)
                store(advance(kept, offset), left, newer)
                newer = older
            store(advance(x, at), left, silu(total))


class DeltaRule(NamedTuple):
    qkv: int
    width: int
    gates: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    log_rates: FloatsAt
    offsets: FloatsAt
    slots: FloatsAt
    out: int


@routine
def _gates(op: DeltaRule, step: Step, head: int, row: int) -> tuple[float, float]:
    """How much of the state is kept, and how strongly the new value is written."""
    gates = row_of(step, op.gates, 2 * op.heads, row)
    a, b = np.float64(gates[op.heads + head] + op.offsets[head]), np.float64(gates[head])
    softplus = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
    return math.exp(-math.exp(np.float64(op.log_rates[head])) * softplus), 1 / (1 + math.exp(-b))


@routine
def _absorb(op: DeltaRule, step: Step, head: int, row: int, state: Pointer) -> None:
    qkv, changes, sums = row_of(step, op.qkv, op.width, row), scratch(STRIP), scratch(STRIP)
    query = advance(qkv, head * op.key_heads // op.heads * op.key_dim)
    key = advance(query, op.key_heads * op.key_dim)
    value = advance(qkv, 2 * op.key_heads * op.key_dim + head * op.value_dim)
    out = advance(row_of(step, op.out, op.heads * op.value_dim, row), head * op.value_dim)
    key_scale = 1 / np.sqrt(sum_of_squares(key, op.key_dim) + _LEAST_LENGTH_SQUARED)
    query_scale = 1 / np.sqrt((sum_of_squares(query, op.key_dim) + _LEAST_LENGTH_SQUARED) * op.key_dim)
    decay, strength = _gates(op, step, head, row)

    for start in range(0, op.value_dim, STRIP):
        count = min(STRIP, op.value_dim - start)
        for at in range(0, count, LANES):
            recalled = splat(0)
            for feature in range(op.key_dim):
                cells = advance(state, feature * op.value_dim + start + at)
                recalled = fma(load(cells, count - at, 0), splat(key[feature]), recalled)
            error = load(advance(value, start + at), count - at, 0) - recalled * splat(decay * key_scale)
            store(advance(changes, at), LANES, error * splat(strength * key_scale))
            store(advance(sums, at), LANES, splat(0))
        for feature in range(op.key_dim):
            k, q = splat(key[feature]), splat(query[feature])
            for at in range(0, count, LANES):
                cells = advance(state, feature * op.value_dim + start + at)
                new = fma(k, load(advance(changes, at), LANES, 0), load(cells, count - at, 0) * splat(decay))
                store(cells, count - at, new)
                store(advance(sums, at), LANES, fma(new, q, load(advance(sums, at), LANES, 0)))
        for at in range(0, count, LANES):
            store(advance(out, start + at), count - at, load(advance(sums, at), LANES, 0) * splat(query_scale))


@kernel(DeltaRule)
def delta_rule(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit is a row of one head, and the first of a span does the whole span."""
    op, step = operands[0], steps[0]
    size = op.key_dim * op.value_dim
    for unit in range(first, end):
        head, row = divmod(unit, step.rows)
        slot = step.slots[row]
        if row and step.slots[row - 1] == slot:
            continue
        state = advance(op.slots, (slot * op.heads + head) * size)
        for at in range(0 if step.positions[row] else size):
            state[at] = 0
        while row < step.rows and step.slots[row] == slot:
            _absorb(op, step, head, row, state)
            row += 1
