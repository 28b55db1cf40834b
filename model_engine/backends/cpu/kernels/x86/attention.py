"""`kernels.attention` with both of its matmuls in bfloat16.

The pages stay in float16, so that every node stores and sends the same KV. A block of positions at a time is rounded
into panels, which then serve many queries, and the softmax is carried from block to block (Milakov and Gimelshein,
2018). Blocks begin at multiples of their size, and a position that a query does not see adds an exact zero to its sums.
So a query's bits depend neither on the rest of the batch nor on where pages and chunks begin.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.attention import AttentionArgs, Range, block_at, rows_in_chunk, visible_to
from model_engine.backends.cpu.kernels.jit import Emitter, Floats, KernelStepArgs, Pointer, intrinsic, kernel, routine
from model_engine.backends.cpu.kernels.tiles import FLOATS, INTS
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
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.kernels.x86.avx512 import dot_pairs, rough_exp2, to_bfloat16
from model_engine.backends.cpu.kernels.x86.bfloat16 import multiply_pairs, round_row
from model_engine.backends.cpu.target import PANEL

_BLOCK = 256  # positions in a block
_QUERIES = 384  # queries that share a block's panels
_TILE = 2 * amx.ROWS  # queries whose scores are held at once
_FEW_POSITIONS = 64  # a single tile gathers this many at a time, so that they stay in the first-level cache
_SCORES_PITCH = pitch(_BLOCK)
_HEADROOM = 8  # powers of two above a query's largest score, so that its sums are seldom rescaled


class _AttentionBuffers(NamedTuple):
    """One thread's scratch memory. Rows have `depth` features: the head's size, rounded up to whole panels."""

    depth: int
    kept: int  # positions that the panels hold
    queries: Pointer  # [queries, depth / 2]
    sums: Pointer  # [queries, depth]
    totals: Pointer  # [queries, LANES], the softmax's denominators
    peaks: Pointer  # [queries]: a weight is 2 ** (score - peak)
    scores: Pointer  # [_TILE, _BLOCK], which the weights then overwrite
    keys: Pointer  # [kept / PANEL, depth / 2, PANEL]
    values: Pointer  # [depth / PANEL, kept / 2, PANEL]


@intrinsic
def _pairs_of(_: Any, firsts: Any, seconds: Any) -> Emitter:
    """Rounds both vectors to bfloat16, and packs them lane by lane into pairs."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        low, high = (builder.add(builder.bitcast(each, INTS), INTS([0x7FFF] * LANES)) for each in args)
        low, high = builder.lshr(low, INTS([16] * LANES)), builder.and_(high, INTS([-(1 << 16)] * LANES))
        return builder.bitcast(builder.or_(low, high), FLOATS)

    return firsts(firsts, seconds), emit


