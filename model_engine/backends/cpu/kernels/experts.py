"""A mixture of experts: choose, sort by expert, multiply, and add up.

Each pair of a token and one of its experts gets a row of its own, and these rows are sorted by expert. An expert's rows
then go through the ordinary matmul kernel together, so its weights come from memory once, or not at all. That kernel
gives a row the same bits in any company, and a token's results are added in the order of its choices.

A token's row of `routes` holds its experts' numbers, their weights, and the places of their rows, all as floats. The
place is negative for an expert of another rank.
"""

import math
from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.activations import sigmoid
from model_engine.backends.cpu.kernels.jit import Floats, FloatsAt, IndicesAt, KernelStepArgs, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.rowwise import add_scaled
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    exp,
    lane_sum,
    largest,
    load,
    pointer_to,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.work_sharing import call_kernel
from model_engine.backends.cpu.kernels.workspace import row_of

_STEP_WORDS = len(KernelStepArgs._fields)
_ROWS, _FIRST_ROW = map(KernelStepArgs._fields.index, ("rows", "first_row"))


class RouteArgs(NamedTuple):
    """See `Routing`."""

    logits: int
    experts: int
    top_k: int
    sigmoid: int
    normalized: int
    scales: FloatsAt
    biases: FloatsAt
    groups: int
    top_groups: int
    routes: int


@routine
def _take_best(merits: Floats) -> int:
    """Returns the index of the highest merit, and strikes it out. With NaNs it returns some valid index."""
    best = 0
    for index in range(1, len(merits)):
        best = index if merits[index] > merits[best] else best
    merits[best] = -math.inf
    return best


@routine
def _score(op: RouteArgs, logits: Pointer, scores: Pointer) -> float:
    """Writes the scores, and returns what to divide them by."""
    peak, total = splat(largest(logits, op.experts)), splat(0)
    for at in range(0, op.experts, LANES):
        vector = load(advance(logits, at), op.experts - at, -math.inf)
        vector = sigmoid(vector) if op.sigmoid else exp(vector - peak)
        store(advance(scores, at), op.experts - at, vector)
        total += vector
    return 1.0 if op.sigmoid else float(lane_sum(total))


@routine
def _drop_groups(op: RouteArgs, merits: Floats, sums: Floats) -> None:
    size = op.experts // op.groups
    for group in range(op.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        sums[group] = best + second
    for _ in range(op.top_groups):
        _take_best(sums)
    for expert in range(op.experts):
        if sums[expert // size] != -math.inf:
            merits[expert] = -math.inf


@kernel(RouteArgs)
def route(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit of work is a token."""
    op, step = operands[0], steps[0]
    scores, merits = np.empty(op.experts, np.float32), np.empty(op.experts, np.float32)
    group_sums = np.empty(op.groups, np.float32)
    for row in range(first, end):
        divisor = _score(op, row_of(step, op.logits, op.experts, row), address(scores, 0))
        for expert in range(op.experts):
            merits[expert] = scores[expert] / divisor + op.biases[expert]
        if op.top_groups < op.groups:
            _drop_groups(op, merits, group_sums)
        routes, total = row_of(step, op.routes, 3 * op.top_k, row), 1e-20
        for choice in range(op.top_k):
            routes[choice] = expert = _take_best(merits)
            total += scores[expert]
        for choice in range(op.top_k):
            expert = int(routes[choice])
            routes[op.top_k + choice] = scores[expert] / (total if op.normalized else divisor) * op.scales[expert]


class SortArgs(NamedTuple):
    routes: int
    top_k: int
    first_expert: int
    experts: int  # those of this rank
    batches: IndicesAt  # how many experts have rows, and then for each its index, its first row and its number of rows


@kernel(SortArgs)
def sort_by_expert(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A counting sort, as one unit of work."""
    op, step = operands[0], steps[0]
    places = np.zeros(op.experts, np.int64)
    for row in range(step.rows):
        routes = row_of(step, op.routes, 3 * op.top_k, row)
        for choice in range(op.top_k):
            expert = int(routes[choice]) - op.first_expert
            if 0 <= expert < op.experts:
                places[expert] += 1
    op.batches[0] = place = 0
    for expert in range(op.experts):
        count, places[expert] = places[expert], place
        if count:
            batch = advance(op.batches, 1 + 3 * op.batches[0])
            batch[0], batch[1], batch[2] = expert, place, count
            op.batches[0] += 1
            place += count
    for row in range(step.rows):
        routes = row_of(step, op.routes, 3 * op.top_k, row)
        for choice in range(op.top_k):
            routes[2 * op.top_k + choice] = -1
            expert = int(routes[choice]) - op.first_expert
            if 0 <= expert < op.experts:
                routes[2 * op.top_k + choice] = places[expert]
                places[expert] += 1


class SortedRowsArgs(NamedTuple):
    routes: int
    top_k: int
    width: int
    by_token: int
    by_expert: int
    adds_to_out: int = 0


@kernel(SortedRowsArgs)
def dispatch(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Copies a token's row, in whatever form the matmul takes it, to its experts' rows. A unit of work is a token."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, routes = row_of(step, op.by_token, op.width, row), row_of(step, op.routes, 3 * op.top_k, row)
        for choice in range(op.top_k):
            place = int(routes[2 * op.top_k + choice])
            if place >= 0:
                target = row_of(step, op.by_expert, op.width, place)
                for at in range(0, op.width, LANES):
                    store(advance(target, at), LANES, load(advance(x, at), LANES, 0))


@kernel(SortedRowsArgs)
def combine(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Adds up a token's weighted results. A unit of work is a token."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        out, routes = row_of(step, op.by_token, op.width, row), row_of(step, op.routes, 3 * op.top_k, row)
        for at in range(0, 0 if op.adds_to_out else op.width, LANES):
            store(advance(out, at), LANES, splat(0))
        for choice in range(op.top_k):
            place = int(routes[2 * op.top_k + choice])
            if place >= 0:
                add_scaled(row_of(step, op.by_expert, op.width, place), routes[op.top_k + choice], out, op.width)


class GroupedMatmulArgs(NamedTuple):
    function: int  # the address of a matmul kernel
    operands: IndicesAt  # the addresses of its arguments for each expert
    panels: int  # its units of work
    batches: IndicesAt  # see `SortArgs`
    units: int


@kernel(GroupedMatmulArgs)
def multiply_grouped(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """The panels of the experts that have rows are numbered through, and each unit of work is an equal part of them."""
    op, step = operands[0], np.empty(_STEP_WORDS, np.int64)
    for word in range(_STEP_WORDS):
        step[word] = pointer_to(steps, np.int64)[word]
    panels = op.batches[0] * op.panels
    at, stop = panels * first // op.units, panels * end // op.units
    while at < stop:
        number, panel = divmod(at, op.panels)
        batch, count = advance(op.batches, 1 + 3 * number), min(op.panels - panel, stop - at)
        step[_FIRST_ROW], step[_ROWS] = batch[1], batch[2]
        call_kernel(op.function, op.operands[batch[0]], step.ctypes.data, panel, panel + count)
        at += count
    step[0] = 0  # keeps the array alive up to here, which its address does not
