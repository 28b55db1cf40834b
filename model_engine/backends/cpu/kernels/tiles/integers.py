"""The inner loop of a matmul of 8-bit activations by weights in groups, of eight, five or four bits.

Activations have a scale for each of the weights' groups, so an outlier flattens only its own group. A group's sum is an
exact integer, whichever instructions compute it, and the groups are then scaled and added in order, as floats. So every
ISA gets the same bits, for a few rows as for many.

A panel holds one group after another, of which the last may be short: its columns' scales in float16, and then rows
with four bytes for each column. In eight bits, a row is the weights of a quad of four features. In fewer, a weight is
an index into a table of 8-bit levels, and each run of 32 features has `bits` rows. The first four hold the low four
bits of two quads each, and a fifth the high bits of all eight.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import (
    BYTES,
    FEW_ROWS,
    FLOAT16,
    FLOATS,
    HALF,
    INT4,
    INT5,
    INT8,
    INTS,
    PREFETCH_LEAD_BYTES,
    STREAMS,
)
from model_engine.backends.cpu.kernels.tiles.dots import (
    add_signed_quads,
    load_quad,
    load_table,
    look_up,
    shuffled,
    smmla,
)
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, barrier, clear, each_value, halves, widen
from model_engine.backends.cpu.kernels.vectors import (
    INT32,
    INT64,
    LANES,
    advance,
    broadcast,
    call,
    emit_prefetch,
    fma,
    from_integers,
    load,
    load_halves,
    scratch,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.workspace import scale_index
from model_engine.backends.cpu.target import HOST_DOTS, PANEL, PLAIN, SMMLA, TILE_ROWS, VNNI
from model_engine.weights.quantization import GROUP, LONG_GROUP

SCALES_BYTES = 2 * PANEL  # the scales that begin each group of a panel
_FEWER_ROWS = TILE_ROWS * 2 // 3  # plain products, and the shuffles for `smmla`, leave fewer registers for sums
_BITS = {INT8: 8, INT5: 5, INT4: 4}
_ROW_BYTES = 4 * PANEL
_RUN = 32
_SLICE = STREAMS * LONG_GROUP  # the features that a few rows take at a time
_TOTALS = _SLICE // GROUP * FEW_ROWS * PANEL


@routine
def _run_bytes(encoding: int) -> int:
    return _ROW_BYTES * (8 if encoding == INT8 else 5 if encoding == INT5 else 4)


@routine
def multiply_few_rows(
    kind: tuple[int, int], levels: Pointer, shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows
) -> None:
    """`sums[rows, PANEL] = left[rows, depth] @ panel[depth, PANEL]`, for up to `FEW_ROWS` rows.

    `kind` is (dot product, encoding), and `shape` is (rows, depth, group).
    """
    (dot, encoding), (rows, depth, group) = kind, shape
    totals, run_bytes = scratch(_TOTALS), _run_bytes(encoding)
    clear(sums, rows)
    for start in range(0, depth, _SLICE):
        end = min(depth, start + _SLICE)
        groups = range(start // group, -(-end // group))
        clear((totals, PANEL), len(groups) * rows)
        for first in range(start, start + LONG_GROUP, _RUN):
            for at in range(first, end, LONG_GROUP):
                number = at // GROUP if group == GROUP else at // LONG_GROUP
                run = advance(panel, (number + 1) * SCALES_BYTES + at // _RUN * run_bytes)
                exact = advance(totals, (number - groups.start) * rows * PANEL)
                _add_run(kind, levels, run, rows, (advance(left[0], at // 4), left[1]), exact)
        for number in groups:
            scales = advance(panel, number * (SCALES_BYTES + group // _RUN * run_bytes))
            for row in range(rows):
                exact = advance(totals, ((number - groups.start) * rows + row) * PANEL)
                x_scale = advance(left[0], row * left[1] + scale_index(depth, number, 1))
                _add_scaled(dot, exact, scales, x_scale, advance(sums[0], row * sums[1]))


@routine
def _add_scaled(dot: int, exact: Pointer, scales: Pointer, x_scale: Pointer, sums: Pointer) -> None:
    """Scales one row's exact sums for a group, and adds them to its float sums. The row's offset follows its scale."""
    for at in range(0, PANEL, LANES):
        total = from_integers(load(advance(exact, at), LANES, 0)) + splat(x_scale[1] if dot == VNNI else 0)
        scale = load_halves(advance(scales, 2 * at)) * splat(x_scale[0])
        store(advance(sums, at), LANES, fma(total, scale, load(advance(sums, at), LANES, 0)))


@routine
def multiply_groups(dot: int, shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Rows) -> None:
    """The same for any number of rows, in eight bits. Meanwhile it prefetches `ahead`: (pointer, bytes)."""
    rows, depth, group = shape
    tiles = -(-rows // (_FEWER_ROWS if dot in (PLAIN, SMMLA) else TILE_ROWS))
    share = -(-4 * ahead[1] // (depth * tiles))  # for each quad
    for tile in range(tiles):
        row = rows * tile // tiles
        _multiply_tile(
            dot,
            (rows * (tile + 1) // tiles - row, depth // 4, group // 4),
            (advance(left[0], row * left[1]), left[1]),
            (panel, SCALES_BYTES + group * PANEL),
            (advance(sums[0], row * sums[1]), sums[1]),
            (advance(ahead[0], tile * share * depth // 4), share),
        )


@routine
def widen_panel(encoding: int, levels: Pointer, depth: int, group: int, panel: Pointer, wide: Pointer) -> None:
    """Copies a panel of five or four bits into `wide`, as one of eight."""
    for first in range(0, depth, group):
        for at in range(SCALES_BYTES):
            wide[at] = panel[at]
        panel, wide = advance(panel, SCALES_BYTES), advance(wide, SCALES_BYTES)
        for _ in range(first, min(first + group, depth), _RUN):
            _widen_run(encoding, levels, panel, wide)
            panel, wide = advance(panel, _run_bytes(encoding)), advance(wide, _run_bytes(INT8))


def _load_row(builder: Any, start: Any, row: int) -> list[Any]:
    return [
        builder.load(half, align=1) for half in halves(builder, builder.gep(start, [INT64(row * _ROW_BYTES)]), INTS)
    ]


def _load_run(builder: Any, encoding: int, levels: Any, run: Any) -> list[list[Any]]:
    """The weights of a run as bytes: for each quad, a vector for each half of the columns."""
    rows = [_load_row(builder, run, row) for row in range(_BITS[encoding])]
    if encoding == INT8:
        return rows
    tables = [load_table(builder, builder.gep(levels, [INT64(start)])) for start in range(0, 1 << len(rows), 16)]

    def weights(quad: int, half: int) -> Any:
        low = builder.and_(builder.lshr(rows[quad // 2][half], INTS([quad % 2 * 4] * HALF)), INTS([0x0F0F0F0F] * HALF))
        first, *second = (look_up(builder, table, builder.bitcast(low, BYTES)) for table in tables)
        if second:
            high = builder.and_(builder.bitcast(rows[4][half], BYTES), BYTES([1 << quad] * 4 * HALF))
            first = builder.select(builder.icmp_unsigned("==", high, BYTES(None)), first, second[0])
        return builder.bitcast(first, INTS)

    return [[weights(quad, half) for half in range(2)] for quad in range(8)]


@intrinsic
def _widen_run(_: Any, encoding: Any, levels: Any, run: Any, wide: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        for encoding in each_value(builder, args[0], (INT5, INT4)):
            for quad, weights in enumerate(_load_run(builder, encoding, args[1], args[2])):
                targets = halves(builder, builder.gep(args[3], [INT64(quad * _ROW_BYTES)]), INTS)
                for weight, target in zip(weights, targets, strict=True):
                    builder.store(weight, target, align=1)

    return types.void(types.int64, levels, run, wide), emit


@intrinsic
def _add_run(_: Any, kind: Any, levels: Any, run: Any, rows: Any, left: Any, totals: Any) -> Emitter:
    """Adds a run to each row's exact sums. The weights stay in registers while the rows pass."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        (dots, encodings), left = cgutils.unpack_tuple(builder, args[0]), TileOperand(builder, args[4])
        for dot in each_value(builder, dots, HOST_DOTS):
            for encoding in each_value(builder, encodings, _BITS):
                for line in range(0, _BITS[encoding] * _ROW_BYTES if STREAMS == 1 else 0, 64):
                    emit_prefetch(builder, builder.gep(args[2], [INT64(PREFETCH_LEAD_BYTES + line)]))
                quads = _load_run(builder, encoding, args[1], args[2])
                with cgutils.for_range(builder, args[3]) as row:
                    targets = halves(builder, builder.gep(args[5], [builder.mul(row.index, INT64(PANEL))]), INTS)
                    sums = [builder.load(target) for target in targets]
                    for quad, weights in enumerate(quads):
                        values = load_quad(builder, builder.gep(left.row(row.index), [INT64(quad)]))
                        sums = [add_signed_quads(builder, dot, sums[half], weights[half], values) for half in range(2)]
                    for total, target in zip(sums, targets, strict=True):
                        builder.store(total, target)

    return types.void(types.UniTuple(types.int64, 2), levels, run, types.int64, left, totals), emit


