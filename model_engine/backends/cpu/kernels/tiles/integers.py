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
from model_engine.backends.cpu.kernels.tiles import BYTES, FLOAT16, FLOATS, HALF, INT4, INT5, INT8, INTS
from model_engine.backends.cpu.kernels.tiles.dots import add_signed_quads, load_table, look_up, shuffled, smmla
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, barrier, each_value, halves, widen
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, advance, broadcast, call
from model_engine.backends.cpu.target import HOST_DOTS, PANEL, PLAIN, SMMLA, TILE_ROWS, VNNI

SCALES_BYTES = 2 * PANEL  # the scales that begin each group of a panel
LOOK_UP_ROWS = 4  # for more rows than this, it pays to look the levels up once, with `widen_panel`
_FEWER_ROWS = TILE_ROWS * 2 // 3  # plain products, and the shuffles for `smmla`, leave fewer registers for sums
_BITS = {INT8: 8, INT5: 5, INT4: 4}
_ROW_BYTES = 4 * PANEL


@routine
def group_bytes(encoding: int, group: int) -> int:
    return SCALES_BYTES + group * PANEL * (8 if encoding == INT8 else 5 if encoding == INT5 else 4) // 8


@routine
def multiply_groups(
    kind: tuple[int, int, Pointer], shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Rows
) -> None:
    """`sums[rows, PANEL] = left[rows, depth] @ panel[depth, PANEL]`, while it prefetches `ahead`: (pointer, bytes).

    `kind` is (dot product, encoding, levels), and `shape` is (rows, depth, group).
    """
    rows, depth, group = shape
    tiles = -(-rows // (_FEWER_ROWS if kind[0] in (PLAIN, SMMLA) else TILE_ROWS))
    share = -(-4 * ahead[1] // (depth * tiles))  # for each quad
    for tile in range(tiles):
        row = rows * tile // tiles
        _multiply_tile(
            kind,
            (rows * (tile + 1) // tiles - row, depth // 4, group // 4),
            (advance(left[0], row * left[1]), left[1]),
            (panel, group_bytes(kind[1], group)),
            (advance(sums[0], row * sums[1]), sums[1]),
            (advance(ahead[0], tile * share * depth // 4), share),
        )


@routine
def widen_panel(encoding: int, levels: Pointer, depth: int, group: int, panel: Pointer, wide: Pointer) -> None:
    """Copies a panel of five or four bits into `wide`, as one of eight."""
    for first in range(0, depth, group):
        _widen_group(encoding, levels, min(group, depth - first) // 32, panel, wide)
        panel, wide = advance(panel, group_bytes(encoding, group)), advance(wide, group_bytes(INT8, group))


class _Codes:
    """Loads a panel's weights as bytes, a step at a time: two quads of eight bits, or else a run of eight quads."""

    def __init__(self, builder: Any, encoding: int, levels: Any) -> None:
        self._builder, self.bits = builder, _BITS[encoding]
        self.step_quads = 2 if encoding == INT8 else 8
        starts = range(0, 0 if encoding == INT8 else 1 << self.bits, 16)
        self._tables = [load_table(builder, builder.gep(levels, [INT64(start)])) for start in starts]

    def quad(self, group: Any, step: Any, quad: int) -> list[Any]:
        """A vector for each half of the columns."""
        builder, step_bytes = self._builder, self.step_quads * _ROW_BYTES * self.bits // 8
        start = builder.gep(group, [builder.add(builder.mul(step, INT64(step_bytes)), INT64(SCALES_BYTES))])

        def load(row: int, half: int) -> Any:
            return builder.load(halves(builder, builder.gep(start, [INT64(row * _ROW_BYTES)]), INTS)[half], align=1)

        def levels(half: int) -> Any:
            low = builder.and_(
                builder.lshr(load(quad // 2, half), INTS([quad % 2 * 4] * HALF)), INTS([0x0F0F0F0F] * HALF)
            )
            first, *second = (look_up(builder, table, builder.bitcast(low, BYTES)) for table in self._tables)
            if second:
                high = builder.and_(builder.bitcast(load(4, half), BYTES), BYTES([1 << quad] * 4 * HALF))
                first = builder.select(builder.icmp_unsigned("==", high, BYTES(None)), first, second[0])
            return builder.bitcast(first, INTS)

        return [levels(half) if self._tables else load(quad, half) for half in range(2)]


@intrinsic
def _widen_group(_: Any, encoding: Any, levels: Any, runs: Any, group: Any, wide: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        _, levels, runs, group, wide = args
        cgutils.raw_memcpy(builder, wide, group, INT64(SCALES_BYTES), 1)
        for encoding in each_value(builder, args[0], (INT5, INT4)):
            codes = _Codes(builder, encoding, levels)
            with cgutils.for_range(builder, runs) as run:
                rows = builder.gep(wide, [builder.mul(run.index, INT64(8 * _ROW_BYTES))])
                for quad, weights in enumerate([codes.quad(group, run.index, quad) for quad in range(8)]):
                    row = builder.gep(rows, [INT64(SCALES_BYTES + quad * _ROW_BYTES)])
                    for weight, target in zip(weights, halves(builder, row, INTS), strict=True):
                        builder.store(weight, target, align=1)

    return types.void(types.int64, levels, types.int64, group, wide), emit


@intrinsic
def _multiply_tile(_: Any, kind: Any, shape: Any, left: Any, right: Any, sums: Any, ahead: Any) -> Emitter:
    """`shape` is (rows, quads, quads in a group), and a row of `right` is a group."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        (dot, encoding, levels), (rows, *quads) = (cgutils.unpack_tuple(builder, each) for each in args[:2])
        operands = [TileOperand(builder, pair) for pair in args[2:]]
        for each_dot in each_value(builder, dot, HOST_DOTS):
            for each_encoding in each_value(builder, encoding, _BITS):
                most = _FEWER_ROWS if each_dot in (PLAIN, SMMLA) else TILE_ROWS
                most = most if each_encoding == INT8 else LOOK_UP_ROWS
                for count in each_value(builder, rows, range(1, most + 1)):
                    codes = _Codes(builder, each_encoding, levels)
                    _emit_tile(builder, _ExactSums(builder, each_dot, count), codes, quads, operands)

    return types.void(kind, types.UniTuple(types.int64, 3), left, right, sums, ahead), emit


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
            values = broadcast(builder, builder.load(builder.bitcast(quad, INT32.as_pointer())), HALF)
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


def _emit_tile(builder: Any, exact: _ExactSums, codes: _Codes, sizes: list[Any], operands: list[TileOperand]) -> None:
    (quads, group_quads), (left, right, sums, ahead) = sizes, operands
    targets = [halves(builder, sums.row(INT64(row)), FLOATS) for row in range(exact.rows)]
    left_rows = [left.row(INT64(row)) for row in range(exact.rows)]
    for target in (target for row in targets for target in row):
        builder.store(FLOATS(None), target, align=4)

    with cgutils.for_range_slice(builder, INT64(0), quads, group_quads) as (first, number):
        group, count = right.row(number), call(builder, "llvm.smin.i64", INT64, group_quads, builder.sub(quads, first))
        exact.clear()
        with cgutils.for_range(builder, builder.udiv(count, INT64(codes.step_quads))) as step:
            start, loaded = builder.add(first, builder.mul(step.index, INT64(codes.step_quads))), []
            for quad in range(codes.step_quads):
                at = builder.add(start, INT64(quad))
                ahead.prefetch(at, lines=-(-_ROW_BYTES * codes.bits // 512))
                loaded.append((codes.quad(group, step.index, quad), [builder.gep(row, [at]) for row in left_rows]))
                exact.add_quad(*loaded[quad])
                if quad % 2:
                    exact.add_two_quads(loaded[quad - 1][0], loaded[quad][0], loaded[quad - 1][1])
        column_scales = widen(builder, FLOAT16, group)
        scale_at = builder.add(quads, builder.shl(number, INT64(1)))  # see `scale_index`
        for row, values in enumerate(left_rows):
            pointers = (builder.gep(values, [builder.add(scale_at, INT64(at))]) for at in (0, 1))
            row_scale, offset = (broadcast(builder, builder.load(pointer), HALF) for pointer in pointers)
            for half, target in enumerate(targets[row]):
                total = builder.sitofp(exact.total(row, half), FLOATS)
                if exact.dot == VNNI:
                    total = builder.fadd(total, offset)  # exactly, since both are below 2 ** 24
                scale, before = builder.fmul(column_scales[half], row_scale), builder.load(target, align=4)
                builder.store(call(builder, f"llvm.fma.v{HALF}f32", FLOATS, total, scale, before), target, align=4)
