"""What happens to each head between the QKV matmul and attention: its norm, RoPE, and the write of the KV."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import INTERPRETED, await_inputs, block_for, ceil_div, jit, launch, new_rows

_PROGRAM_FEATURES = 4096 if INTERPRETED else 1024


class HeadNorm(NamedTuple):
    scale: Tensor
    eps: float
    heads: range


class Rope(NamedTuple):
    """See `RotaryTable`."""

    angles: Tensor
    axes: Tensor
    pairs: int
    distance: int
    heads: int
    positions: Tensor  # [rows, 3]


class _Norms(NamedTuple):
    scales: Tensor  # [heads, head_dim]
    eps: float
    first: int
    end: int


class _Targets(NamedTuple):
    queries: Tensor
    query_heads: int
    query_scale: float
    pool: Tensor
    cells: Tensor


def change_heads(x: Tensor, head_dim: int, norms: Sequence[HeadNorm], rope: Rope | None) -> Tensor:
    """Works in place."""
    if heads := max(norms[-1].heads.stop if norms else 0, rope.heads if rope else 0):
        _launch(x, heads, head_dim, norms, rope, None)
    return x


def store_kv(
    qkv: Tensor,
    head_dim: int,
    norms: Sequence[HeadNorm],
    rope: Rope | None,
    query_heads: int,
    query_scale: float,
    pool: Tensor,
    cells: Tensor,
) -> Tensor:
    """Writes the heads that follow the queries into the pool, and returns the scaled queries. Both are float16."""
    queries = new_rows(qkv, query_heads * head_dim, torch.float16)
    _launch(
        qkv, qkv.shape[1] // head_dim, head_dim, norms, rope, _Targets(queries, query_heads, query_scale, pool, cells)
    )
    return queries


def _launch(
    x: Tensor, heads: int, head_dim: int, norms: Sequence[HeadNorm], rope: Rope | None, targets: _Targets | None
) -> None:
    features = block_for(head_dim)
    block = max(1, _PROGRAM_FEATURES // features)
    arguments = x, _joined(*norms) if norms else None, rope, targets, x.shape[1], heads, head_dim, block, features
    launch(transform_heads, (len(x), ceil_div(heads, block)), *arguments, num_warps=min(16, block * features // 256))


@lru_cache(4096)
def _joined(*norms: HeadNorm) -> _Norms:
    scales = torch.cat([norm.scale.expand(len(norm.heads), -1) for norm in norms])
    return _Norms(scales, norms[0].eps, norms[0].heads.start, norms[-1].heads.stop)


@jit
def transform_heads(
    x: tl.tensor,
    norms: _Norms | None,
    rope: Rope | None,
    targets: _Targets | None,
    stride: int,
    heads: int,
    head_dim: tl.constexpr,
    head_block: tl.constexpr,
    feature_block: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * head_block + tl.arange(0, head_block)[:, None]
    features = tl.arange(0, feature_block)[None, :]
    at, live = x + row * stride + head * head_dim, (head < heads) & (features < head_dim)
    await_inputs()
    values = tl.load(at + features, live, other=0.0)
    if rope is not None:
        is_second = features >= rope.distance
        pair = tl.where(is_second, features - rope.distance, features)
        partner, turns = tl.where(is_second, pair, pair + rope.distance), (pair < rope.pairs) & (head < rope.heads)
        partners = tl.load(at + partner, turns, other=0.0)

    if norms is not None:
        is_normed = live & (head >= norms.first) & (head < norms.end)
        factors = tl.rsqrt(tl.sum(values * values, 1) / head_dim + norms.eps)[:, None]
        scales = norms.scales + (head - norms.first) * head_dim
        values *= tl.where(is_normed, factors * tl.load(scales + features, is_normed, other=0.0), 1.0)
        if rope is not None:
            partners *= tl.where(is_normed, factors * tl.load(scales + partner, is_normed & turns, other=0.0), 1.0)

    if rope is not None:
        is_pair = pair < rope.pairs
        position = tl.load(rope.positions + 3 * row + tl.load(rope.axes + pair, is_pair, other=0)).to(tl.int64)
        angles = rope.angles + 2 * position * rope.pairs + pair
        cos, sin = tl.load(angles, is_pair, other=0.0), tl.load(angles + rope.pairs, is_pair, other=0.0)
        values = tl.where(turns, values * cos + partners * tl.where(is_second, sin, -sin), values)

    if targets is None:
        tl.debug_barrier()  # every thread has read its partner before any overwrites it
        tl.store(at + features, values, live)
    else:
        is_query, cell = head < targets.query_heads, tl.load(targets.cells + row).to(tl.int64)
        values *= tl.where(is_query, targets.query_scale, 1.0)
        halves = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values)).to(tl.float16)
        tl.store(targets.queries + (row * targets.query_heads + head) * head_dim + features, halves, live & is_query)
        stored = cell * (heads - targets.query_heads) + head - targets.query_heads
        tl.store(targets.pool + stored * head_dim + features, halves, live & (tl.where(is_query, -1, cell) >= 0))
