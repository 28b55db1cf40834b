"""`kernels.attention` with both of its products in bfloat16.

The pages stay in float16, so that every node stores and sends the same KV. A block of positions at a time is rounded
into panels, which then serve many queries, and the softmax is carried from block to block (Milakov and Gimelshein,
2018). Blocks begin at multiples of their size, and a position that a query does not see adds an exact zero to its sums.
So a query's bits depend neither on its neighbours nor on where pages and chunks begin.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.attention import Attention, Range, block_at, rows_of_span, visible_to
from model_engine.backends.cpu.kernels.jit import Emitter, Floats, Pointer, Step, intrinsic, kernel, routine
from model_engine.backends.cpu.kernels.tile import FLOATS, INTS
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    advance,
    aligned,
    copy_scaled,
    fma,
    lane_sum,
    largest,
    load,
    load_halves,
    prefetch,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.kernels.x86.bfloat16 import multiply_pairs, round_row
from model_engine.backends.cpu.kernels.x86.instructions import (
    AMX_ROW_BYTES,
    AMX_ROWS,
    configure_tiles,
    dot_pairs,
    release_tiles,
    rough_exp2,
    to_bfloat16,
)
from model_engine.backends.cpu.target import PANEL

_BLOCK = 256  # positions
_QUERIES = 384  # that share a block's panels
_TILE = 2 * AMX_ROWS  # queries whose scores are held at once
_SCORES_PITCH, _WEIGHTS_PITCH = pitch(_BLOCK), pitch(_BLOCK // 2)
_HEADROOM = 8  # powers of two above a query's largest score, so that its sums are seldom rescaled


class _Buffers(NamedTuple):
    """Rows have `depth` features, which is the head's size in whole panels."""

    depth: int
    queries: Pointer  # [queries, depth / 2]
    sums: Pointer  # [queries, depth]
    totals: Pointer  # [queries, LANES], of the weights
    tops: Pointer  # [queries]: a weight is 2 ** (score - top)
    panels: Pointer  # the block's keys as [_BLOCK / PANEL, depth / 2, PANEL], then values as [depth / PANEL, ...]
    scores: Pointer  # [_TILE, _BLOCK]
    weights: Pointer  # [_TILE, _BLOCK / 2]


