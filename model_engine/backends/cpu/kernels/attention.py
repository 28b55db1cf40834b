"""`blocked_attention` in float32, straight from the pages.

Scores and weighted values are both plain tile matmuls. A score sums over the head's features and an output over
absolute positions, each in order, and the softmax assigns positions to lanes by their number.

A tile always reads a full panel, even from a page or a head that is narrower. What it reads past the end lands in sums
that are overwritten or never used.
"""

import math

from model_engine.backends.cpu.kernels.blocked_attention import (
    BLOCK,
    QueryStack,
    bias_scores,
    cap_scores,
    make_attend,
    padded_depth,
    raise_peak,
    state_size,
    visible_to,
)
from model_engine.backends.cpu.kernels.jit import KernelStepArgs, Pointer, Rows, kernel, routine
from model_engine.backends.cpu.kernels.paged_kv import (
    AttentionArgs,
    Range,
    item_bytes,
    keys_at,
    load_scales,
    value_bytes,
    values_at,
)
from model_engine.backends.cpu.kernels.tiles import FLOAT16, INT8
from model_engine.backends.cpu.kernels.tiles.floats import multiply_kv_tile
from model_engine.backends.cpu.kernels.vectors import LANES, advance, exp2, largest, load, splat, store
from model_engine.backends.cpu.kernels.workspace import pitch
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

# The scratch memory is rows of this size: the scores of each of a tile's queries, the keys' scales and the values'.
_PITCH = pitch(BLOCK + PANEL)


@routine
def _multiply(op: AttentionArgs, shape: Range, left: Rows, right: Rows, sums: Rows, adds: bool, ahead: Rows) -> None:
    multiply_kv_tile(INT8 if op.is_int8 else FLOAT16, shape, left, right, sums, adds, ahead)


@routine
def _score(op: AttentionArgs, stack: QueryStack, tile: Range, seen: Range) -> None:
    """Scores a tile of queries, and meanwhile prefetches the same positions' values."""
    depth, at, size = padded_depth(op.head_dim), seen[0], item_bytes(op)
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        queries = advance(stack.queries, tile[0] * depth), depth
        keys = keys_at(op, stack.pages[index], stack.head, offset), op.page_size * size
        ahead = values_at(op, stack.pages[index], stack.head, offset), PANEL * value_bytes(op) // op.head_dim
        scores = advance(stack.scratch, at % BLOCK), _PITCH
        _multiply(op, (tile[1] - tile[0], op.head_dim), queries, keys, scores, False, ahead)
        at += min(PANEL, op.page_size - offset)


@routine
def _add_values(op: AttentionArgs, stack: QueryStack, tile: Range, seen: Range, upcoming: Range) -> None:
    """Adds a tile's weighted values, and meanwhile prefetches keys. `upcoming` is (first position, last there is)."""
    at, size = seen[0], item_bytes(op)
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        count, values = min(op.page_size - offset, seen[1] - at), values_at(op, stack.pages[index], stack.head, offset)
        keys = keys_at(op, stack.pages[min(upcoming[0] + at % BLOCK, upcoming[1]) // op.page_size], stack.head, 0)
        for feature in range(0, op.head_dim, PANEL):
            weights, right = (advance(stack.scratch, at % BLOCK), _PITCH), advance(values, feature * size)
            sums = advance(stack.states, tile[0] * state_size(op.head_dim) + feature), state_size(op.head_dim)
            ahead = advance(keys, feature * size * op.page_size), PANEL * value_bytes(op) // op.head_dim
            _multiply(op, (tile[1] - tile[0], count), weights, (right, value_bytes(op)), sums, True, ahead)
        at += count


@routine
def _softmax(scores: Pointer, state: Pointer, depth: int, visible: Range, covered: Range) -> None:
    """Turns a query's scores into weights, zero outside `visible`. The ranges are within the block."""
    start = covered[0] // LANES * LANES
    for hidden in range(start, min(visible[0], covered[1])):
        scores[hidden] = -math.inf
    peak = largest(advance(scores, start), visible[1] - start)
    if peak > state[depth + LANES]:
        raise_peak(state, depth, peak)
    shift, total = splat(state[depth + LANES]), load(advance(state, depth), LANES, 0)
    for at in range(start, covered[1], LANES):
        weights = exp2(load(advance(scores, at), visible[1] - at, -math.inf) - shift)
        store(advance(scores, at), LANES, weights)
        total += weights
    store(advance(state, depth), LANES, total)


@routine
def _scale(scores: Pointer, rows: int, scales: Pointer, covered: Range) -> None:
    for row in range(rows):
        for at in range(covered[0], covered[1], LANES):
            target, left = advance(scores, row * _PITCH + at), covered[1] - at
            store(target, left, load(target, left, 0) * load(advance(scales, at), left, 0))


@routine
def _attend_block(op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, seen: Range, upcoming: int) -> None:
    start, tiles, lacks_scales = seen[0] // BLOCK * BLOCK, -(-stack.size // TILE_ROWS), op.is_int8 != 0
    key_scales = advance(stack.scratch, TILE_ROWS * _PITCH)
    value_scales = advance(stack.scratch, (TILE_ROWS + 1) * _PITCH)
    for number in range(tiles):
        tile = stack.size * number // tiles, stack.size * (number + 1) // tiles
        end = visible_to(op, step, stack.first + tile[1] - 1)[1]
        low, high = max(seen[0], visible_to(op, step, stack.first + tile[0])[0]), min(seen[1], end)
        if low >= high:
            continue
        _score(op, stack, tile, (low, high))
        if lacks_scales:  # only now, when they have been fetched
            load_scales(op, stack.pages, stack.head, True, seen, advance(key_scales, seen[0] - start))
            load_scales(op, stack.pages, stack.head, False, seen, advance(value_scales, seen[0] - start))
            lacks_scales = False
        covered, scaled_rows = (low - start, high - start), tile[1] - tile[0] if op.is_int8 else 0
        _scale(stack.scratch, scaled_rows, key_scales, covered)
        for query in range(tile[0], tile[1]):
            first, last = visible_to(op, step, stack.first + query)
            scores = advance(stack.scratch, (query - tile[0]) * _PITCH)
            cap_scores(op, scores, covered)
            state, visible = advance(stack.states, query * state_size(op.head_dim)), (max(first, low), min(last, high))
            if op.reach:
                bias_scores(op, step, stack.head, stack.first + query, scores, start, visible)
            _softmax(scores, state, padded_depth(op.head_dim), (visible[0] - start, visible[1] - start), covered)
        _scale(stack.scratch, scaled_rows, value_scales, covered)
        _add_values(op, stack, tile, (low, high), (upcoming, end - 1))


@routine
def _begin(op: AttentionArgs, stack: QueryStack) -> None:
    """The queries serve as they are."""


_attend_units = make_attend(_begin, _attend_block)


@kernel(AttentionArgs)
def attend(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    _attend_units(operands[0], steps[0], first, end, (TILE_ROWS + 2) * _PITCH)
