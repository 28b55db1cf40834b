"""Causal attention over paged KV, a block of positions at a time. The matmuls within a block are left to the caller.

The queries that share a KV head are stacked, token by token, so a block comes from memory once and serves them all. The
softmax is carried from block to block (Milakov and Gimelshein, 2018). A query's state is its weighted sum of values,
the sum of its weights, and its peak: a weight is `2 ** (score - peak)`.

One stream has too few heads for many threads. So spans of positions are dealt out in turn to `SPLITS` splits, each of
which has a state of its own, and these are merged in order. In a step of few rows every split is a unit of work, and
leaves its state in `partials` for a second kernel. In a larger step one thread takes a query's splits one after
another, with the same sums. Blocks and spans begin at multiples of their size, and a position that a query does not see
adds an exact zero. So a query's bits depend on neither the batch, nor the threads, nor where pages and chunks begin.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.activations import soft_cap
from model_engine.backends.cpu.kernels.jit import KernelStepArgs, Pointer, jitable, kernel, routine
from model_engine.backends.cpu.kernels.paged_kv import AttentionArgs, Range, copy_head, unpack_latents, value_bytes
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    aligned,
    copy_scaled,
    exp,
    exp2,
    fma,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.workspace import row_of
from model_engine.backends.cpu.target import PANEL

BLOCK = 256  # positions
SPLITS = 16
_SPAN = 2 * BLOCK
_SPLIT_ROWS = 8  # the most rows in a step whose splits are units of work
_QUERIES = 384  # the most that share a pass over the blocks
_KEPT_TOGETHER = 32  # queries of a chunk that threads do not divide, since each would pass over the blocks
_SPARE_QUERIES = 31  # AMX reads and writes whole tiles
_NO_PEAK = -3e38
_LOG2_E = math.log2(math.e)


class QueryStack(NamedTuple):
    """Some queries of one chunk and one KV head. Query `i` of a step belongs to row `i // group`."""

    head: int
    first: int
    size: int
    pages: Pointer  # their block table
    queries: Pointer  # [size, padded_depth]
    states: Pointer  # [size, state_size]
    scratch: Pointer


@jitable
def padded_depth(head_dim: int) -> int:
    return -(-head_dim // PANEL) * PANEL


@jitable
def state_size(head_dim: int) -> int:
    """A state is the sums of values, a vector of sums of weights, and the peak at the start of another vector."""
    return padded_depth(head_dim) + 2 * LANES


def partials_size(heads: int, head_dim: int) -> int:
    return _SPLIT_ROWS * heads * SPLITS * state_size(head_dim)


@routine
def visible_to(op: AttentionArgs, step: KernelStepArgs, query: int) -> Range:
    end = step.positions[query // op.group] + 1
    return max(0, end - op.window), step.ends[query // op.group] if op.bidirectional else end


@routine
def cap_scores(op: AttentionArgs, scores: Pointer, covered: Range) -> None:
    for at in range(covered[0], covered[1] if op.soft_cap else 0, LANES):
        capped = soft_cap(load(advance(scores, at), covered[1] - at, 0), op.soft_cap * _LOG2_E)
        store(advance(scores, at), covered[1] - at, capped)


@routine
def bias_scores(
    op: AttentionArgs, step: KernelStepArgs, head: int, query: int, scores: Pointer, start: int, seen: Range
) -> None:
    """Adds a query's distance biases to its scores for the positions `seen`. `scores` begins at position `start`."""
    row = head * op.group + query % op.group
    biases = advance(op.distance_biases, row * (2 * op.reach + 1) + op.reach - step.positions[query // op.group])
    for at in range(seen[0], seen[1], LANES):
        target, left = advance(scores, at - start), seen[1] - at
        store(target, left, fma(load(advance(biases, at), left, 0), splat(_LOG2_E), load(target, left, 0)))


@routine
def raise_peak(state: Pointer, depth: int, peak: np.float32) -> None:
    factor = exp2(splat(state[depth + LANES] - peak))
    for at in range(0, depth + LANES, LANES):
        store(advance(state, at), LANES, load(advance(state, at), LANES, 0) * factor)
    state[depth + LANES] = peak


@routine
def _merge(state: Pointer, other: Pointer, depth: int) -> None:
    peak, other_peak = state[depth + LANES], other[depth + LANES]
    higher, lower = (other, state) if other_peak > peak else (state, other)
    factor = exp2(splat(-abs(peak - other_peak)))
    for at in range(0, depth + LANES, LANES):
        total = fma(load(advance(lower, at), LANES, 0), factor, load(advance(higher, at), LANES, 0))
        store(advance(state, at), LANES, total)
    state[depth + LANES] = max(peak, other_peak)


@routine
def _head_of(op: AttentionArgs, row: Pointer, head: int, query: int) -> Pointer:
    return advance(row, (head * op.group + query % op.group) * op.head_dim)


@routine
def _write_out(op: AttentionArgs, step: KernelStepArgs, head: int, query: int, state: Pointer) -> None:
    out = row_of(step, op.out, op.kv_heads * op.group * op.head_dim, query // op.group)
    total = lane_sum(load(advance(state, padded_depth(op.head_dim)), LANES, 0))
    if op.has_sinks:
        peak = state[padded_depth(op.head_dim) + LANES] / _LOG2_E
        total += lane_max(exp(splat(op.sinks[head * op.group + query % op.group] - peak)))
    copy_scaled(state, 1 / total, _head_of(op, out, head, query), op.head_dim)


@routine
def _partial(op: AttentionArgs, head: int, query: int, split: int) -> Pointer:
    return advance(op.partials, ((query * op.kv_heads + head) * SPLITS + split) * state_size(op.head_dim))


@routine
def _used_splits(end: int) -> int:
    return min(SPLITS, -(-end // _SPAN))


@routine
def _rows_in_chunk(step: KernelStepArgs, row: int, limit: int) -> int:
    """How many rows from `row` on belong to the same chunk, up to `limit`."""
    count = 1
    while count < min(limit, step.rows - row) and step.tables[row + count] == step.tables[row]:
        count += 1
    return count


@routine
def _first_task(op: AttentionArgs, step: KernelStepArgs, unit: int, parts: int) -> int:
    """Where a thread's tasks begin or end, if its units do so at `unit`."""
    task, together = -(-unit * parts // SPLITS), max(1, _KEPT_TOGETHER // op.group)
    row = task % step.rows
    return task + _rows_in_chunk(step, row - 1, 1 + -row % together) - 1 if row else task


@routine
def _stack(op: AttentionArgs, step: KernelStepArgs, head: int, queries: Range, memory: Pointer) -> QueryStack:
    """Copies the queries, scaled so that their scores are powers of two. Two sets of states follow them in memory."""
    (first, end), depth = queries, padded_depth(op.head_dim)
    for query in range(first, end):
        source = _head_of(op, row_of(step, op.qkv, op.width, query // op.group), head, query)
        copy_head(op, source, _LOG2_E * op.scale, advance(memory, (query - first) * depth))
    states = advance(memory, (end - first + _SPARE_QUERIES) * depth)
    scratch = advance(states, 2 * (end - first + _SPARE_QUERIES) * state_size(op.head_dim))
    pages = advance(step.pages, step.tables[op.kind * step.rows + first // op.group])
    return QueryStack(head, first, end - first, pages, memory, states, scratch)


@routine
def _clear(op: AttentionArgs, stack: QueryStack) -> None:
    depth = padded_depth(op.head_dim)
    for query in range(stack.size):
        state = advance(stack.states, query * state_size(op.head_dim))
        for at in range(0, depth + LANES, LANES):
            store(advance(state, at), LANES, splat(0))
        state[depth + LANES] = _NO_PEAK


@routine
def _keep_split(op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, split: int, is_last: bool) -> None:
    """Copies a split's states to `partials`, or merges them with the earlier splits' and at last writes the results."""
    size = state_size(op.head_dim)
    for query in range(stack.size):
        state = advance(stack.states, query * size)
        merged = advance(state, (stack.size + _SPARE_QUERIES) * size)
        if step.rows <= _SPLIT_ROWS:
            copy_scaled(state, 1, _partial(op, stack.head, stack.first + query, split), size - LANES + 1)
            continue
        if split:
            _merge(merged, state, padded_depth(op.head_dim))
        elif not is_last:
            copy_scaled(state, 1, merged, size - LANES + 1)
        if is_last:
            _write_out(op, step, stack.head, stack.first + query, merged if split else state)


def make_attend(begin: Callable[..., None], attend_block: Callable[..., None]) -> Callable[..., None]:
    """Returns the body of an attention kernel, which has `kv_heads * SPLITS` units of work for each row.

    `begin(op, stack)` prepares for a stack. `attend_block(op, step, stack, seen, upcoming)` adds the positions `seen`,
    which lie in one block, to the stack's states. `upcoming` is where the next block begins, for it to prefetch.
    """

    def attend_split(op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, split: int, visible: Range) -> None:
        low, high = visible
        _clear(op, stack)
        for span in range(split * _SPAN, high, SPLITS * _SPAN):
            next_span = span + SPLITS * _SPAN if span + SPLITS * _SPAN < high else (split + 1) * _SPAN
            for start in range(span, span + _SPAN, BLOCK):
                seen = max(low, start), min(high, start + BLOCK)
                if seen[0] < seen[1] and op.latent:
                    compiled_latents(op, step, stack, seen)
                elif seen[0] < seen[1]:
                    attend_block(op, step, stack, seen, seen[1] if seen[1] % _SPAN else next_span)
        _keep_split(op, step, stack, split, split == _used_splits(high) - 1)

    def attend_latents(op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, seen: Range) -> None:
        """Unpacks the block into a pool of its own, which all the heads then read."""
        first_page, pages = seen[0] // op.page_size, -(-BLOCK // op.page_size) + 1
        size = pages * op.page_size * value_bytes(op)
        memory, table = np.empty(2 * size + 4 * PANEL, np.uint8), np.arange(pages)
        unpacked = AttentionArgs(address(memory, 0), address(memory, size), *op[2:])
        unpack_latents(op, stack.pages, seen, unpacked)
        moved = QueryStack(*stack[:3], address(table, -first_page), *stack[4:])
        attend_block(unpacked, step, moved, seen, seen[0] // BLOCK * BLOCK)
        memory[0] = table[0]  # keeps the arrays alive up to here, which pointers into them do not

    def attend_units(op: AttentionArgs, step: KernelStepArgs, first: int, end: int, scratch_size: int) -> None:
        # A row of a head is one task, or one for each split. As one task, only every `SPLITS`th unit has work.
        parts = SPLITS if step.rows <= _SPLIT_ROWS else 1
        task, end_task = _first_task(op, step, first, parts), _first_task(op, step, end, parts)
        most = min(_QUERIES, step.rows * op.group) + _SPARE_QUERIES
        memory = np.empty(3 * most * state_size(op.head_dim) + scratch_size + LANES, np.float32)
        while task < end_task:
            (head, part), row = divmod(task // step.rows, parts), task % step.rows
            rows = _rows_in_chunk(step, row, end_task - task)
            for query in range(row * op.group, (row + rows) * op.group, _QUERIES):
                end_query = min(query + _QUERIES, (row + rows) * op.group)
                visible = visible_to(op, step, query)[0], visible_to(op, step, end_query - 1)[1]
                splits = range(part, _used_splits(visible[1]), parts)
                if len(splits):
                    stack = _stack(op, step, head, (query, end_query), aligned(memory))
                    begin(op, stack)
                    for split in splits:
                        compiled_split(op, step, stack, split, visible)
            task += rows
        memory[0] = 0  # keeps the array alive up to here, which a pointer into it does not

    # Compiled code is linked by name, so each caller's needs names of its own.
    attend_split.__module__ = attend_latents.__module__ = attend_units.__module__ = attend_block.__module__
    compiled_split, compiled_latents = routine(attend_split), routine(attend_latents)
    return routine(attend_units)


@kernel(AttentionArgs)
def merge_splits(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Finishes a step of few rows. A unit of work is a query head."""
    op, step = operands[0], steps[0]
    for row in range(step.rows if step.rows <= _SPLIT_ROWS else 0):
        for unit in range(first, end):
            head, query = unit // op.group, row * op.group + unit % op.group
            state = _partial(op, head, query, 0)
            for split in range(1, _used_splits(visible_to(op, step, query)[1])):
                _merge(state, _partial(op, head, query, split), padded_depth(op.head_dim))
            _write_out(op, step, head, query, state)
