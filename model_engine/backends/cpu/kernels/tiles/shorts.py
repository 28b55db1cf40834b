"""The inner loop of a matmul of bfloat16 weights as 16-bit integers, for CPUs that multiply those twice as fast.

A row of activations and a column of weights each have one scale, which bounds their Euclidean length. By the
Cauchy-Schwarz inequality their whole sum then fits 32 bits, and so it is exact. A column's scale is a power of two,
which keeps all but its smallest weights as they are. Both sides' errors are several times smaller than bfloat16's.

A panel holds its columns' scales in float32, and then for each pair of features, that pair in each column.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import FEW_ROWS, FLOAT32, STREAMS
from model_engine.backends.cpu.kernels.tiles.dots import add_pairs
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, each_value, emit_tile
from model_engine.backends.cpu.kernels.vectors import LANES, advance, from_integers, load, pointer_to, splat, store
from model_engine.backends.cpu.target import HOST_DOTS, INSTRUCTION_SET, PANEL, PLAIN, TILE_ROWS, VNNI

# Their product is below 2 ** 31, with room for the rounding of 400,000 features.
MAX_ROW_LENGTH, _MAX_COLUMN_LENGTH = 65_000, 32_500
_DOTS = [dot for dot in HOST_DOTS if dot == VNNI or (dot == PLAIN and INSTRUCTION_SET == "avx2")]
_BATCH_ROWS = 64


def to_shorts(matrix: NDArray[Any]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Returns the codes, and a scale for each row. That of a row that is not finite is NaN."""
    codes, scales = np.empty(matrix.shape, np.int16), np.empty(len(matrix), np.float32)
    with np.errstate(invalid="ignore"):
        for start in range(0, len(matrix), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            rows = matrix[batch].astype(np.float32)
            lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
            scales[batch] = np.ldexp(1 + 0 * lengths, np.frexp(lengths / _MAX_COLUMN_LENGTH)[1].clip(-126))
            codes[batch] = np.rint(rows / scales[batch, None])
    return codes, scales


@routine
def multiply_shorts(dot: int, shape: tuple[int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Rows) -> None:
    """Like `multiply_tile`, where `shape` is (rows, pairs). A row of `left` has its scale after its pairs."""
    scales = pointer_to(panel, np.float32)
    _multiply_tile(dot, shape, left, (advance(scales, PANEL), PANEL), sums, ahead)
    for row in range(shape[0]):
        for column in range(0, PANEL, LANES):
            scale = load(advance(scales, column), LANES, 0) * splat(left[0][row * left[1] + shape[1]])
            total = advance(sums[0], row * sums[1] + column)
            store(total, LANES, from_integers(load(total, LANES, 0)) * scale)


@intrinsic
def _multiply_tile(_: Any, dot: Any, shape: Any, left: Any, right: Any, sums: Any, ahead: Any) -> Emitter:
    """Pairs and exact sums pass through the loop for floats, as the floats that their bytes fill."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        (rows, pairs), operands = (
            cgutils.unpack_tuple(builder, args[1]),
            [TileOperand(builder, each) for each in args[2:]],
        )
        for dot in each_value(builder, args[0], _DOTS):
            for count in each_value(builder, rows, range(1, TILE_ROWS + 1)):
                add, streams = partial(add_pairs, builder, dot), STREAMS if count <= FEW_ROWS else 1
                emit_tile(builder, FLOAT32, count, pairs, cgutils.false_bit, operands, add, streams)

    return types.void(types.int64, types.UniTuple(types.int64, 2), left, right, sums, ahead), emit
