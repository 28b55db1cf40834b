"""Recurrent layers, which keep their state in a state slot. Prefill runs them token by token, just as decode does."""

import math
from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.activations import silu
from model_engine.backends.cpu.kernels.jit import Floats, FloatsAt, KernelStepArgs, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.vectors import LANES, advance, aligned, fma, load, splat, store, sum_of_squares
from model_engine.backends.cpu.kernels.workspace import row_of

STRIP = 64  # the features in one unit of a convolution's work
BAND = 2 * LANES  # columns of a head's state that are updated together
_NORM_EPS = 1e-6


class ConvolutionArgs(NamedTuple):
    x: int
    width: int
    taps: FloatsAt
    kept_rows: int
    slots: FloatsAt


@kernel(ConvolutionArgs)
def convolve(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Computes in place. A unit of work is a strip of features."""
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


class DeltaRuleArgs(NamedTuple):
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
def _query(op: DeltaRuleArgs, step: KernelStepArgs, head: int, row: int) -> Pointer:
    return advance(row_of(step, op.qkv, op.width, row), head * op.key_heads // op.heads * op.key_dim)


@routine
def _key(op: DeltaRuleArgs, step: KernelStepArgs, head: int, row: int) -> Pointer:
    return advance(_query(op, step, head, row), op.key_heads * op.key_dim)


@routine
def _factors(op: DeltaRuleArgs, step: KernelStepArgs, head: int, row: int) -> tuple[float, float, float, float]:
    """One token's factors for the state, for `key @ state`, for the update to the state, and for `query @ state`."""
    gates = row_of(step, op.gates, 2 * op.heads, row)
    a, b = np.float64(gates[op.heads + head] + op.offsets[head]), np.float64(gates[head])
    softplus = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
    decay = math.exp(-math.exp(np.float64(op.log_rates[head])) * softplus)
    key_length = math.sqrt(sum_of_squares(_key(op, step, head, row), op.key_dim) + _NORM_EPS)
    query_length = math.sqrt(sum_of_squares(_query(op, step, head, row), op.key_dim) + _NORM_EPS)
    return decay, decay / key_length, 1 / (1 + math.exp(-b)) / key_length, 1 / query_length / math.sqrt(op.key_dim)


@routine
def _run_band(
    op: DeltaRuleArgs, step: KernelStepArgs, head: int, first: int, factors: Floats, band: Any, col: int
) -> None:
    """Runs a chunk's tokens through a band. The pass that applies one token also multiplies by the next one's key."""
    (start, stride), left, key = band, op.value_dim - col, _key(op, step, head, first)
    low, high = splat(0), splat(0)  # the band's two halves of `key @ state`
    for feature in range(op.key_dim):
        cells, k = advance(start, feature * stride), splat(key[feature])
        low, high = fma(load(cells, LANES, 0), k, low), fma(load(advance(cells, LANES), LANES, 0), k, high)

    for index in range(len(factors)):
        row, decay = first + index, splat(factors[index, 0])
        k_scale, beta, scale = splat(factors[index, 1]), splat(factors[index, 2]), splat(factors[index, 3])
        query, next_key = _query(op, step, head, row), _key(op, step, head, first + min(index + 1, len(factors) - 1))
        value = advance(row_of(step, op.qkv, op.width, row), op.width - (op.heads - head) * op.value_dim + col)
        low_change = (load(value, left, 0) - low * k_scale) * beta
        high_change = (load(advance(value, LANES), left - LANES, 0) - high * k_scale) * beta
        low, high, low_out, high_out = splat(0), splat(0), splat(0), splat(0)
        for feature in range(op.key_dim):
            cells, k = advance(start, feature * stride), splat(key[feature])
            new_low = fma(k, low_change, load(cells, LANES, 0) * decay)
            new_high = fma(k, high_change, load(advance(cells, LANES), LANES, 0) * decay)
            store(cells, LANES, new_low)
            store(advance(cells, LANES), LANES, new_high)
            q, k = splat(query[feature]), splat(next_key[feature])
            low_out, high_out = fma(new_low, q, low_out), fma(new_high, q, high_out)
            low, high = fma(new_low, k, low), fma(new_high, k, high)
        out = advance(row_of(step, op.out, op.heads * op.value_dim, row), head * op.value_dim + col)
        store(out, left, low_out * scale)
        store(advance(out, LANES), left - LANES, high_out * scale)
        key = next_key


@routine
def _recur(op: DeltaRuleArgs, step: KernelStepArgs, head: int, rows: range, columns: range, band: Pointer) -> None:
    """The state's columns are independent, so it is cut into bands that each stay in the first-level cache."""
    state = advance(op.slots, (step.slots[rows.start] * op.heads + head) * op.key_dim * op.value_dim)
    kept_columns, factors = op.value_dim if step.positions[rows.start] else 0, np.empty((len(rows), 4), np.float32)
    for row in rows:
        factors[row - rows.start] = _factors(op, step, head, row)
    for column in columns:
        if len(rows) == 1 and column + BAND <= kept_columns:  # one token would not repay the copies
            _run_band(op, step, head, rows.start, factors, (advance(state, column), op.value_dim), column)
            continue
        for feature in range(op.key_dim):
            for at in (0, LANES):
                cells = load(advance(state, feature * op.value_dim + column + at), kept_columns - column - at, 0)
                store(advance(band, feature * BAND + at), LANES, cells)
        _run_band(op, step, head, rows.start, factors, (band, BAND), column)
        for feature in range(op.key_dim):
            for at in (0, LANES):
                cells = load(advance(band, feature * BAND + at), LANES, 0)
                store(advance(state, feature * op.value_dim + column + at), op.value_dim - column - at, cells)


@kernel(DeltaRuleArgs)
def delta_rule(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit of work is a band of one row of one head. A chunk's first row does the work of the whole chunk."""
    op, step = operands[0], steps[0]
    bands, memory = -(-op.value_dim // BAND), np.empty(op.key_dim * BAND + LANES, np.float32)
    for head_row in range(first // bands, -(-end // bands)):
        head, row = divmod(head_row, step.rows)
        if row == 0 or step.slots[row - 1] != step.slots[row]:
            end_row = row + 1
            while end_row < step.rows and step.slots[end_row] == step.slots[row]:
                end_row += 1
            columns = range(max(0, first - head_row * bands) * BAND, min(bands, end - head_row * bands) * BAND, BAND)
            _recur(op, step, head, range(row, end_row), columns, aligned(memory))
    memory[0] = 0  # keeps the array alive up to here, which a pointer into it does not