@intrinsic
def _pairs_of(_: Any, firsts: Any, seconds: Any) -> Emitter:
    """Lane by lane, both as bfloat16. They come from float16, so adding half a step leaves a NaN what it is."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        low, high = (builder.add(builder.bitcast(each, INTS), INTS([0x7FFF] * LANES)) for each in args)
        low, high = builder.lshr(low, INTS([16] * LANES)), builder.and_(high, INTS([-(1 << 16)] * LANES))
        return builder.bitcast(builder.or_(low, high), FLOATS)

    return firsts(firsts, seconds), emit


@routine
def _gather_keys(op: Attention, pages: Pointer, head: int, seen: Range, own: _Buffers) -> None:
    """Meanwhile it prefetches the same positions' values."""
    at = seen[0]
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        count, block = min(LANES - at % LANES, op.page_size - offset), block_at(op, pages[index], head)
        keys, values = advance(op.keys, block + offset), advance(op.values, block + offset * op.head_dim)
        target = advance(own.panels, at % _BLOCK // PANEL * PANEL * own.depth // 2 + at % PANEL)
        for pair in range(op.head_dim // 2):
            firsts = advance(keys, 2 * pair * op.page_size)
            pairs = _pairs_of(load_halves(firsts), load_halves(advance(firsts, op.page_size)))
            store(advance(target, pair * PANEL), count, pairs)
            prefetch(advance(values, pair * 2 * LANES))
        for pair in range(op.head_dim // 2, own.depth // 2):
            last = load_halves(advance(keys, 2 * pair * op.page_size)) if 2 * pair < op.head_dim else splat(0)
            store(advance(target, pair * PANEL), count, _pairs_of(last, splat(0)))
        at += count


@routine
def _gather_values(op: Attention, pages: Pointer, head: int, seen: Range, end: int, own: _Buffers) -> None:
    """With zeros around them, since a weight of zero would not hide a NaN. It prefetches the next block's keys."""
    first = seen[0] // PANEL * PANEL
    index, offset = divmod(first, op.page_size)
    later_index, later_offset = divmod(first + _BLOCK, op.page_size)
    panels, even = advance(own.panels, _BLOCK * own.depth // 2), op.values
    for at in range(first, -(-seen[1] // PANEL) * PANEL):
        values = advance(op.values, block_at(op, pages[index], head) + offset * op.head_dim if at < seen[1] else 0)
        if at + _BLOCK < end:
            keys = advance(op.keys, block_at(op, pages[later_index], head) + later_offset * op.head_dim)
            for feature in range(0, op.head_dim, 2 * LANES):
                prefetch(advance(keys, feature))
        if at % 2:
            has_even, has_odd = seen[0] < at <= seen[1], seen[0] <= at < seen[1]
            for feature in range(0, op.head_dim, LANES):
                firsts = load_halves(advance(even, feature)) if has_even else splat(0)
                seconds = load_halves(advance(values, feature)) if has_odd else splat(0)
                place = (feature // PANEL * _BLOCK + at % _BLOCK - 1) * PANEL // 2 + feature % PANEL
                store(advance(panels, place), LANES, _pairs_of(firsts, seconds))
        even = values
        index, offset = (index, offset + 1) if offset + 1 < op.page_size else (index + 1, 0)
        is_within = later_offset + 1 < op.page_size
        later_index, later_offset = (later_index, later_offset + 1) if is_within else (later_index + 1, 0)


@routine
def _weigh(own: _Buffers, query: int, scale: np.float32, visible: Range, covered: Range) -> None:
    """Turns a query's scores into softmax's numerators. The ranges are within the block."""
    scores = advance(own.scores, query % _TILE * _SCORES_PITCH)
    weights, totals = advance(own.weights, query % _TILE * _WEIGHTS_PITCH), advance(own.totals, query * LANES)
    for hidden in range(covered[0], min(visible[0], covered[1])):
        scores[hidden] = -math.inf
    top = largest(advance(scores, covered[0]), visible[1] - covered[0]) * scale
    if top > own.tops[query]:
        top = np.ceil(top) + np.float32(_HEADROOM)
        factor, sums = rough_exp2(splat(own.tops[query] - top)), advance(own.sums, query * own.depth)
        for at in range(0, own.depth, LANES):
            store(advance(sums, at), LANES, load(advance(sums, at), LANES, 0) * factor)
        store(totals, LANES, load(totals, LANES, 0) * factor)
        own.tops[query] = top
    shift, total, ones = splat(-own.tops[query]), load(totals, LANES, 0), to_bfloat16(splat(1), splat(1))
    for at in range(covered[0], covered[1], PANEL):
        low = load(advance(scores, at), visible[1] - at, -math.inf)
        high = load(advance(scores, at + LANES), visible[1] - at - LANES, -math.inf)
        pairs = to_bfloat16(rough_exp2(fma(low, splat(scale), shift)), rough_exp2(fma(high, splat(scale), shift)))
        store(advance(weights, at // 2), LANES, pairs)
        total = dot_pairs(total, pairs, ones)
    store(totals, LANES, total)


@routine
def _attend_tile(op: Attention, step: Step, first: int, tile: Range, start: int, own: _Buffers) -> None:
    """Adds the block at `start` to the sums of a tile of queries, which are counted from `first`."""
    low = max(0, visible_to(op, step, first + tile[0])[0] - start) // PANEL * PANEL
    high = -(-min(_BLOCK, visible_to(op, step, first + tile[1] - 1)[1] - start) // PANEL) * PANEL
    if low >= high:
        return
    amx, rows, pairs, nothing = op.amx != 0, tile[1] - tile[0], own.depth // 2, (own.panels, 0)
    for at in range(low, high, PANEL):
        queries, scores = (advance(own.queries, tile[0] * pairs), pairs), (advance(own.scores, at), _SCORES_PITCH)
        multiply_pairs(amx, (rows, pairs), queries, advance(own.panels, at * pairs), scores, False, nothing)
    scale = np.float32(math.log2(math.e) / math.sqrt(op.head_dim))
    for query in range(tile[0], tile[1]):
        visible = visible_to(op, step, first + query)
        _weigh(own, query, scale, (visible[0] - start, min(high, visible[1] - start)), (low, high))
    for feature in range(0, own.depth, PANEL):
        values = advance(own.panels, _BLOCK * pairs + feature * _BLOCK // 2 + low * PANEL // 2)
        weights = advance(own.weights, low // 2), _WEIGHTS_PITCH
        sums = advance(own.sums, tile[0] * own.depth + feature), own.depth
        multiply_pairs(amx, (rows, (high - low) // 2), weights, values, sums, True, nothing)


@routine
def _attend_queries(op: Attention, step: Step, head: int, first: int, count: int, own: _Buffers) -> None:
    """The queries are of one span. Query `i` is of row `i // group`."""
    for query in range(count):
        row, member = divmod(first + query, op.group)
        source = advance(row_of(step, op.qkv, op.width, row), (head * op.group + member) * op.head_dim)
        round_row(source, op.head_dim, advance(own.queries, query * own.depth // 2))
        for at in range(0, own.depth, LANES):
            store(advance(own.sums, query * own.depth + at), LANES, splat(0))
        store(advance(own.totals, query * LANES), LANES, splat(0))
        own.tops[query] = -3e38
    pages = advance(step.pages, step.tables[first // op.group])
    low, high = visible_to(op, step, first)[0], visible_to(op, step, first + count - 1)[1]
    for start in range(low // _BLOCK * _BLOCK, high, _BLOCK):
        seen = max(low, start), min(high, start + _BLOCK)
        _gather_keys(op, pages, head, seen, own)
        _gather_values(op, pages, head, seen, high, own)
        for query in range(0, count, _TILE):
            _attend_tile(op, step, first, (query, min(count, query + _TILE)), start, own)
    for query in range(count):
        row, member = divmod(first + query, op.group)
        out = row_of(step, op.out, op.kv_heads * op.group * op.head_dim, row)
        total = lane_sum(load(advance(own.totals, query * LANES), LANES, 0))
        target = advance(out, (head * op.group + member) * op.head_dim)
        copy_scaled(advance(own.sums, query * own.depth), 1 / total, target, op.head_dim)


@routine
def _attend_units(op: Attention, step: Step, first: int, end: int, depth: int, memory: Floats) -> None:
    queries = aligned(memory)
    sums = advance(queries, _QUERIES * depth // 2)
    totals = advance(sums, _QUERIES * depth)
    tops = advance(totals, _QUERIES * LANES)
    panels = advance(tops, _QUERIES)
    scores = advance(panels, _BLOCK * depth)
    own = _Buffers(depth, queries, sums, totals, tops, panels, scores, advance(scores, _TILE * _SCORES_PITCH))
    while first < end:
        head, row = divmod(first, step.rows)
        rows = rows_of_span(step, row, end - first)
        for query in range(row * op.group, (row + rows) * op.group, _QUERIES):
            _attend_queries(op, step, head, query, min(_QUERIES, (row + rows) * op.group - query), own)
        first += rows


@kernel(Attention)
def attend(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit is one row's queries of one KV head. Those of a head are numbered in a run."""
    op, step = operands[0], steps[0]
    depth = -(-op.head_dim // PANEL) * PANEL
    size = _QUERIES * (depth * 3 // 2 + LANES + 1) + _BLOCK * depth + _TILE * (_SCORES_PITCH + _WEIGHTS_PITCH)
    if op.amx:
        configure_tiles(AMX_ROW_BYTES)
    _attend_units(op, step, first, end, depth, np.empty(size + LANES, np.float32))
    if op.amx:
        release_tiles()
