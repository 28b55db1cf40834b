"""Single instructions of AVX-512 and AMX, as operations for kernels.

They are inline assembly, since llvmlite has no bfloat16 type and LLVM's names for them change between its versions. A
vector of sixteen floats also stands for any other 64 bytes, such as sixteen pairs of bfloat16.

AMX has eight tile registers of up to 16 rows by 64 bytes. Here tiles 0 to 3 always hold sums, 4 and 5 the left side of
a product, and 6 and 7 the right. A thread must `configure_tiles` before it uses them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Rows, Vector, intrinsic, routine
from model_engine.backends.cpu.kernels.vectors import INT64, LANES, accumulate, advance, assemble, fma, if_above, splat

AMX_ROWS, AMX_ROW_BYTES = 16, 64
_BYTES = ir.IntType(8).as_pointer()


def _on_two_vectors(template: str) -> Callable[..., Vector]:
    def define(_: Any, a: Any, b: Any) -> Emitter:
        return a(a, b), lambda _, builder, __, args: assemble(builder, template, "=v,v,v", args)

    return intrinsic(define)


def _accumulating(name: str) -> Callable[..., Vector]:
    def define(_: Any, sums: Any, a: Any, b: Any) -> Emitter:
        return a(sums, a, b), lambda _, builder, __, args: accumulate(builder, name, *args)

    return intrinsic(define)


# Thirty-two floats as bfloat16, rounded to the nearest.
to_bfloat16 = _on_two_vectors("vcvtne2ps2bf16 $1, $2, $0")
# `sums + a[0] * b[0] + a[1] * b[1]` in each lane.
dot_pairs = _accumulating("vdpbf16ps")
_scaled_by_power = _on_two_vectors("vscalefps $2, $1, $0")
_fraction = _on_two_vectors("vreduceps $$9, $1, $0")  # what lies above the floor of its first operand

_EXP2_SERIES = (0.07706834, 0.22764358, 0.6951171, 1.0)  # between 0 and 1, highest power first
_SMALLEST_POWER = -90.0  # smaller results are zero, since subnormal ones are slow


@routine
def rough_exp2(x: Vector) -> Vector:
    """To within 1e-4, for results that become bfloat16."""
    x = if_above(splat(_SMALLEST_POWER), x, splat(-np.inf), x)
    fraction, series = _fraction(x, x), splat(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, fraction, splat(coefficient))
    return _scaled_by_power(series, x)


# AMX.


def _emit_amx(builder: Any, template: str, *operands: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(signature, template, "r," * len(operands) + "~{memory}", operands, side_effect=True)


def _moving_tile(template: str) -> Callable[..., None]:
    """The operation takes a tile's number, a pointer, and the distance between rows in that pointer's elements."""

    def define(_: Any, tile: Any, pointer: Any, stride: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
            stride_bytes = builder.mul(args[2], INT64(pointer.dtype.bitwidth // 8))
            _emit_amx(builder, template.format(tile.literal_value), builder.bitcast(args[1], _BYTES), stride_bytes)

        return types.void(tile, pointer, types.int64), emit

    return intrinsic(define)


def _multiplying_tiles(name: str) -> Callable[..., None]:
    def define(_: Any, sums: Any, left: Any, right: Any) -> Emitter:
        tiles = ", ".join(f"%tmm{tile.literal_value}" for tile in (right, left, sums))
        return types.void(sums, left, right), lambda _, builder, __, args: _emit_amx(builder, f"{name} {tiles}")

    return intrinsic(define)


load_tile = _moving_tile("tileloadd ($0,$1), %tmm{}")
stream_tile = _moving_tile("tileloaddt1 ($0,$1), %tmm{}")  # leaves what is in the first-level cache there
_store_tile = _moving_tile("tilestored %tmm{}, ($0,$1)")
multiply_bfloat16_tiles = _multiplying_tiles("tdpbf16ps")
multiply_int8_tiles = _multiplying_tiles("tdpbssd")
multiply_by_unsigned_tile = _multiplying_tiles("tdpbsud")


@routine
def store_sum_tiles(is_tall: bool, sums: Rows) -> None:
    """Two side by side, and if it is tall the other two below them."""
    _store_tile(0, sums[0], sums[1])
    _store_tile(1, advance(sums[0], LANES), sums[1])
    if is_tall:
        _store_tile(2, advance(sums[0], AMX_ROWS * sums[1]), sums[1])
        _store_tile(3, advance(sums[0], AMX_ROWS * sums[1] + LANES), sums[1])


@intrinsic
def zero_sum_tiles(_: Any) -> Emitter:
    zero = "; ".join(f"tilezero %tmm{tile}" for tile in range(4))
    return types.void(), lambda _, builder, __, args: _emit_amx(builder, zero)


@intrinsic
def configure_tiles(_: Any, rows: Any, depth_bytes: Any) -> Emitter:
    """For products whose left side has so many rows of so many bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        short, byte = ir.IntType(16), ir.IntType(8)
        depth, right_rows = builder.trunc(args[1], short), builder.trunc(builder.lshr(args[1], INT64(2)), byte)
        palette = [byte(1)] + [byte(0)] * 15
        row_bytes = [short(AMX_ROW_BYTES)] * 4 + [depth] * 2 + [short(AMX_ROW_BYTES)] * 2 + [short(0)] * 8
        rows = [builder.trunc(args[0], byte)] * 6 + [right_rows] * 2 + [byte(0)] * 8
        config = cgutils.make_anonymous_struct(builder, palette + row_bytes + rows)
        _emit_amx(builder, "ldtilecfg ($0)", builder.bitcast(cgutils.alloca_once_value(builder, config), _BYTES))

    return types.void(types.int64, types.int64), emit


@intrinsic
def release_tiles(_: Any) -> Emitter:
    """So that the system need not save them whenever it switches threads."""
    return types.void(), lambda _, builder, __, args: _emit_amx(builder, "tilerelease")
