"""Paged attention that gives a row the same bits whether it is prefilled, decoded or drafted.

A row's keys are cut into KV splits of `SPLIT_KEYS`, and those into blocks, both at absolute positions. An online
softmax runs over the blocks of each split, and the splits are then folded together from first to last. One program may
do all that, or a program for each split may leave a partial result that `merge_partials` folds in the same order. A
block or a split that a row does not see changes nothing, so the row does not depend on the others in its tile.

A tile holds the queries that share a KV head, token by token. Scores are in units of log 2.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.attention_plan import ITEM_FIELDS, SPLIT_KEYS, AttentionTiling
from model_engine.backends.cuda.device_batch import BatchIndices
from model_engine.backends.cuda.kernels import heads as head_kernels
from model_engine.backends.cuda.kernels.heads import HeadNorm, Rope
from model_engine.backends.cuda.kernels.jit import (
    INTERPRETED,
    await_inputs,
    block_for,
    ceil_div,
    dot,
    gpu_limits,
    jit,
    launch,
    new_rows,
    store,
)
from model_engine.backends.cuda.kernels.rowwise import soft_capped
from model_engine.backends.interface import AttentionOptions
from model_engine.cache.state import LayerCacheSpec

_SPLIT_KEYS, _ITEM_FIELDS, _LOG2_E = map(tl.constexpr, (SPLIT_KEYS, ITEM_FIELDS, math.log2(math.e)))
_NO_PEAK = tl.constexpr(-1e30)
_PARTIALS_BYTES = 64 << 20
_MERGED_AT_ONCE = tl.constexpr(1 if INTERPRETED else 8)  # partial results whose loads are in flight together
_PROGRAMS_PER_MULTIPROCESSOR = 2  # whose registers hold no more


class _Heads(NamedTuple):
    count: tl.constexpr
    group: tl.constexpr  # that share a KV head
    size: tl.constexpr
    block: tl.constexpr  # that holds the size


class _Partials(NamedTuple):
    peaks: Tensor  # [partials, heads]
    totals: Tensor
    sums: Tensor  # [partials, heads, head_dim]


class _Scoring(NamedTuple):
    window: int | None
    soft_cap: float | None
    ends: Tensor | None  # where attention is bidirectional
    biases: Tensor | None
    reach: int


class PagedAttention:
    def __init__(self, state: LayerCacheSpec, heads: int, options: AttentionOptions, page_size: int) -> None:
        _, kv_heads, size = state.shape
        self._cell_width = 2 * kv_heads * size
        kv_heads, self.head_dim = (1, self._cell_width) if options.latent else (kv_heads, size)
        self._heads = _Heads(*map(tl.constexpr, (heads, heads // kv_heads, self.head_dim, block_for(self.head_dim))))
        self._count, self._options, self._page_size = heads, options, page_size
        self._block = min(64, max(16, 8192 // block_for(self.head_dim)))  # or a tile would outgrow the registers
        self._head_programs = kv_heads * ceil_div(heads // kv_heads, self._block)
        max_partials = min(4096, _PARTIALS_BYTES // (4 * heads * self.head_dim))
        tile_rows = max(1, self._block * kv_heads // heads)
        self.tiling = AttentionTiling(tile_rows, state.window, options.bidirectional, max_partials)

    def __call__(
        self,
        qkv: Tensor,
        norms: tuple[HeadNorm, ...],
        rope: Rope | None,
        batch: BatchIndices,
        pool: Tensor,
        sinks: Tensor | None,
        biases: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        heads, size, options, tiling = self._count, self.head_dim, self._options, self.tiling
        cells, scale = batch.window_cells if tiling.window else batch.cells, options.scale or size**-0.5
        queries = head_kernels.store_kv(qkv, size, norms, rope, heads, scale * _LOG2_E.value, pool, cells)

        out, (items, row_partials) = new_rows(qkv, heads * size, dtype), batch.plans[tiling]
        partials = _Partials(*(qkv.new_empty(tiling.max_partials * heads * each) for each in (1, 1, size)))
        soft_cap = options.soft_cap and options.soft_cap * _LOG2_E.value
        ends, reach = batch.ends if tiling.bidirectional else None, 0 if biases is None else biases.shape[1] // 2
        scoring = _Scoring(tiling.window, soft_cap, ends, biases, reach)
        to_fill_gpu = _PROGRAMS_PER_MULTIPROCESSOR * gpu_limits().multiprocessors // self._head_programs
        grid = self._head_programs, max(ceil_div(len(qkv), tiling.tile_rows), to_fill_gpu)
        operands = queries, pool, batch.positions, batch.heap, items, scoring, sinks, out, partials
        layout = self._heads, self._cell_width, options.latent, self._page_size, self._block
        stages = 3 if size <= 128 else 2 if size <= 512 else 1  # that fit the shared memory of a small GPU
        launch(attend_items, grid, *operands, *layout, num_warps=4 if size <= 256 else 8, num_stages=stages)

        merged_heads = min(block_for(heads), max(1, (4096 if INTERPRETED else 512) // block_for(size)))
        grid = len(qkv), ceil_div(heads, merged_heads)
        launch(merge_partials, grid, row_partials, partials, sinks, out, self._heads, merged_heads)
        return out


@jit
def _nothing_seen(queries: tl.constexpr, features: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax so far: its highest score, the total of its weights, and its weighted sum of values."""
    peak = tl.full([queries], _NO_PEAK, tl.float32)
    return peak, tl.zeros([queries], tl.float32), tl.zeros([queries, features], tl.float32)


@jit
def _folded(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, new_peak: tl.tensor, new_total: tl.tensor, new_sums: tl.tensor
) -> tuple[tl.tensor, ...]:
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, total * old + new_total * new, sums * old[:, None] + new_sums * new[:, None]


