"""Divides a step's attention into work items, so that one kernel serves prefills, decodes and drafts alike.

An item is a tile of one chunk's rows, and a range of the keys that they see. A prefill has enough tiles to fill the
GPU, so each takes all its keys. A decode has a single tile, so each of its KV splits is an item, which leaves a partial
result for another kernel to merge. Both ways give the same bits (see `kernels.attention`), so the choice is free.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch

SPLIT_KEYS = 256
ITEM_FIELDS = 8
_MOST_TILES_TO_SPLIT = 8  # of one chunk


class AttentionTiling(NamedTuple):
    """What the plan depends on, besides the batch. Layers that agree in it share one."""

    tile_rows: int
    window: int | None
    bidirectional: bool
    max_partials: int


class AttentionPlan(NamedTuple):
    # [items, ITEM_FIELDS]: its first row, its rows, where its block table begins, its first key, the end of its keys,
    # its first row's partial result or else -1, and how far apart its rows' are.
    items: NDArray[np.int32]
    partials: NDArray[np.int32]  # [rows, 2]: the first of a row's partial results or else -1, and their number


def plan_attention(batch: Batch, tiling: AttentionTiling) -> AttentionPlan:
    kinds, chunks, pages = batch.block_tables.shape
    tiles = -(-np.diff(batch.row_bounds) // tiling.tile_rows)
    chunk, index = _enumerate(tiles)
    first = batch.row_bounds[chunk] + index * tiling.tile_rows
    rows = np.minimum(tiling.tile_rows, batch.row_bounds[chunk + 1] - first)
    table = (chunk + (kinds - 1) * chunks * bool(tiling.window)) * pages
    start = np.maximum(0, batch.positions[first] + 1 - tiling.window) if tiling.window else 0 * first
    end = batch.ends[first + rows - 1] if tiling.bidirectional else batch.positions[first] + rows

    splits = (end - 1) // SPLIT_KEYS + 1 - start // SPLIT_KEYS
    wanted = rows * splits * ((splits > 1) & (tiles[chunk] <= _MOST_TILES_TO_SPLIT))
    taken = np.cumsum(wanted)
    is_split = (wanted > 0) & (taken <= tiling.max_partials)
    partial, splits = np.where(is_split, taken - wanted, -1), np.where(is_split, splits, 1)

    tile, split = _enumerate(splits)
    items = np.array([first, rows, table, start, end, partial, splits, splits], np.int32).T[tile]
    split_start = (start[tile] // SPLIT_KEYS + split) * SPLIT_KEYS
    items[:, 3] = np.maximum(items[:, 3], split_start)
    items[:, 4] = np.where(is_split[tile], np.minimum(items[:, 4], split_start + SPLIT_KEYS), items[:, 4])
    items[:, 5] += split

    tile, row = _enumerate(rows)
    partials = np.array([partial[tile] + row * (splits * is_split)[tile], splits[tile]], np.int32).T
    longest_first = np.argsort(items[:, 3] - items[:, 4], kind="stable")
    return AttentionPlan(items[longest_first], partials)


def _enumerate(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For groups of those sizes, each member's group and its index within that."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]
