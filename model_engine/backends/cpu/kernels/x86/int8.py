"""Matmuls of 8-bit activations by quantized weights, on AMX or AVX512-VNNI.

Activations have a scale for each of the weights' groups, so an outlier flattens only its own group. A group's sum is an
exact integer, whichever instructions compute it, and the groups are then scaled and added in order, as floats. So a few
rows can take VNNI and many rows AMX, and both get the same bits.

A panel holds one group after another: its columns' scales in float16, and then for each four features, each column's
four codes. In four bits, a byte holds the codes of two such rows, the first in its low half. They are multiplied as
they stand in a high half, sixteen times too large. VNNI needs one unsigned side, so it adds 128 to the weights, and the
offset that `input_quantization` gives each group takes that out again.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import FLOAT16, FLOATS, INT4, INT8, INTS
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, barrier, each_case, halves, widen
from model_engine.backends.cpu.kernels.tiles.k_quants import clear
from model_engine.backends.cpu.kernels.vectors import (
    INT64,
    LANES,
    accumulate,
    advance,
    as_floats,
    broadcast,
    call,
    fma,
    from_integers,
    load,
    load_halves,
    prefetch_lines,
    scratch,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.workspace import scale_index
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

_SCALES_BYTES = 2 * PANEL  # the scales that begin each group of a panel
_EXACT_SUMS = 2 * amx.ROWS * PANEL
_BOTH_EXACT_SUMS = 2 * _EXACT_SUMS  # one buffer for the group being multiplied, and one for the group before
_HIGH_HALVES, _SIGNS = INTS([0xF0F0F0F0 - (1 << 32)] * LANES), INTS([0x80808080 - (1 << 32)] * LANES)


@routine
def multiply_on_vnni(
    encoding: int, shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Pointer
) -> None:
    """`sums[rows, PANEL] = left[rows, depth] @ panel[depth, PANEL]`, where `shape` is (rows, depth, group).

    As much memory as the panel takes is prefetched from `ahead`.
    """
    rows, depth, group = shape
    group_bytes = _SCALES_BYTES + group * PANEL // (2 if encoding == INT4 else 1)
    tiles = -(-rows // TILE_ROWS)
    share = -(-4 * group_bytes // (group * tiles))  # for every four features
    for tile in range(tiles):
        row = rows * tile // tiles
        _multiply_tile(
            encoding,
            (rows * (tile + 1) // tiles - row, depth, group),
            (advance(left[0], row * left[1]), left[1]),
            (panel, group_bytes),
            (advance(sums[0], row * sums[1]), sums[1]),
            (advance(ahead, tile * share * depth // 4), share),
        )


@intrinsic
def _multiply_tile(_: Any, encoding: Any, shape: Any, left: Any, right: Any, sums: Any, ahead: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        rows, depth, group = cgutils.unpack_tuple(builder, args[1])
        quads, group_quads = (builder.lshr(each, INT64(2)) for each in (depth, group))
        operands = [TileOperand(builder, pair) for pair in args[2:]]
        for encoding, count in each_case(builder, args[0], (INT8, INT4), rows):
            _emit_tile(builder, encoding, count, quads, group_quads, operands)

    return types.void(types.int64, types.UniTuple(types.int64, 3), left, right, sums, ahead), emit


def _emit_tile(
    builder: Any, encoding: int, rows: int, quads: Any, group_quads: Any, operands: list[TileOperand]
) -> None:
    """A quad is four features, and an iteration of the inner loop takes two quads."""
    left, right, sums, ahead = operands
    targets = [target for row in range(rows) for target in halves(builder, sums.row(INT64(row)), FLOATS)]
    registers = [cgutils.alloca_once(builder, INTS) for _ in targets]
    left_rows = [left.row(INT64(row)) for row in range(rows)]
    for target in targets:
        builder.store(FLOATS(None), target, align=4)

    def of_row(row: int, index: Any) -> Any:
        return broadcast(builder, builder.load(builder.gep(left_rows[row], [index])))

    with cgutils.for_range_slice(builder, INT64(0), quads, group_quads) as (first, number):
        scales, scale_at = right.row(number), builder.add(quads, builder.shl(number, INT64(1)))  # see `scale_index`
        codes = builder.bitcast(builder.gep(scales, [INT64(_SCALES_BYTES)]), INTS.as_pointer())
        for register in registers:
            builder.store(INTS(None), register)
        count = call(builder, "llvm.smin.i64", INT64, group_quads, builder.sub(quads, first))
        with cgutils.for_range(builder, builder.lshr(count, INT64(1))) as step:
            for second in range(2):
                quad = builder.add(builder.shl(step.index, INT64(1)), INT64(second))
                ahead.prefetch(builder.add(first, quad), lines=2 if encoding == INT8 else 1)
                stored = builder.gep(codes, [builder.shl(quad if encoding == INT8 else step.index, INT64(1))])
                weights = [builder.load(half, align=1) for half in halves(builder, stored, INTS)]
                if encoding == INT4:
                    weights = [_nibbles(builder, weight, second) for weight in weights]
                weights = [builder.xor(weight, _SIGNS) for weight in weights]
                for row in range(rows):
                    value = of_row(row, builder.add(first, quad))
                    for register, weight in zip(registers[2 * row : 2 * row + 2], weights, strict=True):
                        builder.store(accumulate(builder, "vpdpbusd", builder.load(register), weight, value), register)
                    barrier(builder, registers[2 * row : 2 * row + 2])
        column_scales = widen(builder, FLOAT16, scales)
        for index, (target, register) in enumerate(zip(targets, registers, strict=True)):
            offset = of_row(index // 2, builder.add(scale_at, INT64(1)))
            exact = builder.fadd(builder.sitofp(builder.load(register), FLOATS), offset)  # both are below 2 ** 24
            scale = builder.fmul(column_scales[index % 2], of_row(index // 2, scale_at))
            total = call(builder, f"llvm.fma.v{LANES}f32", FLOATS, exact, scale, builder.load(target, align=4))
            builder.store(total, target, align=4)


def _nibbles(builder: Any, words: Any, high: int) -> Any:
    return builder.and_(words if high else builder.shl(words, INTS([4] * LANES)), _HIGH_HALVES)


@intrinsic
def _spread(_: Any, vector: Any, high: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.bitcast(_nibbles(builder, builder.bitcast(args[0], INTS), high.literal_value), FLOATS)

    return vector(vector, high), emit


@routine
def widen_int4(panel: Pointer, depth: int, group: int, wide: Pointer) -> None:
    """Copies an int4 panel into `wide` as int8, since AMX cannot read int4."""
    source, target = as_floats(panel), as_floats(wide)
    for _ in range(depth // group):
        store(target, LANES, load(source, LANES, 0))
        source, target = advance(source, LANES), advance(target, LANES)
        for _ in range(group // 8):
            for at in range(0, PANEL, LANES):
                words = load(advance(source, at), LANES, 0)
                store(advance(target, at), LANES, _spread(words, 0))
                store(advance(target, PANEL + at), LANES, _spread(words, 1))
            source, target = advance(source, PANEL), advance(target, 2 * PANEL)


@routine
def multiply_on_amx(shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Rows) -> None:
    """Like `multiply_on_vnni`, for int8. It reads rows up to a multiple of 16, and `ahead` is (pointer, bytes).

    The vector units scale each group's sums while AMX multiplies the next, a share of the rows after each step.
    """
    rows, depth, group = shape
    stride, group_bytes, exact = min(group, amx.ROW_BYTES), _SCALES_BYTES + group * PANEL, scratch(_BOTH_EXACT_SUMS)
    groups, steps = -(-depth // group), -(-rows // (2 * amx.ROWS)) * (depth // stride)
    upcoming, lines, share = ahead[0], -(-ahead[1] // (64 * steps)), 2 * amx.ROWS * stride // group
    clear(sums, rows)
    for row in range(0, rows, 2 * amx.ROWS):
        count, upper = min(2 * amx.ROWS, rows - row), advance(left[0], row * left[1])
        tile_sums = advance(sums[0], row * sums[1]), sums[1]
        for number in range(groups + 1):
            before, scaled = advance(exact, (number + 1) % 2 * _EXACT_SUMS), 0 if number else count
            row_scales = advance(upper, scale_index(depth, number - 1, 1)), left[1]
            scales = row_scales, advance(panel, (number - 1) * group_bytes)
            amx.zero_sum_tiles()
            for at in range(number * group, min((number + 1) * group, depth), stride):
                weights = advance(panel, (number + 1) * _SCALES_BYTES + at * PANEL)
                _multiply_tiles(count > amx.ROWS, (advance(upper, at // 4), left[1]), weights)
                upcoming = prefetch_lines(upcoming, lines)
                _add_scaled(before, scaled, min(count, scaled + share), scales, tile_sums)
                scaled += share
            _add_scaled(before, scaled, count, scales, tile_sums)
            if number < groups:
                amx.store_sum_tiles(count > amx.ROWS, (advance(exact, number % 2 * _EXACT_SUMS), PANEL))


@routine
def _multiply_tiles(is_tall: bool, left: Rows, weights: Pointer) -> None:
    amx.stream_tile(4, left[0], left[1])
    amx.load_tile(6, weights, 4 * PANEL)
    amx.multiply_int8_tiles(0, 4, 6)
    amx.load_tile(7, advance(weights, amx.ROW_BYTES), 4 * PANEL)
    amx.multiply_int8_tiles(1, 4, 7)
    if is_tall:
        amx.stream_tile(5, advance(left[0], amx.ROWS * left[1]), left[1])
        amx.multiply_int8_tiles(2, 5, 6)
        amx.multiply_int8_tiles(3, 5, 7)


@routine
def _add_scaled(exact: Pointer, first: int, end: int, scales: tuple[Rows, Pointer], sums: Rows) -> None:
    """Scales those rows of exact sums and adds them to `sums`. `scales` is the rows' scales and the columns'."""
    if first >= end:
        return
    low, high = load_halves(scales[1]), load_halves(advance(scales[1], 2 * LANES))
    for row in range(first, end):
        scale, source = splat(scales[0][0][row * scales[0][1]]), advance(exact, row * PANEL)
        total = advance(sums[0], row * sums[1])
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), low * scale, load(total, LANES, 0)))
        source, total = advance(source, LANES), advance(total, LANES)
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), high * scale, load(total, LANES, 0)))
