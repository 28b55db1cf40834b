"""Products of 8-bit activations by quantized weights, on AMX or AVX512-VNNI.

Activations have a scale for each of the weights' groups, so an outlier flattens only its own group. A group's sum is an
exact integer, whichever instructions compute it, and the groups are then scaled and added in order, as floats. So a few
rows can take VNNI and many rows AMX, and both get the same bits.

A panel holds one group after another: its columns' scales in float16, and then for each four features, each column's
four codes. In four bits, a byte holds the codes of two such rows, the first in its low half. They are multiplied as
they stand in a high half, sixteen times too large. VNNI needs one unsigned side, so it adds 128 to the weights, and the
offset that `rounding.quantize` gives each group takes that out again.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles.floats import (
    FLOAT16,
    FLOATS,
    INT4,
    INT8,
    INTS,
    TileOperand,
    each_case,
    halves,
    settle,
    widen,
)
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
from model_engine.backends.cpu.kernels.x86.instructions import (
    AMX_ROW_BYTES,
    AMX_ROWS,
    load_tile,
    multiply_int8_tiles,
    store_sum_tiles,
    stream_tile,
    zero_sum_tiles,
)
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

SCALES_BYTES = 2 * PANEL  # of a group
_EXACT_SUMS = 2 * AMX_ROWS * PANEL
_BOTH_EXACT_SUMS = 2 * _EXACT_SUMS  # of the group that is multiplied, and of the one before
_HIGH_HALVES, _SIGNS = INTS([0xF0F0F0F0 - (1 << 32)] * LANES), INTS([0x80808080 - (1 << 32)] * LANES)


@routine
def multiply_on_vnni(
    encoding: int, shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Pointer
) -> None:
    """`sums[rows, PANEL] = left[rows, depth] @ panel[depth, PANEL]`, where `shape` is (rows, depth, group).

    As much memory as the panel takes is prefetched from `ahead`.
    """
    rows, depth, group = shape
    group_bytes = SCALES_BYTES + group * PANEL // (2 if encoding == INT4 else 1)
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
        matrices = [TileOperand(builder, pair) for pair in args[2:]]
        for encoding, count in each_case(builder, args[0], (INT8, INT4), rows):
            _emit_tile(builder, encoding, count, quads, group_quads, matrices)

    return types.void(types.int64, types.UniTuple(types.int64, 3), left, right, sums, ahead), emit


def _emit_tile(
    builder: Any, encoding: int, rows: int, quads: Any, group_quads: Any, matrices: list[TileOperand]
) -> None:
    """A quad is four features, and a turn of the inner loop takes two."""
    left, right, sums, ahead = matrices
    homes = [home for row in range(rows) for home in halves(builder, sums.row(INT64(row)), FLOATS)]
    registers = [cgutils.alloca_once(builder, INTS) for _ in homes]
    left_rows = [left.row(INT64(row)) for row in range(rows)]
    for home in homes:
        builder.store(FLOATS(None), home, align=4)

    def of_row(row: int, index: Any) -> Any:
        return broadcast(builder, builder.load(builder.gep(left_rows[row], [index])))

    with cgutils.for_range_slice(builder, INT64(0), quads, group_quads) as (first, number):
        scales, scale_at = right.row(number), builder.add(quads, builder.shl(number, INT64(1)))
        codes = builder.bitcast(builder.gep(scales, [INT64(SCALES_BYTES)]), INTS.as_pointer())
        for register in registers:
            builder.store(INTS(None), register)
        count = call(builder, "llvm.smin.i64", INT64, group_quads, builder.sub(quads, first))
        with cgutils.for_range(builder, builder.lshr(count, INT64(1))) as turn:
            for second in range(2):
                quad = builder.add(builder.shl(turn.index, INT64(1)), INT64(second))
                ahead.prefetch(builder.add(first, quad), lines=2 if encoding == INT8 else 1)
                stored = builder.gep(codes, [builder.shl(quad if encoding == INT8 else turn.index, INT64(1))])
                weights = [builder.load(half, align=1) for half in halves(builder, stored, INTS)]
                if encoding == INT4:
                    weights = [_nibbles(builder, weight, second) for weight in weights]
                weights = [builder.xor(weight, _SIGNS) for weight in weights]
                for row in range(rows):
                    value = of_row(row, builder.add(first, quad))
                    for register, weight in zip(registers[2 * row : 2 * row + 2], weights, strict=True):
                        builder.store(accumulate(builder, "vpdpbusd", builder.load(register), weight, value), register)
                    settle(builder, registers[2 * row : 2 * row + 2])
        column_scales = widen(builder, FLOAT16, scales)
        for index, (home, register) in enumerate(zip(homes, registers, strict=True)):
            offset = of_row(index // 2, builder.add(scale_at, INT64(1)))
            exact = builder.fadd(builder.sitofp(builder.load(register), FLOATS), offset)  # both are below 2 ** 24
            scale = builder.fmul(column_scales[index % 2], of_row(index // 2, scale_at))
            total = call(builder, f"llvm.fma.v{LANES}f32", FLOATS, exact, scale, builder.load(home, align=4))
            builder.store(total, home, align=4)


def _nibbles(builder: Any, words: Any, high: int) -> Any:
    return builder.and_(words if high else builder.shl(words, INTS([4] * LANES)), _HIGH_HALVES)


@intrinsic
def _spread(_: Any, vector: Any, high: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.bitcast(_nibbles(builder, builder.bitcast(args[0], INTS), high.literal_value), FLOATS)

    return vector(vector, high), emit


@routine
def widen_int4(panel: Pointer, depth: int, group: int, wide: Pointer) -> None:
    """Writes the panel again in eight bits, which is all that AMX reads."""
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
    """As `multiply_on_vnni`, for eight bits. It reads rows up to a multiple of 16, and `ahead` has its own size.

    The vector units scale each group's sums while AMX multiplies the next, a share of the rows after each product.
    """
    rows, depth, group = shape
    stride, group_bytes, exact = min(group, AMX_ROW_BYTES), SCALES_BYTES + group * PANEL, scratch(_BOTH_EXACT_SUMS)
    groups, turns = -(-depth // group), -(-rows // (2 * AMX_ROWS)) * (depth // stride)
    upcoming, lines, share = ahead[0], -(-ahead[1] // (64 * turns)), 2 * AMX_ROWS * stride // group
    clear(sums, rows)
    for row in range(0, rows, 2 * AMX_ROWS):
        count, upper = min(2 * AMX_ROWS, rows - row), advance(left[0], row * left[1])
        own_sums = advance(sums[0], row * sums[1]), sums[1]
        for number in range(groups + 1):
            before, scaled = advance(exact, (number + 1) % 2 * _EXACT_SUMS), 0 if number else count
            scales = (advance(upper, depth // 4 + 2 * number - 2), left[1]), advance(panel, (number - 1) * group_bytes)
            zero_sum_tiles()
            for at in range(number * group, min((number + 1) * group, depth), stride):
                weights = advance(panel, (number + 1) * SCALES_BYTES + at * PANEL)
                _multiply_tiles(count > AMX_ROWS, (advance(upper, at // 4), left[1]), weights)
                upcoming = prefetch_lines(upcoming, lines)
                _add_scaled(before, scaled, min(count, scaled + share), scales, own_sums)
                scaled += share
            _add_scaled(before, scaled, count, scales, own_sums)
            if number < groups:
                store_sum_tiles(count > AMX_ROWS, (advance(exact, number % 2 * _EXACT_SUMS), PANEL))


@routine
def _multiply_tiles(is_tall: bool, left: Rows, weights: Pointer) -> None:
    stream_tile(4, left[0], left[1])
    load_tile(6, weights, 4 * PANEL)
    multiply_int8_tiles(0, 4, 6)
    load_tile(7, advance(weights, AMX_ROW_BYTES), 4 * PANEL)
    multiply_int8_tiles(1, 4, 7)
    if is_tall:
        stream_tile(5, advance(left[0], AMX_ROWS * left[1]), left[1])
        multiply_int8_tiles(2, 5, 6)
        multiply_int8_tiles(3, 5, 7)


@routine
def _add_scaled(exact: Pointer, first: int, end: int, scales: tuple[Rows, Pointer], sums: Rows) -> None:
    """`scales` are those of the rows, and those of the columns."""
    if first >= end:
        return
    low, high = load_halves(scales[1]), load_halves(advance(scales[1], 2 * LANES))
    for row in range(first, end):
        scale, source = splat(scales[0][0][row * scales[0][1]]), advance(exact, row * PANEL)
        total = advance(sums[0], row * sums[1])
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), low * scale, load(total, LANES, 0)))
        source, total = advance(source, LANES), advance(total, LANES)
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), high * scale, load(total, LANES, 0)))
