"""The instructions of AMX, as operations for kernels.

They are inline assembly, since LLVM's names for them change between its versions. AMX has eight tile registers of up to
16 rows by 64 bytes. Here tiles 0 to 3 always hold sums, 4 and 5 the left side of a matmul, and 6 and 7 the right. A
matmul is tall if it has more than 16 rows, and only then uses tiles 2, 3 and 5. A thread must call `configure_tiles`
first.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.vectors import INT64, LANES, advance

ROWS, ROW_BYTES = 16, 64  # of a tile register
_BYTES = ir.IntType(8).as_pointer()


def _emit_amx(builder: Any, template: str, *operands: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(signature, template, "r," * len(operands) + "~{memory}", operands, side_effect=True)


def _tile_move(template: str) -> Callable[..., None]:
    """Defines a load or a store, which takes a tile's number, a pointer, and a stride in that pointer's elements."""

    def define(_: Any, tile: Any, pointer: Any, stride: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
            stride_bytes = builder.mul(args[2], INT64(pointer.dtype.bitwidth // 8))
            _emit_amx(builder, template.format(tile.literal_value), builder.bitcast(args[1], _BYTES), stride_bytes)

        return types.void(tile, pointer, types.int64), emit

    return intrinsic(define)


def _tile_multiply(name: str) -> Callable[..., None]:
    def define(_: Any, sums: Any, left: Any, right: Any) -> Emitter:
        tiles = ", ".join(f"%tmm{tile.literal_value}" for tile in (right, left, sums))
        return types.void(sums, left, right), lambda _, builder, __, args: _emit_amx(builder, f"{name} {tiles}")

    return intrinsic(define)


load_tile = _tile_move("tileloadd ($0,$1), %tmm{}")
stream_tile = _tile_move("tileloaddt1 ($0,$1), %tmm{}")  # evicts nothing from the first-level cache
_store_tile = _tile_move("tilestored %tmm{}, ($0,$1)")
multiply_bfloat16_tiles = _tile_multiply("tdpbf16ps")
multiply_int8_tiles = _tile_multiply("tdpbssd")
multiply_by_unsigned_tile = _tile_multiply("tdpbsud")


@routine
def store_sum_tiles(is_tall: bool, sums: Rows) -> None:
    """Stores tiles 0 and 1 side by side, and for a tall matmul tiles 2 and 3 below them."""
    _store_tile(0, sums[0], sums[1])
    _store_tile(1, advance(sums[0], LANES), sums[1])
    if is_tall:
        _store_tile(2, advance(sums[0], ROWS * sums[1]), sums[1])
        _store_tile(3, advance(sums[0], ROWS * sums[1] + LANES), sums[1])


@intrinsic
def zero_sum_tiles(_: Any) -> Emitter:
    zero = "; ".join(f"tilezero %tmm{tile}" for tile in range(4))
    return types.void(), lambda _, builder, __, args: _emit_amx(builder, zero)


@intrinsic
def configure_tiles(_: Any, rows: Any, depth_bytes: Any) -> Emitter:
    """Shapes the tiles for matmuls whose left side has `rows` rows of `depth_bytes` bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        short, byte = ir.IntType(16), ir.IntType(8)
        depth, right_rows = builder.trunc(args[1], short), builder.trunc(builder.lshr(args[1], INT64(2)), byte)
        palette = [byte(1)] + [byte(0)] * 15
        row_bytes = [short(ROW_BYTES)] * 4 + [depth] * 2 + [short(ROW_BYTES)] * 2 + [short(0)] * 8
        rows = [builder.trunc(args[0], byte)] * 6 + [right_rows] * 2 + [byte(0)] * 8
        config = cgutils.make_anonymous_struct(builder, palette + row_bytes + rows)
        _emit_amx(builder, "ldtilecfg ($0)", builder.bitcast(cgutils.alloca_once_value(builder, config), _BYTES))

    return types.void(types.int64, types.int64), emit


@intrinsic
def release_tiles(_: Any) -> Emitter:
    """Frees the tiles, so that the system need not save them whenever it switches threads."""
    return types.void(), lambda _, builder, __, args: _emit_amx(builder, "tilerelease")
