"""`blocked_attention` with both of its matmuls in bfloat16.

The pages keep their own type, so that every node stores and sends the same KV. A block of positions at a time is
rounded into panels, which then serve many queries.
"""

import math
from typing import Any, NamedTuple

import numpy as np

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
from model_engine.backends.cpu.kernels.jit import Emitter, KernelStepArgs, Pointer, Vector, intrinsic, kernel, routine
from model_engine.backends.cpu.kernels.paged_kv import (
    AttentionArgs,
    Range,
    keys_at,
    load_scales,
    load_stored,
    value_bytes,
    values_at,
)
from model_engine.backends.cpu.kernels.tiles import FLOATS, INTS
from model_engine.backends.cpu.kernels.vectors import LANES, advance, largest, load, prefetch, splat, store
from model_engine.backends.cpu.kernels.workspace import pitch
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.kernels.x86.avx512 import dot_pairs, rough_exp2, to_bfloat16
from model_engine.backends.cpu.kernels.x86.bfloat16 import multiply_pairs, round_row
from model_engine.backends.cpu.target import PANEL

_TILE = 2 * amx.ROWS  # queries whose scores are held at once
_FEW_POSITIONS = 64  # a single tile gathers this many at a time, so that they stay in the first-level cache
_SCORES_PITCH = pitch(BLOCK)
_HEADROOM = 8  # powers of two above a query's largest score, so that its sums are seldom rescaled


class _AttentionBuffers(NamedTuple):
    """One thread's scratch memory. Rows have `depth` features: the head's size, rounded up to whole panels."""

    depth: int
    kept: int  # positions that the panels hold
    scales: Pointer  # of the positions that are being gathered, in int8
    scores: Pointer  # [_TILE, BLOCK], which the weights then overwrite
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
def _load(op: AttentionArgs, items: Pointer, index: int, scales: Vector) -> Vector:
    return load_stored(op, items, index) * scales if op.is_int8 else load_stored(op, items, index)


