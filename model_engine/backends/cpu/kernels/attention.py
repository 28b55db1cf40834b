"""Causal attention over paged keys and values.

The queries that share a KV head are stacked, token by token, and cut into tiles, so one pass over that
head's pages serves a whole tile. Scores and weighted values are both plain tile matmuls. A score sums
over the head's features and an output over absolute positions, each in order, and the softmax assigns
positions to lanes by their number. None of this depends on where pages or chunks begin.

A tile always reads a full panel, even from a page or a head that is narrower. What it reads past the
end lands in sums that are overwritten or never used.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from model_engine.backends.cpu.kernels.jit import Floats, HalvesAt, KernelStepArgs, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.tiles import FLOAT16
from model_engine.backends.cpu.kernels.tiles.floats import multiply_tile
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    copy_scaled,
    exp,
    lane_sum,
    largest,
    load,
    splat,
    store,
    store_halves,
)
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

Range: TypeAlias = tuple[int, int]  # the first, and one past the last


class AttentionArgs(NamedTuple):
    qkv: int
    width: int
    keys: HalvesAt
    values: HalvesAt
    kv_heads: int
    head_dim: int
    page_size: int
    group: int  # query heads for each KV head
    window: int
    out: int
    amx: int  # only `x86.attention` reads this


@routine
def block_at(op: AttentionArgs, page: int, head: int) -> int:
    return (page * op.kv_heads + head) * op.page_size * op.head_dim


@kernel(AttentionArgs)
def store_kv(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Writes the step's keys and values into their pages. A unit of work is a KV head."""
    op, step = operands[0], steps[0]
    rounded = np.empty(2 * op.head_dim + LANES, np.uint16)  # a key, and then a value
    for head in range(first, end):
        for row in range(step.rows):
            key = advance(row_of(step, op.qkv, op.width, row), (op.kv_heads * op.group + head) * op.head_dim)
            for start, source in ((0, key), (op.head_dim, advance(key, op.kv_heads * op.head_dim))):
                for at in range(0, op.head_dim, LANES):
                    store_halves(address(rounded, start + at), load(advance(source, at), op.head_dim - at, 0))
            page, offset = divmod(step.cells[row], op.page_size)
            keys = advance(op.keys, block_at(op, page, head) + offset)
            values = advance(op.values, block_at(op, page, head) + offset * op.head_dim)
            for feature in range(op.head_dim):
                keys[feature * op.page_size] = rounded[np.uint64(feature)]
            for feature in range(op.head_dim):
                values[feature] = rounded[np.uint64(op.head_dim + feature)]


@routine
def _exponentiate(scores: Pointer, visible: Range, seen: Range) -> np.float32:
    """Turns scores into softmax's numerators, zero outside `visible`, and returns their sum. `seen` is the tile's."""
    start = seen[0] // LANES * LANES
    for hidden in range(start, visible[0]):
        scores[hidden] = -math.inf
    peak, total = splat(largest(advance(scores, start), visible[1] - start)), splat(0)
    for at in range(start, seen[1], LANES):
        weights = exp(load(advance(scores, at), visible[1] - at, -math.inf) - peak)
        store(advance(scores, at), LANES, weights)
        total += weights
    return np.float32(lane_sum(total))


@routine
def _score(
    op: AttentionArgs, queries: Floats, rows: int, pages: Pointer, head: int, seen: Range, scores: Floats
) -> None:
    first, last, length = seen[0] // op.page_size, (seen[1] - 1) // op.page_size, seen[1]
    for index in range(first, last + 1):
        block = advance(op.keys, block_at(op, pages[index], head))
        if index < last:
            upcoming = advance(op.keys, block_at(op, pages[index + 1], head))
        else:
            upcoming = advance(op.values, block_at(op, pages[first], head))
        for offset in range(0, min(op.page_size, length - index * op.page_size), PANEL):
            multiply_tile(
                FLOAT16,
                (rows, op.head_dim),
                (address(queries, 0), op.head_dim),
                (advance(block, offset), op.page_size),
                (address(scores, index * op.page_size + offset), scores.shape[1]),
                False,
                (advance(upcoming, offset * op.head_dim), PANEL),
            )


