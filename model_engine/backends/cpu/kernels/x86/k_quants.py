"""`tiles.k_quants` on AMX, with the same bits.

AMX cannot stop to scale each group, and `scale * code` does not fit a byte. So a block is written out as two matrices
of bytes, the low and the high part of that product, and their exact sums are put together again.
"""

from typing import Any

from llvmlite import ir
from numba import types

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import FLOATS, INTS, Q4_K, Q5_K, Q6_K
from model_engine.backends.cpu.kernels.tiles.floats import clear
from model_engine.backends.cpu.kernels.tiles.k_quants import (
    KQuantBlockLayout,
    add_block,
    block_bytes,
    column_factors,
    emit_weights,
    x_scale_at,
)
from model_engine.backends.cpu.kernels.vectors import INT64, LANES, advance, broadcast, load, prefetch_lines, scratch
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.target import PANEL
from model_engine.weights.quantization import BLOCK

_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_STEPS = BLOCK // amx.ROW_BYTES
_PARTS = BLOCK // 4 * 2 * LANES  # the floats that half of the columns take, as [quads, low and high, LANES]
_EXACT_SUMS = 2 * amx.ROWS * 2 * LANES  # [rows, low and high, LANES]
_BOTH_PARTS, _BOTH_EXACT_SUMS = 2 * _PARTS, 2 * _EXACT_SUMS


def _split(builder: Any, bits: int, quad: Any, scale: Any) -> tuple[Any, Any]:
    """The low and the high part of `scale * code`. Below six bits it is enough to split the scale, at its third bit."""

    def each(number: int) -> Any:
        return _SHORTS([number] * 2 * LANES)

    codes = builder.bitcast(quad, _SHORTS)
    scale = builder.bitcast(scale, _SHORTS)
    even_lanes = ir.VectorType(INTS.element, 2 * LANES)([i & -2 for i in range(2 * LANES)])
    scale = builder.shuffle_vector(scale, scale, even_lanes)
    if bits < 6:
        return builder.mul(codes, builder.and_(scale, each(7))), builder.mul(codes, builder.lshr(scale, each(3)))
    even, odd = (
        builder.sub(builder.mul(half, scale), builder.shl(scale, each(5)))
        for half in (builder.and_(codes, each(255)), builder.lshr(codes, each(8)))
    )
    low = builder.or_(builder.and_(even, each(255)), builder.shl(odd, each(8)))
    return low, builder.or_(builder.lshr(even, each(8)), builder.and_(odd, each(-256)))


@intrinsic
def _write_run(_: Any, encoding: Any, block: Any, run: Any, parts: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        layout, (_, block, run, parts) = KQuantBlockLayout(encoding.literal_value), args
        for half in range(2):
            quads, scales = emit_weights(builder, layout, block, run, half)
            start = builder.gep(parts, [builder.add(INT64(half * _PARTS), builder.mul(run, INT64(16 * LANES)))])
            for number, quad in enumerate(quads):
                for high, part in enumerate(_split(builder, layout.bits, quad, scales[number * len(scales) // 8])):
                    pointer = builder.gep(start, [INT64((2 * number + high) * LANES)])
                    builder.store(part, builder.bitcast(pointer, _SHORTS.as_pointer()))

    return types.void(encoding, block, types.int64, parts), emit


@intrinsic
def _joined(_: Any, low: Any, high: Any, shift: Any) -> Emitter:
    """`low + (high << shift)`, for vectors whose bits are those of 32-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        high = builder.shl(builder.bitcast(args[1], INTS), broadcast(builder, args[2]))
        return builder.bitcast(builder.add(builder.bitcast(args[0], INTS), high), FLOATS)

    return low(low, high, types.int32), emit


@routine
def _multiply_tiles(encoding: int, is_tall: bool, left: Rows, parts: Pointer) -> None:
    amx.stream_tile(4, left[0], left[1])
    amx.load_tile(6, parts, 2 * LANES)
    amx.multiply_by_unsigned_tile(0, 4, 6)
    amx.load_tile(7, advance(parts, LANES), 2 * LANES)
    amx.multiply_int8_tiles(1, 4, 7) if encoding == Q6_K else amx.multiply_by_unsigned_tile(1, 4, 7)
    if is_tall:
        amx.stream_tile(5, advance(left[0], amx.ROWS * left[1]), left[1])
        amx.multiply_by_unsigned_tile(2, 5, 6)
        amx.multiply_int8_tiles(3, 5, 7) if encoding == Q6_K else amx.multiply_by_unsigned_tile(3, 5, 7)


@routine
def _add_rows(encoding: int, exact: Pointer, rows: tuple[int, int], factors: Any, x_scale: Rows, sums: Rows) -> None:
    for row in range(rows[0], rows[1]):
        low = advance(exact, row % (2 * amx.ROWS) * 2 * LANES)
        whole = _joined(load(low, LANES, 0), load(advance(low, LANES), LANES, 0), 8 if encoding == Q6_K else 3)
        add_block(encoding, whole, factors, advance(x_scale[0], row * x_scale[1]), advance(sums[0], row * sums[1]))


@routine
def multiply_blocks(encoding: int, rows: int, depth: int, x: Rows, panel: Pointer, sums: Rows, ahead: Pointer) -> None:
    """The vector units scale one tile's sums while AMX multiplies the next, a share of the rows after each step."""
    tall, size, parts, exact = 2 * amx.ROWS, block_bytes(encoding), scratch(_BOTH_PARTS), scratch(_BOTH_EXACT_SUMS)
    lines = -(-size // (64 * 24))  # at each of 24 points in a block's work, since a burst would stall the core
    clear(sums, rows)
    for number in range(depth // BLOCK):
        block, x_scale = advance(panel, number * size), (x_scale_at(x[0], encoding, depth, number), x[1])
        upcoming = advance(ahead, number * size)
        for run in range(8):
            upcoming = prefetch_lines(upcoming, lines)
            if encoding == Q4_K:
                _write_run(Q4_K, block, run, parts)
            elif encoding == Q5_K:
                _write_run(Q5_K, block, run, parts)
            else:
                _write_run(Q6_K, block, run, parts)
        for column in range(0, PANEL, LANES):
            factors, col_sums = column_factors(encoding, block, column), (advance(sums[0], column), sums[1])
            col_parts, added, flip = advance(parts, column // LANES * _PARTS), 0, 0
            for row in range(0, rows, tall):
                before = advance(exact, (1 - flip) * _EXACT_SUMS)
                amx.zero_sum_tiles()
                for step in range(_STEPS):
                    left = advance(x[0], row * x[1] + (number * BLOCK + step * amx.ROW_BYTES) // 4), x[1]
                    _multiply_tiles(encoding, rows - row > amx.ROWS, left, advance(col_parts, step * _PARTS // _STEPS))
                    upcoming = prefetch_lines(upcoming, 0 if row else lines)
                    share = added, min(row, added + tall // _STEPS)
                    _add_rows(encoding, before, share, factors, x_scale, col_sums)
                    added = share[1]
                amx.store_sum_tiles(rows - row > amx.ROWS, (advance(exact, flip * _EXACT_SUMS), 2 * LANES))
                flip = 1 - flip
            for step in range(_STEPS):
                share = added + (rows - added) * step // _STEPS, added + (rows - added) * (step + 1) // _STEPS
                upcoming = prefetch_lines(upcoming, lines)
                _add_rows(encoding, advance(exact, (1 - flip) * _EXACT_SUMS), share, factors, x_scale, col_sums)
