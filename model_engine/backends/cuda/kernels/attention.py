"""Paged attention with an online softmax.

The queries that share a KV head are stacked, token by token, and cut into tiles. A prefill has enough tiles to fill the
GPU. A decode has only one, so its keys are split among several programs, whose results are then merged.
"""

import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.device_batch import DeviceBatch
from model_engine.backends.cuda.kernels.jit import block_for, jit
from model_engine.backends.interface import AttentionOptions

_DECODE_SPLITS = 8
_NO_WINDOW = 1 << 30


def attend(
    qkv: Tensor,
    batch: DeviceBatch,
    pool: Tensor,
    heads: int,
    window: int | None,
    options: AttentionOptions,
    sinks: Tensor | None = None,
) -> Tensor:
    _, page_size, _, kv_heads, head_dim = pool.shape
    rows, kind, kv_width, qkv = len(qkv), -1 if window else 0, 2 * kv_heads * head_dim, qkv.contiguous()
    head_dim, values_at = (kv_width, 0) if options.latent else (head_dim, kv_width // 2)
    if options.stores_kv:
        grid = rows, -(-kv_width // 1024)
        store_kv[grid](qkv, pool, batch.positions, batch.cells[kind], heads * head_dim, kv_width, 1024)

    features = block_for(head_dim)
    keys = min(64, max(16, 8192 // features))  # or a tile would outgrow the shared memory of a small GPU
    queries, splits = (16, _DECODE_SPLITS) if batch.max_query_len == 1 else (keys, 1)
    tiles = -(-batch.max_query_len * (heads // kv_heads) // queries)
    parts, lses = qkv.new_empty((rows, heads, splits, head_dim)), qkv.new_empty((rows, heads, splits))
    attend_tiles[tiles * splits, len(batch.slots), kv_heads](
        *(qkv, pool, batch.positions, batch.ends, batch.row_bounds, batch.tables[kind], batch.pages, parts, lses),
        *(window or _NO_WINDOW, options.scale or head_dim**-0.5, options.soft_cap or 0.0, options.bidirectional),
        *(qkv.shape[1], kv_width, values_at, heads, kv_heads, head_dim, page_size, features, queries, keys, splits),
        num_stages=2 if features <= 256 else 1,
    )
    if splits == 1 and sinks is None:
        return parts.view(rows, -1)
    out, sink_count = qkv.new_empty((rows, heads * head_dim)), 0 if sinks is None else heads
    merge_splits[rows * heads,](parts, lses, sinks if sink_count else lses, out, sink_count, head_dim, features, splits)
    return out


@jit
def store_kv(
    qkv: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    query_width: tl.constexpr,
    kv_width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    live = tl.where(features < kv_width, tl.load(positions + row), -1) >= 0
    values = tl.load(qkv + row * (query_width + kv_width) + query_width + features, live, other=0.0)
    values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    tl.store(pool + tl.load(cells + row) * kv_width + features, values.to(tl.float16), live)


@jit
def attend_tiles(
    qkv: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    row_bounds: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    lses: tl.tensor,
    window: int,
    scale: float,
    soft_cap: tl.constexpr,
    bidirectional: tl.constexpr,
    qkv_width: tl.constexpr,
    kv_width: tl.constexpr,
    values_at: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    page_size: tl.constexpr,
    feature_block: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    """Writes the weighted mean of its split of the values, and the log-sum-exp of that split's scores."""
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    chunk, kv_head = tl.program_id(1), tl.program_id(2)
    stacked, features = tile * query_block + tl.arange(0, query_block), tl.arange(0, feature_block)[None, :]
    row = tl.load(row_bounds + chunk) + stacked // (heads // kv_heads)
    head = kv_head * (heads // kv_heads) + stacked % (heads // kv_heads)
    live = row < tl.load(row_bounds + chunk + 1)
    position = tl.load(positions + row, live, other=-1).to(tl.int32)
    mask = live[:, None] & (features < head_dim)
    query_at = qkv + (row * qkv_width + head * head_dim)[:, None] + features
    queries = (tl.load(query_at, mask, other=0.0) * scale).to(tl.float16)

    seen_end = tl.load(ends + row, live, other=0).to(tl.int32) if bidirectional else position + 1
    end = tl.max(seen_end, 0)
    start = tl.maximum(tl.min(tl.where(live, position, end), 0) + 1 - window, 0)
    share = tl.cdiv(tl.maximum(end - start, 0), splits * key_block) * key_block
    start += split * share
    end = tl.minimum(start + share, end)

    table = pages + tl.load(tables + chunk)
    peak, total = tl.full([query_block], -1e30, tl.float32), tl.zeros([query_block], tl.float32)
    sums = tl.zeros([query_block, feature_block], tl.float32)
    for first in range(start, end, key_block):
        at = first + tl.arange(0, key_block)
        cells = tl.load(table + at // page_size, at < end, other=0) * page_size + at % page_size
        key_at = pool + (cells * kv_width + kv_head * head_dim)[:, None] + features
        stored = (at < end)[:, None] & (features < head_dim)
        scores = tl.dot(queries, tl.trans(tl.load(key_at, stored, other=0.0)))
        if soft_cap > 0:
            scores = soft_cap * (1 - 2 / (tl.exp(tl.minimum(2 * scores / soft_cap, 80.0)) + 1))
        is_seen = (at[None, :] < seen_end[:, None]) & (position[:, None] - at[None, :] < window)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(key_at + values_at, stored, other=0.0)
        sums = sums * rescale[:, None] + tl.dot(weights.to(tl.float16), values)
        peak, total = new_peak, total * rescale + tl.sum(weights, 1)

    part, total = (row * heads + head) * splits + split, tl.where(total == 0, 1.0, total)
    tl.store(parts + (part * head_dim)[:, None] + features, sums / total[:, None], mask)
    tl.store(lses + part, peak + tl.log(total), live)


@jit
def merge_splits(
    parts: tl.tensor,
    lses: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    sink_count: tl.constexpr,
    head_dim: tl.constexpr,
    feature_block: tl.constexpr,
    splits: tl.constexpr,
) -> None:
    head, features = tl.program_id(0), tl.arange(0, feature_block)
    part = head * splits + tl.arange(0, splits)
    lse = tl.load(lses + part)
    weights = tl.exp(lse - tl.max(lse, 0))
    means = tl.load(parts + (part * head_dim)[:, None] + features[None, :], features[None, :] < head_dim, other=0.0)
    total = tl.sum(weights, 0)
    if sink_count:
        total += tl.exp(tl.minimum(tl.load(sinks + head % sink_count) - tl.max(lse, 0), 80.0))
    merged = tl.sum(means * weights[:, None], 0) / total
    tl.store(out + head * head_dim + features, merged, features < head_dim)