@routine
def _add_values(
    op: AttentionArgs, scores: Floats, rows: int, pages: Pointer, head: int, seen: Range, sums: Floats
) -> None:
    first, last, length = seen[0] // op.page_size, (seen[1] - 1) // op.page_size, seen[1]
    for index in range(first, last + 1):
        block = advance(op.values, block_at(op, pages[index], head))
        upcoming = advance(op.values, block_at(op, pages[min(index + 1, last)], head))
        for feature in range(0, op.head_dim, PANEL):
            multiply_tile(
                FLOAT16,
                (rows, min(op.page_size, length - index * op.page_size)),
                (address(scores, index * op.page_size), scores.shape[1]),
                (advance(block, feature), op.head_dim),
                (address(sums, feature), sums.shape[1]),
                index > first,
                (advance(upcoming, feature * op.page_size), PANEL),
            )


@routine
def visible_to(op: AttentionArgs, step: KernelStepArgs, query: int) -> Range:
    end = step.positions[query // op.group] + 1
    return max(0, end - op.window), end


@routine
def _attend_rows(op: AttentionArgs, step: KernelStepArgs, head: int, first_row: int, end_row: int) -> None:
    """Attends for rows that all belong to one chunk. Query `i` belongs to row `i // group`."""
    queries = np.empty((TILE_ROWS, op.head_dim), np.float32)
    scores = np.empty((TILE_ROWS, pitch(step.positions[end_row - 1] + PANEL + 1)), np.float32)
    sums = np.empty((TILE_ROWS, -(-op.head_dim // PANEL) * PANEL), np.float32)
    totals = np.empty(TILE_ROWS, np.float32)
    pages, out_width = advance(step.pages, step.tables[first_row]), op.kv_heads * op.group * op.head_dim
    for first in range(first_row * op.group, end_row * op.group, TILE_ROWS):
        rows = min(TILE_ROWS, end_row * op.group - first)
        first_page = visible_to(op, step, first)[0] // op.page_size
        seen = first_page * op.page_size, visible_to(op, step, first + rows - 1)[1]
        for i in range(rows):
            row, in_group = divmod(first + i, op.group)
            query = advance(row_of(step, op.qkv, op.width, row), (head * op.group + in_group) * op.head_dim)
            copy_scaled(query, 1 / math.sqrt(op.head_dim), address(queries, i * op.head_dim), op.head_dim)
        _score(op, queries, rows, pages, head, seen, scores)
        for i in range(rows):
            totals[i] = _exponentiate(address(scores, i * scores.shape[1]), visible_to(op, step, first + i), seen)
        _add_values(op, scores, rows, pages, head, seen, sums)
        for i in range(rows):
            row, in_group = divmod(first + i, op.group)
            target = advance(row_of(step, op.out, out_width, row), (head * op.group + in_group) * op.head_dim)
            copy_scaled(address(sums, i * sums.shape[1]), 1 / totals[i], target, op.head_dim)


@routine
def rows_in_chunk(step: KernelStepArgs, row: int, limit: int) -> int:
    """How many rows from `row` on belong to the same chunk, up to `limit`."""
    count = 1
    while count < min(limit, step.rows - row) and step.tables[row + count] == step.tables[row]:
        count += 1
    return count


@kernel(AttentionArgs)
def attend(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit of work is one row's queries for one KV head. A head's units are numbered consecutively."""
    op, step = operands[0], steps[0]
    while first < end:
        head, row = divmod(first, step.rows)
        count = rows_in_chunk(step, row, end - first)
        _attend_rows(op, step, head, row, row + count)
        first += count