@routine
def _gather_keys(op: AttentionArgs, pages: Pointer, head: int, seen: Range, buf: _AttentionBuffers) -> None:
    """Copies the keys of `seen` into panels, and meanwhile prefetches the same positions' values."""
    at = seen[0]
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        count, block = min(LANES - at % LANES, op.page_size - offset), block_at(op, pages[index], head)
        keys, values = advance(op.keys, block + offset), advance(op.values, block + offset * op.head_dim)
        target = advance(buf.keys, (at & buf.kept - PANEL) * buf.depth // 2 + at % PANEL)
        for pair in range(op.head_dim // 2):
            firsts = advance(keys, 2 * pair * op.page_size)
            pairs = _pairs_of(load_halves(firsts), load_halves(advance(firsts, op.page_size)))
            store(advance(target, pair * PANEL), count, pairs)
            prefetch(advance(values, pair * 2 * LANES))
        for pair in range(op.head_dim // 2, buf.depth // 2):
            last = load_halves(advance(keys, 2 * pair * op.page_size)) if 2 * pair < op.head_dim else splat(0)
            store(advance(target, pair * PANEL), count, _pairs_of(last, splat(0)))
        at += count


@routine
def _values_at(op: AttentionArgs, pages: Pointer, head: int, position: int) -> Pointer:
    index, offset = divmod(position, op.page_size)
    return advance(op.values, block_at(op, pages[index], head) + offset * op.head_dim)


@routine
def _gather_values(op: AttentionArgs, pages: Pointer, head: int, seen: Range, end: int, buf: _AttentionBuffers) -> None:
    """Copies values into panels, padded with zeros since a zero weight would not hide a NaN. Prefetches keys."""
    at, panel_size = seen[0] // PANEL * PANEL, buf.kept // 2 * PANEL
    while at < -(-seen[1] // PANEL) * PANEL:
        target = advance(buf.values, (at & buf.kept - 1) * PANEL // 2)
        pairs = min(op.page_size - at % op.page_size, seen[1] - at) // 2 if seen[0] <= at < seen[1] else 0
        if pairs:
            values = _values_at(op, pages, head, at)
            index, offset = divmod(min(at + _BLOCK, end - 1), op.page_size)
            upcoming = advance(op.keys, block_at(op, pages[index], head) + offset * op.head_dim)
            for feature in range(0, op.head_dim, PANEL):
                for pair in range(pairs):
                    for half in (0, LANES):
                        firsts = advance(values, 2 * pair * op.head_dim + feature + half)
                        both = _pairs_of(load_halves(firsts), load_halves(advance(firsts, op.head_dim)))
                        store(advance(target, pair * PANEL + half), LANES, both)
                        prefetch(upcoming)
                        upcoming = advance(upcoming, 2 * LANES)
                target = advance(target, panel_size)
        else:  # a pair of positions that straddles a page's end, or lies partly or wholly outside `seen`
            has_first, has_second = seen[0] <= at < seen[1], seen[0] <= at + 1 < seen[1]
            first = _values_at(op, pages, head, at) if has_first else op.values
            second = _values_at(op, pages, head, at + 1) if has_second else op.values
            for feature in range(0, op.head_dim, LANES):
                firsts = load_halves(advance(first, feature)) if has_first else splat(0)
                seconds = load_halves(advance(second, feature)) if has_second else splat(0)
                both = _pairs_of(firsts, seconds)
                store(advance(target, feature // PANEL * panel_size + feature % PANEL), LANES, both)
        at += 2 * max(1, pairs)


@routine
def _softmax(buf: _AttentionBuffers, query: int, scale: np.float32, visible: Range, covered: Range) -> None:
    """Turns a query's scores into softmax's numerators. The ranges are within the block."""
    scores, totals = advance(buf.scores, query % _TILE * _SCORES_PITCH), advance(buf.totals, query * LANES)
    for hidden in range(covered[0], min(visible[0], covered[1])):
        scores[hidden] = -math.inf
    peak = largest(advance(scores, covered[0]), visible[1] - covered[0]) * scale
    if peak > buf.peaks[query]:
        peak = np.ceil(peak) + np.float32(_HEADROOM)
        factor, sums = rough_exp2(splat(buf.peaks[query] - peak)), advance(buf.sums, query * buf.depth)
        for at in range(0, buf.depth, LANES):
            store(advance(sums, at), LANES, load(advance(sums, at), LANES, 0) * factor)
        store(totals, LANES, load(totals, LANES, 0) * factor)
        buf.peaks[query] = peak
    shift, total, ones = splat(-buf.peaks[query]), load(totals, LANES, 0), to_bfloat16(splat(1), splat(1))
    for at in range(covered[0], covered[1], PANEL):
        low = load(advance(scores, at), visible[1] - at, -math.inf)
        high = load(advance(scores, at + LANES), visible[1] - at - LANES, -math.inf)
        pairs = to_bfloat16(rough_exp2(fma(low, splat(scale), shift)), rough_exp2(fma(high, splat(scale), shift)))
        store(advance(scores, at // 2), LANES, pairs)
        total = dot_pairs(total, pairs, ones)
    store(totals, LANES, total)


@routine
def _score(op: AttentionArgs, tile: Range, positions: Range, buf: _AttentionBuffers) -> None:
    pairs = buf.depth // 2
    for at in range(positions[0] // PANEL * PANEL, positions[1], PANEL):
        queries, keys = (advance(buf.queries, tile[0] * pairs), pairs), advance(buf.keys, (at & buf.kept - 1) * pairs)
        scores = advance(buf.scores, at % _BLOCK), _SCORES_PITCH
        multiply_pairs(op.amx != 0, (tile[1] - tile[0], pairs), queries, keys, scores, False, (keys, 0))


@routine
def _softmax_tile(
    op: AttentionArgs, step: KernelStepArgs, first: int, tile: Range, positions: Range, buf: _AttentionBuffers
) -> None:
    scale, start = np.float32(math.log2(math.e) / math.sqrt(op.head_dim)), positions[0] // _BLOCK * _BLOCK
    covered = positions[0] // PANEL * PANEL - start, -(-positions[1] // PANEL) * PANEL - start
    for query in range(tile[0], tile[1]):
        low, high = visible_to(op, step, first + query)
        _softmax(buf, query, scale, (low - start, min(high, positions[1]) - start), covered)


@routine
def _add_values(op: AttentionArgs, tile: Range, positions: Range, buf: _AttentionBuffers) -> None:
    low, high = positions[0] // PANEL * PANEL, -(-positions[1] // PANEL) * PANEL
    weights = advance(buf.scores, low % _BLOCK // 2), _SCORES_PITCH
    for feature in range(0, buf.depth, PANEL):
        values = advance(buf.values, (feature * buf.kept + (low & buf.kept - 1) * PANEL) // 2)
        sums = advance(buf.sums, tile[0] * buf.depth + feature), buf.depth
        multiply_pairs(op.amx != 0, (tile[1] - tile[0], (high - low) // 2), weights, values, sums, True, (values, 0))


@routine
def _attend_block(
    op: AttentionArgs, step: KernelStepArgs, head: int, queries: Range, seen: Range, buf: _AttentionBuffers
) -> None:
    """Several tiles of queries share the whole block's panels. A single tile gathers a few positions at a time."""
    first, count, pages = queries[0], queries[1] - queries[0], advance(step.pages, step.tables[queries[0] // op.group])
    end = visible_to(op, step, queries[1] - 1)[1]
    if buf.kept == _BLOCK:
        _gather_keys(op, pages, head, seen, buf)
        _gather_values(op, pages, head, seen, end, buf)
        for query in range(0, count, _TILE):
            tile = query, min(count, query + _TILE)
            low = max(seen[0], visible_to(op, step, first + query)[0])
            high = min(seen[1], visible_to(op, step, first + tile[1] - 1)[1])
            if low < high:
                _score(op, tile, (low, high), buf)
                _softmax_tile(op, step, first, tile, (low, high), buf)
                _add_values(op, tile, (low, high), buf)
        return
    for at in range(seen[0] // buf.kept * buf.kept, seen[1], buf.kept):
        part = max(seen[0], at), min(seen[1], at + buf.kept)
        _gather_keys(op, pages, head, part, buf)
        _score(op, (0, count), part, buf)
    _softmax_tile(op, step, first, (0, count), seen, buf)
    for at in range(seen[0] // buf.kept * buf.kept, seen[1], buf.kept):
        part = max(seen[0], at), min(seen[1], at + buf.kept)
        _gather_values(op, pages, head, part, end, buf)
        _add_values(op, (0, count), part, buf)


@routine
def _attend_queries(
    op: AttentionArgs, step: KernelStepArgs, head: int, first: int, count: int, buf: _AttentionBuffers
) -> None:
    """Attends for queries that all belong to one chunk. Query `i` belongs to row `i // group`."""
    for query in range(count):
        row, in_group = divmod(first + query, op.group)
        source = advance(row_of(step, op.qkv, op.width, row), (head * op.group + in_group) * op.head_dim)
        round_row(source, op.head_dim, advance(buf.queries, query * buf.depth // 2))
        for at in range(0, buf.depth, LANES):
            store(advance(buf.sums, query * buf.depth + at), LANES, splat(0))
        store(advance(buf.totals, query * LANES), LANES, splat(0))
        buf.peaks[query] = -3e38
    low, high = visible_to(op, step, first)[0], visible_to(op, step, first + count - 1)[1]
    for start in range(low // _BLOCK * _BLOCK, high, _BLOCK):
        _attend_block(op, step, head, (first, first + count), (max(low, start), min(high, start + _BLOCK)), buf)
    for query in range(count):
        row, in_group = divmod(first + query, op.group)
        out = row_of(step, op.out, op.kv_heads * op.group * op.head_dim, row)
        total = lane_sum(load(advance(buf.totals, query * LANES), LANES, 0))
        target = advance(out, (head * op.group + in_group) * op.head_dim)
        copy_scaled(advance(buf.sums, query * buf.depth), 1 / total, target, op.head_dim)


@routine
def _buffers(memory: Pointer, depth: int, kept: int) -> _AttentionBuffers:
    sums = advance(memory, _QUERIES * depth // 2)
    totals = advance(sums, _QUERIES * depth)
    peaks = advance(totals, _QUERIES * LANES)
    scores = advance(peaks, _QUERIES)
    keys = advance(scores, _TILE * _SCORES_PITCH)
    values = advance(keys, _BLOCK * depth // 2 if kept == _BLOCK else 0)
    return _AttentionBuffers(depth, kept, memory, sums, totals, peaks, scores, keys, values)


@routine
def _attend_units(op: AttentionArgs, step: KernelStepArgs, first: int, end: int, depth: int, memory: Floats) -> None:
    tile_rows = 0
    while first < end:
        head, row = divmod(first, step.rows)
        rows = rows_in_chunk(step, row, end - first)
        for query in range(row * op.group, (row + rows) * op.group, _QUERIES):
            count = min(_QUERIES, (row + rows) * op.group - query)
            if op.amx and tile_rows != min(count, amx.ROWS):
                tile_rows = min(count, amx.ROWS)
                amx.configure_tiles(tile_rows, amx.ROW_BYTES)
            buf = _buffers(aligned(memory), depth, _BLOCK if count > _TILE else _FEW_POSITIONS)
            _attend_queries(op, step, head, query, count, buf)
        first += rows


@kernel(AttentionArgs)
def attend(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """A unit of work is one row's queries for one KV head. A head's units are numbered consecutively."""
    op, step = operands[0], steps[0]
    depth = -(-op.head_dim // PANEL) * PANEL
    size = _QUERIES * (depth * 3 // 2 + LANES + 1) + _BLOCK * depth + _TILE * _SCORES_PITCH
    _attend_units(op, step, first, end, depth, np.empty(size + LANES, np.float32))
    if op.amx:
        amx.release_tiles()
