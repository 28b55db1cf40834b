"""Copies between the KV pool and the portable form of `model_engine.cache.kv_pool`, for all layers in one launch."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import INTERPRETED, await_inputs, ceil_div, jit, launch

_POSITIONS, _FEATURES = 32, 1024 if INTERPRETED else 32
_FIELDS = tl.constexpr(5)
_CHECKSUM_STRIP = 1 << 20 if INTERPRETED else 2048


class KvLayers:
    """Some heads of some layers. Each is `[cells, 2, heads, head_dim]`, a view of its pool."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        widths = [view.shape[2] * view.shape[3] for view in views]
        fields = [
            (view.data_ptr(), view.stride(0), width, view.shape[3], 2 * sum(widths[:number]))
            for number, (view, width) in enumerate(zip(views, widths, strict=True))
        ]
        self._table, self._widest = torch.tensor(fields, device=views[0].device), max(widths)
        self.position_bytes = 4 * sum(widths)

    def copy(self, cells: Tensor, chunk: Tensor, *, to_pool: bool) -> None:
        """`cells` is `[tiles, positions]`, and the chunk has bytes."""
        assert len(chunk) == cells.numel() * self.position_bytes, "the kernel checks no bounds"
        tiles, tile_width = cells.shape
        grid = tiles * ceil_div(tile_width, _POSITIONS), ceil_div(self._widest, _FEATURES), len(self._table)
        arguments = self._table, cells, chunk.view(torch.float16), cells.numel(), tile_width, to_pool
        launch(copy_tiles, grid, *arguments, _POSITIONS, _FEATURES)


def checksum(chunk: Tensor, device: torch.device) -> Tensor:
    """One int64, which any change to a single word changes. A chunk has whole words of four bytes."""
    words, total = chunk.view(torch.int32), torch.zeros(1, dtype=torch.int64, device=device)
    launch(add_words, (ceil_div(len(words), _CHECKSUM_STRIP),), words, total, len(words), _CHECKSUM_STRIP)
    return total


@jit
def copy_tiles(
    layers: tl.tensor,
    cells: tl.tensor,
    chunk: tl.tensor,
    rows: int,
    tile_width: int,
    to_pool: tl.constexpr,
    position_block: tl.constexpr,
    feature_block: tl.constexpr,
) -> None:
    parts, layer = tl.cdiv(tile_width, position_block), layers + _FIELDS * tl.program_id(2)
    tile = tl.program_id(0) // parts
    position = tl.program_id(0) % parts * position_block + tl.arange(0, position_block)[:, None]
    feature = tl.program_id(1) * feature_block + tl.arange(0, feature_block)[None, :]
    await_inputs()
    pool, stride = tl.load(layer).to(tl.pointer_type(tl.float16)), tl.load(layer + 1)
    width, head_dim = tl.load(layer + 2).to(tl.int32), tl.load(layer + 3).to(tl.int32)
    live = (position < tile_width) & (feature < width)
    pooled = pool + tl.load(cells + tile * tile_width + position, position < tile_width, other=0) * stride + feature
    keys = chunk + tl.load(layer + 4) * rows + tile * width * tile_width
    values = keys + width * rows + (feature // head_dim * tile_width + position) * head_dim + feature % head_dim
    keys += feature * tile_width + position
    if to_pool:
        tl.store(pooled, tl.load(keys, live), live)
        tl.store(pooled + stride // 2, tl.load(values, live), live)
    else:
        tl.store(keys, tl.load(pooled, live), live)
        tl.store(values, tl.load(pooled + stride // 2, live), live)


@jit
def add_words(words: tl.tensor, total: tl.tensor, rows: int, strip: tl.constexpr) -> None:
    """Each word has an odd factor of its own. Integers wrap around, so the order of the sum does not matter."""
    index = tl.program_id(0) * strip + tl.arange(0, strip)
    await_inputs()
    factors = (2 * index + 1).to(tl.int64) * 0x2545F4914F6CDD1D
    tl.atomic_add(total, tl.sum(tl.load(words + index, index < rows, other=0).to(tl.int64) * factors, 0))