@routine
def _gather_keys(op: AttentionArgs, stack: QueryStack, seen: Range, buf: _AttentionBuffers) -> None:
    """Copies the keys of `seen` into panels, and meanwhile prefetches the same positions' values."""
    if op.is_int8:
        load_scales(op, stack.pages, stack.head, True, seen, buf.scales)
    at, ahead_bytes = seen[0], 2 * LANES * value_bytes(op) // op.head_dim
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        count, page = min(LANES - at % LANES, op.page_size - offset), stack.pages[index]
        keys, values = keys_at(op, page, stack.head, offset), values_at(op, page, stack.head, offset)
        target = advance(buf.keys, (at & buf.kept - PANEL) * buf.depth // 2 + at % PANEL)
        scales = load(advance(buf.scales, at - seen[0]), seen[1] - at, 0)
        for pair in range(op.head_dim // 2):
            firsts = _load(op, keys, 2 * pair * op.page_size, scales)
            pairs = _pairs_of(firsts, _load(op, keys, (2 * pair + 1) * op.page_size, scales))
            store(advance(target, pair * PANEL), count, pairs)
            prefetch(advance(values, pair * ahead_bytes))
        for pair in range(op.head_dim // 2, buf.depth // 2):
            last = _load(op, keys, 2 * pair * op.page_size, scales) if 2 * pair < op.head_dim else splat(0)
            store(advance(target, pair * PANEL), count, _pairs_of(last, splat(0)))
        at += count


@routine
def _value_of(op: AttentionArgs, stack: QueryStack, position: int) -> Pointer:
    index, offset = divmod(position, op.page_size)
    return values_at(op, stack.pages[index], stack.head, offset)


@routine
def _gather_values(op: AttentionArgs, stack: QueryStack, seen: Range, upcoming: Range, buf: _AttentionBuffers) -> None:
    """Copies values into panels, padded with zeros since a zero weight would not hide a NaN.

    Meanwhile it prefetches keys. `upcoming` is (first position, last there is).
    """
    if op.is_int8:
        load_scales(op, stack.pages, stack.head, False, seen, buf.scales)
    at, panel_size, size = seen[0] // PANEL * PANEL, buf.kept // 2 * PANEL, value_bytes(op)
    ahead_bytes = 2 * LANES * size // op.head_dim
    while at < -(-seen[1] // PANEL) * PANEL:
        target, scales = advance(buf.values, (at & buf.kept - 1) * PANEL // 2), advance(buf.scales, at - seen[0])
        pairs = min(op.page_size - at % op.page_size, seen[1] - at) // 2 if seen[0] <= at < seen[1] else 0
        if pairs:
            values = _value_of(op, stack, at)
            index, offset = divmod(min(upcoming[0] + at % BLOCK, upcoming[1]), op.page_size)
            keys = advance(keys_at(op, stack.pages[index], stack.head, 0), offset * size)
            for feature in range(0, op.head_dim, PANEL):
                for pair in range(pairs):
                    first = advance(values, 2 * pair * size)
                    for half in (0, LANES):
                        firsts = _load(op, first, feature + half, splat(scales[2 * pair]))
                        seconds = _load(op, advance(first, size), feature + half, splat(scales[2 * pair + 1]))
                        store(advance(target, pair * PANEL + half), LANES, _pairs_of(firsts, seconds))
                        prefetch(keys)
                        keys = advance(keys, ahead_bytes)
                target = advance(target, panel_size)
        else:  # a pair of positions that straddles a page's end, or lies partly or wholly outside `seen`
            has_first, has_second = seen[0] <= at < seen[1], seen[0] <= at + 1 < seen[1]
            first = _value_of(op, stack, at) if has_first else op.values
            second = _value_of(op, stack, at + 1) if has_second else op.values
            for feature in range(0, op.head_dim, LANES):
                firsts = _load(op, first, feature, splat(scales[0])) if has_first else splat(0)
                seconds = _load(op, second, feature, splat(scales[1])) if has_second else splat(0)
                both = _pairs_of(firsts, seconds)
                store(advance(target, feature // PANEL * panel_size + feature % PANEL), LANES, both)
        at += 2 * max(1, pairs)


@routine
def _softmax(scores: Pointer, state: Pointer, depth: int, visible: Range, covered: Range) -> None:
    """Turns a query's scores into weights, zero outside `visible`. The ranges are within the block."""
    for hidden in range(covered[0], min(visible[0], covered[1])):
        scores[hidden] = -math.inf
    peak = largest(advance(scores, covered[0]), visible[1] - covered[0])
    if peak > state[depth + LANES]:
        raise_peak(state, depth, np.ceil(peak) + np.float32(_HEADROOM))
    shift, total = splat(state[depth + LANES]), load(advance(state, depth), LANES, 0)
    ones = to_bfloat16(splat(1), splat(1))
    for at in range(covered[0], covered[1], PANEL):
        low = load(advance(scores, at), visible[1] - at, -math.inf)
        high = load(advance(scores, at + LANES), visible[1] - at - LANES, -math.inf)
        pairs = to_bfloat16(rough_exp2(low - shift), rough_exp2(high - shift))
        store(advance(scores, at // 2), LANES, pairs)
        total = dot_pairs(total, pairs, ones)
    store(advance(state, depth), LANES, total)


@routine
def _score(op: AttentionArgs, stack: QueryStack, tile: Range, positions: Range, buf: _AttentionBuffers) -> None:
    pairs = buf.depth // 2
    for at in range(positions[0] // PANEL * PANEL, positions[1], PANEL):
        queries, keys = (advance(stack.queries, tile[0] * pairs), pairs), advance(buf.keys, (at & buf.kept - 1) * pairs)
        scores = advance(buf.scores, at % BLOCK), _SCORES_PITCH
        multiply_pairs(op.amx != 0, (tile[1] - tile[0], pairs), queries, keys, scores, False, (keys, 0))


@routine
def _softmax_tile(
    op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, tile: Range, positions: Range, buf: _AttentionBuffers
) -> None:
    start = positions[0] // BLOCK * BLOCK
    covered = positions[0] // PANEL * PANEL - start, -(-positions[1] // PANEL) * PANEL - start
    for query in range(tile[0], tile[1]):
        low, high = visible_to(op, step, stack.first + query)
        scores = advance(buf.scores, query % _TILE * _SCORES_PITCH)
        state = advance(stack.states, query * state_size(op.head_dim))
        cap_scores(op, scores, covered)
        if op.reach:
            seen = max(low, positions[0]), min(high, positions[1])
            bias_scores(op, step, stack.head, stack.first + query, scores, start, seen)
        _softmax(scores, state, buf.depth, (low - start, min(high, positions[1]) - start), covered)


@routine
def _add_values(op: AttentionArgs, stack: QueryStack, tile: Range, positions: Range, buf: _AttentionBuffers) -> None:
    low, high = positions[0] // PANEL * PANEL, -(-positions[1] // PANEL) * PANEL
    weights = advance(buf.scores, low % BLOCK // 2), _SCORES_PITCH
    for feature in range(0, buf.depth, PANEL):
        values = advance(buf.values, (feature * buf.kept + (low & buf.kept - 1) * PANEL) // 2)
        sums = advance(stack.states, tile[0] * state_size(op.head_dim) + feature), state_size(op.head_dim)
        multiply_pairs(op.amx != 0, (tile[1] - tile[0], (high - low) // 2), weights, values, sums, True, (values, 0))


@routine
def _buffers(op: AttentionArgs, stack: QueryStack) -> _AttentionBuffers:
    depth, kept = padded_depth(op.head_dim), BLOCK if stack.size > _TILE else _FEW_POSITIONS
    scores = advance(stack.scratch, BLOCK)
    keys = advance(scores, _TILE * _SCORES_PITCH)
    values = advance(keys, BLOCK * depth // 2 if kept == BLOCK else 0)
    return _AttentionBuffers(depth, kept, stack.scratch, scores, keys, values)


@routine
def _attend_block(op: AttentionArgs, step: KernelStepArgs, stack: QueryStack, seen: Range, upcoming: int) -> None:
    """Several tiles of queries share the whole block's panels. A single tile gathers a few positions at a time."""
    buf, count = _buffers(op, stack), stack.size
    ahead = upcoming, visible_to(op, step, stack.first + count - 1)[1] - 1
    if buf.kept == BLOCK:
        _gather_keys(op, stack, seen, buf)
        _gather_values(op, stack, seen, ahead, buf)
        for query in range(0, count, _TILE):
            tile = query, min(count, query + _TILE)
            low = max(seen[0], visible_to(op, step, stack.first + query)[0])
            high = min(seen[1], visible_to(op, step, stack.first + tile[1] - 1)[1])
            if low < high:
                _score(op, stack, tile, (low, high), buf)
                _softmax_tile(op, step, stack, tile, (low, high), buf)
                _add_values(op, stack, tile, (low, high), buf)
        return
    for at in range(seen[0] // buf.kept * buf.kept, seen[1], buf.kept):
        part = max(seen[0], at), min(seen[1], at + buf.kept)
        _gather_keys(op, stack, part, buf)
        _score(op, stack, (0, count), part, buf)
    _softmax_tile(op, step, stack, (0, count), seen, buf)
    for at in range(seen[0] // buf.kept * buf.kept, seen[1], buf.kept):
        part = max(seen[0], at), min(seen[1], at + buf.kept)
        _gather_values(op, stack, part, ahead, buf)
        _add_values(op, stack, (0, count), part, buf)


@routine
def _begin(op: AttentionArgs, stack: QueryStack) -> None:
    """Rounds the queries in place, to half of their size."""
    depth = padded_depth(op.head_dim)
    for query in range(stack.size):
        round_row(advance(stack.queries, query * depth), op.head_dim, advance(stack.queries, query * depth // 2))
    if op.amx:
        amx.configure_tiles(min(stack.size, amx.ROWS), amx.ROW_BYTES)


_attend_units = make_attend(_begin, _attend_block)


@kernel(AttentionArgs)
def attend(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op = operands[0]
    _attend_units(op, steps[0], first, end, BLOCK * (1 + padded_depth(op.head_dim)) + _TILE * _SCORES_PITCH)
    if op.amx:
        amx.release_tiles()
