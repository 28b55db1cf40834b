"""Matmuls of bfloat16 by bfloat16, summed in float32, on AMX or AVX512-BF16.

Both multiply pairs of neighbouring features, and here a pair is handled as the one float that its bytes fill. The right
side is a panel: for each pair of features, that pair in each of `PANEL` columns. A sum takes its pairs in order and no
sum touches another, so a row gets the same bits in any batch. AMX rounds at other points than AVX512-BF16 does, so a
node uses just one of them, for one row as for many.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import FLOAT32
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, each_value, emit_tile
from model_engine.backends.cpu.kernels.vectors import LANES, accumulate, advance, load, prefetch, store
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.kernels.x86.avx512 import to_bfloat16
from model_engine.backends.cpu.target import PANEL, TILE_ROWS


@routine
def round_row(source: Pointer, count: int, target: Pointer) -> None:
    for at in range(0, count, 2 * LANES):
        low, high = load(advance(source, at), count - at, 0), load(advance(source, at + LANES), count - at - LANES, 0)
        store(advance(target, at // 2), LANES, to_bfloat16(low, high))


@routine
def multiply_pairs(
    on_amx: bool, shape: tuple[int, int], left: Rows, panel: Pointer, sums: Rows, resume: bool, ahead: Rows
) -> None:
    """`sums[rows, PANEL] = left[rows, pairs] @ panel[pairs, PANEL]`, or `+=` with `resume`.

    `shape` is (rows, pairs), and the pairs fill whole vectors. AMX reads and writes rows up to a multiple of 16. For
    each pair, a row of `ahead` is prefetched.
    """
    rows, pairs = shape
    tile_rows = 2 * amx.ROWS if on_amx else TILE_ROWS
    tiles = -(-rows // tile_rows)
    part = -(-ahead[1] // tiles)  # of a row of `ahead`, for each tile to prefetch
    for tile in range(tiles):
        row = tile * tile_rows if on_amx else rows * tile // tiles
        tile_left, tile_sums = (advance(left[0], row * left[1]), left[1]), (advance(sums[0], row * sums[1]), sums[1])
        share = advance(ahead[0], tile * pairs * part), part
        if on_amx:
            _multiply_on_amx(rows - row > amx.ROWS, pairs, tile_left, panel, tile_sums, resume, share)
        else:
            count = rows * (tile + 1) // tiles - row
            _multiply_on_vectors((count, pairs), tile_left, (panel, PANEL), tile_sums, resume, share)


@routine
def _multiply_on_amx(
    is_tall: bool, pairs: int, left: Rows, panel: Pointer, sums: Rows, resume: bool, ahead: Rows
) -> None:
    """Multiplies sixteen rows, or thirty-two if `is_tall`."""
    lower_left, lower_sums = advance(left[0], amx.ROWS * left[1]), advance(sums[0], amx.ROWS * sums[1])
    if not resume:
        amx.zero_sum_tiles()
    else:
        amx.load_tile(0, sums[0], sums[1])
        amx.load_tile(1, advance(sums[0], LANES), sums[1])
        if is_tall:
            amx.load_tile(2, lower_sums, sums[1])
            amx.load_tile(3, advance(lower_sums, LANES), sums[1])
    for pair in range(0, pairs, LANES):
        amx.stream_tile(4, advance(left[0], pair), left[1])
        amx.load_tile(6, advance(panel, pair * PANEL), PANEL)
        amx.multiply_bfloat16_tiles(0, 4, 6)
        amx.load_tile(7, advance(panel, pair * PANEL + LANES), PANEL)
        amx.multiply_bfloat16_tiles(1, 4, 7)
        if is_tall:
            amx.stream_tile(5, advance(lower_left, pair), left[1])
            amx.multiply_bfloat16_tiles(2, 5, 6)
            amx.multiply_bfloat16_tiles(3, 5, 7)
        for line in range(ahead[1]):
            prefetch(advance(ahead[0], pair * ahead[1] + line * LANES))
    amx.store_sum_tiles(is_tall, sums)


@intrinsic
def _multiply_on_vectors(_: Any, shape: Any, left: Any, right: Any, sums: Any, resume: Any, ahead: Any) -> Emitter:
    """Like `multiply_tile`, with pairs of bfloat16 in place of floats."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        def dot(total: Any, a: Any, b: Any) -> Any:
            return accumulate(builder, "vdpbf16ps", total, a, b)

        rows, pairs = cgutils.unpack_tuple(builder, args[0])
        operands = [TileOperand(builder, args[index]) for index in (1, 2, 3, 5)]
        for count in each_value(builder, rows, range(1, TILE_ROWS + 1)):
            emit_tile(builder, FLOAT32, count, pairs, args[4], operands, dot)

    return types.void(types.UniTuple(types.int64, 2), left, right, sums, types.boolean, ahead), emit
