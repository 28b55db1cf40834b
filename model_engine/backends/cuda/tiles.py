"""Chooses the tile of a matmul's programs. That decides only its speed, since every tile gives the same bits.

A large tile loads the least for its arithmetic, but few rows or columns then leave multiprocessors idle. So each tile's
time is estimated as its number of waves over the GPU, times what one program computes and loads.
"""

import math
from functools import cache
from typing import NamedTuple

import torch

from model_engine.backends.cuda.formats import REDUCTION_TILE
from model_engine.backends.cuda.kernels.jit import INTERPRETED, ceil_div, gpu_limits

_MOST_ROWS = 4096  # more take the same tile


class Tile(NamedTuple):
    rows: int
    columns: int
    unroll: int  # reduction tiles that are fetched together
    warps: int
    stages: int  # fetches in flight

    @property
    def launch_options(self) -> dict[str, int]:
        blocks = {"row_block": self.rows, "column_block": self.columns, "unroll": self.unroll}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}


_FOR_16_BITS = (
    Tile(16, 32, 4, 4, 4),
    Tile(32, 32, 4, 4, 4),
    Tile(64, 32, 2, 4, 5),
    Tile(64, 64, 1, 4, 6),
    Tile(64, 128, 1, 4, 5),
    Tile(128, 64, 1, 4, 5),
    Tile(128, 128, 1, 8, 4),
    Tile(128, 256, 1, 8, 4),
)
_FOR_CODES = Tile(16, 32, 4, 4, 4), Tile(64, 64, 1, 4, 4), Tile(128, 128, 1, 8, 3)
_FOR_FLOAT32 = Tile(16, 32, 1, 4, 3), Tile(64, 64, 1, 8, 2)
_IN_THE_INTERPRETER = Tile(16, 256, 1, 4, 1), Tile(128, 256, 1, 4, 1)
_SOLE_TILE = Tile(64, 64, 1, 4, 3)
_sole_tile: list[Tile] = []


class MatmulShape(NamedTuple):
    width: int
    depth: int  # padded
    dtype: torch.dtype
    is_quantized: bool

    def tile_for(self, rows: int) -> Tile:
        return _fastest(self, min(_MOST_ROWS, ceil_div(rows, 16) * 16))

    def all_tiles(self) -> list[Tile]:
        return list(dict.fromkeys(map(self.tile_for, range(16, _MOST_ROWS + 1, 16))))


def keep_to_one_tile() -> None:
    """For a GPU whose instructions for small and large tiles add in different orders."""
    _sole_tile[:] = [_SOLE_TILE]
    _fastest.cache_clear()


@cache
def _fastest(shape: MatmulShape, rows: int) -> Tile:
    def cycles(tile: Tile) -> float:
        waves = ceil_div(ceil_div(rows, tile.rows) * ceil_div(shape.width, tile.columns), gpu_limits().multiprocessors)
        return waves * (tile.rows * tile.columns / 32 + 1.5 * (tile.rows + tile.columns) + 40)

    if INTERPRETED:
        return (_sole_tile or _IN_THE_INTERPRETER[rows > 16 :])[0]
    tiles = _FOR_FLOAT32 if shape.dtype is torch.float32 else _FOR_CODES if shape.is_quantized else _FOR_16_BITS
    return _fitted(min(_sole_tile or tiles, key=cycles), shape)


def _fitted(tile: Tile, shape: MatmulShape) -> Tile:
    """Its fetches must divide the depth, and those in flight must fit the shared memory."""
    unroll = math.gcd(tile.unroll, shape.depth // REDUCTION_TILE)
    fetch_bytes = (tile.rows + tile.columns) * unroll * REDUCTION_TILE * shape.dtype.itemsize
    stages = min(tile.stages * tile.unroll // unroll, gpu_limits().shared_bytes // fetch_bytes)
    return tile._replace(unroll=unroll, stages=max(1, stages))
