"""Matmuls whose rows do not depend on the batch.

A library splits the sum over the features when there are few rows, and that changes its bits. Here one program always
adds up a whole output, `REDUCTION_TILE` features after another. Few rows fill the GPU with narrow tiles instead. The
shape of a tile then changes no bit, which `check` confirms on each GPU.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.formats import REDUCTION_TILE
from model_engine.backends.cuda.kernels.jit import (
    INTERPRETED,
    await_inputs,
    ceil_div,
    dot,
    jit,
    launch,
    rounded,
    store,
)
from model_engine.backends.cuda.kernels.rowwise import KernelActivation, activated
from model_engine.backends.cuda.tiles import MatmulShape, Tile

_TILE = tl.constexpr(REDUCTION_TILE)
_STRIP_SUMS = tl.constexpr(8192)
_LOOKUP_ROWS = 16


class Matrix(NamedTuple):
    """The planes of `formats.MatrixFormat`."""

    codes: Tensor  # or the weights themselves
    highs: Tensor | None
    scales: Tensor | None
    mins: Tensor | None
    biases: Tensor | None
    levels: Tensor | None
    width: int
    depth: int  # padded
    bits: tl.constexpr
    group: tl.constexpr
    zero: tl.constexpr


def multiply(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    residual: Tensor | None = None,
    gate: KernelActivation | None = None,
    heads: int = 1,
    tile: Tile | None = None,
) -> Tensor:
    """Each of a row's `heads` has its own part of the matrix. `out` and `residual` may be columns of wider tensors."""
    rows, width, depth = len(x), matrix.width // heads, x.shape[1] // heads
    tile = tile or MatmulShape(matrix.width, matrix.depth, x.dtype, matrix.scales is not None).tile_for(rows)
    grid = ceil_div(rows, tile.rows), ceil_div(width, tile.columns), heads
    operands = x, matrix, out, out if residual is None else residual, int(residual is not None), gate
    sizes = rows, width, depth, out.stride(0), depth < matrix.depth
    launch(multiply_tiles, grid, *operands, *sizes, **tile.launch_options)
    return out


def look_up(matrix: Matrix, row_ids: Tensor, depth: int) -> Tensor:
    """The first `depth` features of those rows of the matrix, in float32."""
    out = torch.empty((len(row_ids), depth), dtype=torch.float32, device=row_ids.device)
    grid = ceil_div(len(row_ids), _LOOKUP_ROWS), ceil_div(depth, REDUCTION_TILE)
    launch(look_up_rows, grid, matrix, row_ids, out, len(row_ids), depth, _LOOKUP_ROWS)
    return out