@jit
def _mean(peak: tl.tensor, total: tl.tensor, sums: tl.tensor, sinks: tl.tensor | None, head: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.minimum(tl.load(sinks + head) * _LOG2_E - peak, 100.0))
    return sums * (1 / tl.where(total == 0, 1.0, total))[:, None]


@jit
def attend_items(
    queries: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    heap: tl.tensor,
    items: tl.tensor,
    scoring: _Scoring,
    sinks: tl.tensor | None,
    out: tl.tensor,
    partials: _Partials,
    heads: _Heads,
    cell_width: tl.constexpr,
    is_latent: tl.constexpr,
    page_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """See `attention_plan` for the items. A group of more heads than a tile holds has several programs."""
    parts: tl.constexpr = (heads.group + block - 1) // block
    kv_head, stacked = tl.program_id(0) // parts, tl.program_id(0) % parts * block + tl.arange(0, block)
    head, token = kv_head * heads.group + stacked % heads.group, stacked // heads.group
    features = tl.arange(0, heads.block)[None, :]
    await_inputs()
    for number in range(tl.program_id(1), tl.load(items + 1), tl.num_programs(1)):
        item = heap + tl.load(items) + number * _ITEM_FIELDS
        row, live, table = tl.load(item) + token, token < tl.load(item + 1), heap + tl.load(item + 2)
        start, end, partial = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        at = ((row.to(tl.int64) * heads.count + head) * heads.size)[:, None] + features
        is_feature = live[:, None] & (features < heads.size)
        query, position = tl.load(queries + at, is_feature, other=0.0), tl.load(positions + row, live, other=0)
        seen_end = position + 1 if scoring.ends is None else tl.load(scoring.ends + row, live, other=0)

        peak, total, sums = _nothing_seen(block, heads.block)
        for split in range(start // _SPLIT_KEYS * _SPLIT_KEYS, end, _SPLIT_KEYS):
            own_peak, own_total, own_sums = _nothing_seen(block, heads.block)
            first_block = tl.maximum(split, start // block * block)
            for first in range(first_block, tl.minimum(split + _SPLIT_KEYS, end), block):
                key = first + tl.arange(0, block)
                is_stored = (key >= start) & (key < end)
                cells = tl.load(table + key // page_size, is_stored, other=0) * page_size + key % page_size
                key_at = pool + (cells.to(tl.int64) * cell_width + kv_head * heads.size)[:, None] + features
                is_loaded = is_stored[:, None] & (features < heads.size)
                keys = tl.load(key_at, is_loaded, other=0.0)
                scores = dot(query, tl.trans(keys), tl.zeros([block, block], tl.float32))
                scores = _adjusted(scores, key[None, :], position[:, None], seen_end[:, None], head[:, None], scoring)
                top = tl.maximum(own_peak, tl.max(scores, 1))
                weights, rescale = tl.exp2(scores - top[:, None]), tl.exp2(own_peak - top)
                values = keys if is_latent else tl.load(key_at + cell_width // 2, is_loaded, other=0.0)
                own_sums = dot(weights.to(tl.float16), values, own_sums * rescale[:, None])
                own_peak, own_total = top, own_total * rescale + tl.sum(weights, 1)
            peak, total, sums = _folded(peak, total, sums, own_peak, own_total, own_sums)

        if partial < 0:
            store(out + at, _mean(peak, total, sums, sinks, head), is_feature)
        else:
            place = (partial + token * tl.load(item + 6)) * heads.count + head
            tl.store(partials.peaks + place, peak, live)
            tl.store(partials.totals + place, total, live)
            tl.store(partials.sums + (place * heads.size)[:, None] + features, sums, is_feature)


@jit
def _adjusted(
    scores: tl.tensor, key: tl.tensor, position: tl.tensor, seen_end: tl.tensor, head: tl.tensor, scoring: _Scoring
) -> tl.tensor:
    if scoring.soft_cap is not None:
        scores = soft_capped(scores, scoring.soft_cap)
    is_seen = key < seen_end
    if scoring.window is not None:
        is_seen &= key > position - scoring.window
    if scoring.biases is not None:
        own = scoring.biases + head * (2 * scoring.reach + 1) + scoring.reach
        scores += _LOG2_E * tl.load(own + key - position, is_seen, other=0.0)
    return tl.where(is_seen, scores, float("-inf"))


@jit
def merge_partials(
    row_partials: tl.tensor,
    partials: _Partials,
    sinks: tl.tensor | None,
    out: tl.tensor,
    heads: _Heads,
    head_block: tl.constexpr,
) -> None:
    """A row of padding has no partial results, and gets zeros."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * head_block + tl.arange(0, head_block)
    head, features = tl.minimum(head, heads.count - 1), tl.arange(0, heads.block)[None, :]
    await_inputs()
    first, count = tl.load(row_partials + 2 * row), tl.load(row_partials + 2 * row + 1)
    if first >= 0:
        peak, total, sums = _nothing_seen(head_block, heads.block)
        for start in range(0, count, _MERGED_AT_ONCE):
            for step in tl.static_range(_MERGED_AT_ONCE):
                place = (first + start + step) * heads.count + head
                live = place < (first + count) * heads.count
                sums_at = partials.sums + (place * heads.size)[:, None] + features
                new_peak = tl.load(partials.peaks + place, live, other=_NO_PEAK)
                new_total = tl.load(partials.totals + place, live, other=0.0)
                new_sums = tl.load(sums_at, live[:, None] & (features < heads.size), other=0.0)
                peak, total, sums = _folded(peak, total, sums, new_peak, new_total, new_sums)
        at = ((row * heads.count + head) * heads.size)[:, None] + features
        store(out + at, _mean(peak, total, sums, sinks, head), features < heads.size)