@intrinsic
def _multiply_tile(_: Any, dot: Any, shape: Any, left: Any, right: Any, sums: Any, ahead: Any) -> Emitter:
    """`shape` is (rows, quads, quads in a group), and a row of `right` is a group."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        (rows, *quads), operands = (
            cgutils.unpack_tuple(builder, args[1]),
            [TileOperand(builder, each) for each in args[2:]],
        )
        for dot in each_value(builder, args[0], HOST_DOTS):
            for count in each_value(builder, rows, range(1, (_FEWER_ROWS if dot in (PLAIN, SMMLA) else TILE_ROWS) + 1)):
                _emit_tile(builder, _ExactSums(builder, dot, count), quads, operands)

    return types.void(types.int64, types.UniTuple(types.int64, 3), left, right, sums, ahead), emit


class _ExactSums:
    """A tile's sums for one group, in two registers for each row.

    `smmla` multiplies two rows by two columns, eight features deep. Until the group ends, the registers of such a pair
    of rows hold those squares: the first row's have columns 0, 1, 4 and 5 of their half, and the second row's the rest.
    """

    def __init__(self, builder: Any, dot: int, rows: int) -> None:
        self._builder, self.dot, self.rows = builder, dot, rows
        self._registers = [[cgutils.alloca_once(builder, INTS) for _ in range(2)] for _ in range(rows)]
        self._paired = rows // 2 * 2 if dot == SMMLA else 0

    def clear(self) -> None:
        for register in (register for row in self._registers for register in row):
            self._builder.store(INTS(None), register)

    def add_quad(self, weights: list[Any], inputs: list[Any]) -> None:
        """Adds to the rows that are in no pair. `inputs` points to the quad in each row of activations."""
        builder = self._builder
        for registers, quad in list(zip(self._registers, inputs, strict=True))[self._paired :]:
            values = load_quad(builder, quad)
            for register, weight in zip(registers, weights, strict=True):
                builder.store(add_signed_quads(builder, self.dot, builder.load(register), weight, values), register)
            barrier(builder, registers)

    def add_two_quads(self, first: list[Any], second: list[Any], inputs: list[Any]) -> None:
        """Adds to the pairs of rows. `inputs` points to the first of the quads."""
        builder, octet = self._builder, ir.VectorType(INT32, 2).as_pointer()
        rows = [builder.load(builder.bitcast(quad, octet), align=4) for quad in inputs[: self._paired]]
        for half in range(2):
            for row in range(self._paired):
                values = shuffled(builder, rows[row & -2], rows[row | 1], [0, 1, 2, 3] * 2)
                lanes = [column + row % 2 * 2 + quad for column in (0, 1, 4, 5) for quad in (0, HALF)]
                register, weights = self._registers[row][half], shuffled(builder, first[half], second[half], lanes)
                builder.store(smmla(builder, builder.load(register), values, weights), register)

    def total(self, row: int, half: int) -> Any:
        if row >= self._paired:
            return self._builder.load(self._registers[row][half])
        first, second = (self._builder.load(self._registers[each][half]) for each in (row & -2, row | 1))
        return shuffled(self._builder, first, second, [lane + row % 2 * 2 for lane in (0, 1, 8, 9, 4, 5, 12, 13)])


def _emit_tile(builder: Any, exact: _ExactSums, sizes: list[Any], operands: list[TileOperand]) -> None:
    (quads, group_quads), (left, right, sums, ahead) = sizes, operands
    targets = [halves(builder, sums.row(INT64(row)), FLOATS) for row in range(exact.rows)]
    for target in (target for row in targets for target in row):
        builder.store(FLOATS(None), target, align=4)

    with cgutils.for_range_slice(builder, INT64(0), quads, group_quads) as (first, number):
        group, count = right.row(number), call(builder, "llvm.smin.i64", INT64, group_quads, builder.sub(quads, first))
        exact.clear()
        with cgutils.for_range_slice(builder, INT64(0), count, INT64(2)) as (quad, _):
            codes = builder.gep(group, [builder.add(builder.mul(quad, INT64(_ROW_BYTES)), INT64(SCALES_BYTES))])
            weights, inputs = [], left.column(builder.add(first, quad), exact.rows)
            for second in range(2):
                ahead.prefetch(builder.add(builder.add(first, quad), INT64(second)), lines=_ROW_BYTES // 64)
                weights.append(_load_row(builder, codes, second))
                exact.add_quad(weights[second], [builder.gep(row, [INT64(second)]) for row in inputs])
            exact.add_two_quads(weights[0], weights[1], inputs)
        column_scales = widen(builder, FLOAT16, group)
        scale_at = builder.add(quads, builder.shl(number, INT64(1)))  # see `scale_index`
        for row, values in enumerate(left.column(scale_at, exact.rows)):
            pointers = (builder.gep(values, [INT64(at)]) for at in (0, 1))
            row_scale, offset = (broadcast(builder, builder.load(pointer), HALF) for pointer in pointers)
            for half, target in enumerate(targets[row]):
                total = builder.sitofp(exact.total(row, half), FLOATS)
                if exact.dot == VNNI:
                    total = builder.fadd(total, offset)  # exactly, since both are below 2 ** 24
                scale, before = builder.fmul(column_scales[half], row_scale), builder.load(target, align=4)
                builder.store(call(builder, f"llvm.fma.v{HALF}f32", FLOATS, total, scale, before), target, align=4)