@jit
def _fields(words: tl.tensor, rows: tl.tensor, start: int, depth: int, bits: tl.constexpr) -> tl.tensor:
    per_word: tl.constexpr = 32 // bits
    at = rows[:, None] * (depth // _TILE * (_TILE // per_word)) + start // _TILE * (_TILE // per_word)
    packed = tl.load(words + at + tl.arange(0, _TILE // per_word)[None, :])
    fields = (packed[:, :, None] >> tl.arange(0, per_word)[None, None, :] * bits) & (15 if bits == 4 else 2 * bits - 1)
    return tl.reshape(fields, [rows.shape[0], _TILE])


@jit
def _of_groups(plane: tl.tensor, rows: tl.tensor, start: int, width: int, group: tl.constexpr) -> tl.tensor:
    count: tl.constexpr = (_TILE + group - 1) // group
    values = tl.load(plane + (start // group + tl.arange(0, count)[None, :]) * width + rows[:, None]).to(tl.float32)
    spread = tl.broadcast_to(values[:, :, None], [rows.shape[0], count, _TILE // count])
    return tl.reshape(spread, [rows.shape[0], _TILE])


@jit
def _weights(matrix: Matrix, rows: tl.tensor, start: int, dtype: tl.constexpr) -> tl.tensor:
    """One reduction tile of those rows, `[rows, REDUCTION_TILE]`."""
    bits: tl.constexpr = matrix.bits
    if bits == 0 or bits == 8:
        values = tl.load(matrix.codes + rows[:, None] * matrix.depth + start + tl.arange(0, _TILE)[None, :])
    else:
        values = _fields(matrix.codes, rows, start, matrix.depth, 4)
        if bits > 4:
            values |= _fields(matrix.highs, rows, start, matrix.depth, bits - 4) << 4
        values = values - matrix.zero if matrix.levels is None else tl.load(matrix.levels + values)
    if bits != 0:
        scales = _of_groups(matrix.scales, rows, start, matrix.width, matrix.group)
        if values.dtype == tl.uint8:  # Ampere has no FP8, but its bits make a float16 that is 256 times too small
            codes = values.to(tl.uint16)
            values, scales = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.float16, bitcast=True), scales * 256
        values = values.to(tl.float32) * scales
        if matrix.mins is not None:
            values -= _of_groups(matrix.mins, rows, start, matrix.width, matrix.group)
        values = rounded(values, dtype)
    return values.to(dtype)


@jit
def tile_product(
    inputs: tl.tensor,
    is_row: tl.tensor,
    depth: int,
    is_ragged: tl.constexpr,
    matrix: Matrix,
    columns: tl.tensor,
    unroll: tl.constexpr,
) -> tl.tensor:
    """Multiplies the rows at `inputs` by those rows of the matrix, and adds their biases."""
    sums = tl.zeros([inputs.shape[0], columns.shape[0]], tl.float32)
    for first in range(0, matrix.depth, unroll * _TILE):
        for step in tl.static_range(unroll):
            start = first + step * _TILE
            features = start + tl.arange(0, _TILE)[None, :]
            live = is_row[:, None] & (features < depth) if is_ragged else is_row[:, None]
            x = tl.load(inputs[:, None] + features, live, other=0.0)
            sums = dot(x, tl.trans(_weights(matrix, columns, start, x.dtype)), sums)
    if matrix.biases is not None:
        sums += tl.load(matrix.biases + columns)[None, :]
    return sums


@jit
def gated(sums: tl.tensor, gate: KernelActivation | None) -> tl.tensor:
    if gate is not None:
        gates, ups = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = activated(gates, ups, gate)
    return sums


@jit
def _store_sums(
    sums: tl.tensor, out: tl.tensor, residual: tl.tensor, has_residual: int, first: int, is_row: tl.tensor, width: int
) -> None:
    """A large tile is stored in strips, or its residual would not fit the registers beside it."""
    if not INTERPRETED and out.dtype.element_ty == tl.float32 and sums.shape[0] * sums.shape[1] > _STRIP_SUMS:
        half: tl.constexpr = sums.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(sums, [sums.shape[0], 2, half]), [0, 2, 1]))
        _store_sums(left, out, residual, has_residual, first, is_row, width)
        _store_sums(right, out, residual, has_residual, first + half, is_row, width)
    else:
        columns = first + tl.arange(0, sums.shape[1])[None, :]
        if out.dtype.element_ty == tl.float32 and has_residual:
            sums += tl.load(residual + columns, is_row & (columns < width))
        store(out + columns, sums, is_row & (columns < width))


@jit
def multiply_tiles(
    x: tl.tensor,
    matrix: Matrix,
    out: tl.tensor,
    residual: tl.tensor,
    has_residual: int,
    gate: KernelActivation | None,
    rows: int,
    width: int,
    depth: int,
    out_stride: int,
    is_ragged: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    row, head = (tl.program_id(0) * row_block + tl.arange(0, row_block)).to(tl.int64), tl.program_id(2)
    columns = head * width + tl.minimum(tl.program_id(1) * column_block + tl.arange(0, column_block), width - 1)
    await_inputs()
    inputs = x + (row * tl.num_programs(2) + head) * depth
    sums = tile_product(inputs, row < rows, depth, is_ragged, matrix, columns.to(tl.int64), unroll)
    sums = gated(sums, gate)

    out_width = width if gate is None else width // 2
    first, at = tl.program_id(1) * sums.shape[1], row[:, None] * out_stride + head * out_width
    _store_sums(sums, out + at, residual + at, has_residual, first, (row < rows)[:, None], out_width)


@jit
def look_up_rows(
    matrix: Matrix, row_ids: tl.tensor, out: tl.tensor, rows: int, depth: int, row_block: tl.constexpr
) -> None:
    """A step that runs ahead may be given -1, for a token that could not be sampled."""
    row, start = tl.program_id(0) * row_block + tl.arange(0, row_block), tl.program_id(1) * _TILE
    features = start + tl.arange(0, _TILE)[None, :]
    await_inputs()
    values = _weights(matrix, tl.maximum(tl.load(row_ids + row, row < rows, other=0), 0), start, tl.float32)
    tl.store(out + row[:, None].to(tl.int64) * depth + features, values, (row < rows)[:, None] & (features < depth))
