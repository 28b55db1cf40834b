"""The inner loop of a product with GGUF's K-quants, with the file's own codes and scales.

A block is 256 features of one column, in groups of 32, or of 16 in Q6_K. A weight is `step * scale * code`, where the
block has the step in float16 and the group has a small whole scale. Q4_K and Q5_K take `min_step * min` off that, and
Q6_K takes 32 off each code. Activations have eight bits and one scale for the block, so the sum of
`scale * code * activation` over a block is an exact integer, whichever instructions compute it. The blocks are then
scaled and added in order, as floats. What is taken off needs only each group's sum of activations: its offset.

A panel holds one block after another. First come rows with a number for each column: steps, min steps, each group's
scales, and each group's mins. Then each 32 features have rows with four bytes for each column, one for each feature of
a quad. The first four rows hold the low four bits of two quads, and any others the high bits of all eight, or of four.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, Vector, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles.floats import HALF, INTS, Q4_K, Q5_K, Q6_K, TileOperand, halves
from model_engine.backends.cpu.kernels.vectors import (
    INT32,
    INT64,
    LANES,
    accumulate,
    advance,
    broadcast,
    call,
    fma,
    from_integers,
    load,
    load_bytes,
    load_halves,
    prefetch_lines,
    scratch,
    splat,
    store,
)
from model_engine.backends.cpu.target import INSTRUCTION_SET, PANEL
from model_engine.weights.quantization import BLOCK

MOST_ROWS = 48  # at a time, so that their sums stay in the first-level cache
_TOTALS = MOST_ROWS * PANEL
_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 4 * HALF), ir.VectorType(ir.IntType(16), 2 * HALF)
_MULTIPLY_ADDS = {
    "avx2": ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    "avx512": ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


class BlockLayout:
    """Where a block's parts begin, in bytes."""

    def __init__(self, encoding: int) -> None:
        self.bits = {Q4_K: 4, Q5_K: 5, Q6_K: 6}[encoding]
        self.groups_in_32 = 2 if encoding == Q6_K else 1
        self.scales = PANEL * (2 if encoding == Q6_K else 4)
        self.codes = self.scales + 16 * PANEL


@routine
def block_bytes(encoding: int) -> int:
    return PANEL * (148 if encoding == Q4_K else 180 if encoding == Q5_K else 210)


@routine
def notes_of(x: Pointer, encoding: int, depth: int, block: int) -> Pointer:
    """A row's scale for a block, and then its offsets, as `rounding.quantize` leaves them."""
    return advance(x, depth // 4 + block * (17 if encoding == Q6_K else 9))


def emit_weights(builder: Any, layout: BlockLayout, block: Any, run: Any, half: int) -> tuple[list[Any], list[Any]]:
    """For a run of 32 features and half of the columns: a vector of codes for each quad, and each group's scales."""

    def at(start: int, step: int, vector: Any) -> Any:
        place = builder.gep(block, [builder.add(INT64(start), builder.mul(run, INT64(step)))])
        return builder.load(builder.bitcast(place, vector.as_pointer()), align=1)

    def moved(words: Any, source: int, target: int, bits: int) -> Any:
        shift = builder.shl if target > source else builder.lshr
        mask = 0x01010101 * ((1 << bits) - 1 << target)
        return builder.and_(shift(words, INTS([abs(target - source)] * HALF)), INTS([mask] * HALF))

    rows = [
        at(layout.codes + 4 * (row * PANEL + half * HALF), 4 * PANEL * layout.bits, INTS) for row in range(layout.bits)
    ]
    quads = [moved(rows[quad // 2], quad % 2 * 4, 0, 4) for quad in range(8)]
    if high := layout.bits - 4:
        tops = (moved(rows[4 + quad * high // 8], quad * high % 8, 4, high) for quad in range(8))
        quads = [builder.or_(quad, top) for quad, top in zip(quads, tops, strict=True)]
    starts = (layout.scales + group * PANEL + half * HALF for group in range(layout.groups_in_32))
    scales = (at(start, layout.groups_in_32 * PANEL, ir.VectorType(ir.IntType(8), HALF)) for start in starts)
    return quads, [builder.sext(scale, INTS) for scale in scales]


def _dot(builder: Any, vnni: bool, total: Any, codes: Any, values: Any) -> Any:
    """Adds the four products in each lane. Codes are below 64, so no pair of them overflows 16 bits."""
    if vnni:
        return accumulate(builder, "vpdpbusd", total, codes, values)
    codes, values = builder.bitcast(codes, _BYTES), builder.bitcast(values, _BYTES)
    if names := _MULTIPLY_ADDS.get(INSTRUCTION_SET or ""):
        pairs = call(builder, names[0], _SHORTS, codes, values)
        return builder.add(total, call(builder, names[1], INTS, pairs, _SHORTS([1] * 2 * HALF)))
    products = builder.mul(*(builder.sext(each, ir.VectorType(INT32, 4 * HALF)) for each in (codes, values)))
    for lane in range(4):
        total = builder.add(total, builder.shuffle_vector(products, products, INTS([*range(lane, 4 * HALF, 4)])))
    return total


def _adding_run(vnni: bool) -> Any:
    @intrinsic
    def add_run(_: Any, encoding: Any, block: Any, run: Any, rows: Any, left: Any, notes: Any, totals: Any) -> Emitter:
        """Adds a run of 32 features to each row's exact sums. The weights stay in registers while the rows pass."""

        def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
            layout, (_, block, run, rows, _, _, totals) = BlockLayout(encoding.literal_value), args
            left, notes, size = TileOperand(builder, args[4]), TileOperand(builder, args[5]), 8 // layout.groups_in_32
            weights = [emit_weights(builder, layout, block, run, half) for half in range(2)]
            with cgutils.for_range(builder, rows) as row:
                values = builder.bitcast(left.row(row.index), INT32.as_pointer())
                homes = halves(builder, builder.gep(totals, [builder.mul(row.index, INT64(PANEL))]), INTS)
                sums = [builder.load(home) for home in homes]
                for group in range(layout.groups_in_32):
                    exact = [INTS(None)] * 2
                    if layout.bits == 6:
                        index = builder.add(builder.shl(run, INT64(1)), INT64(1 + group))
                        offset = builder.load(builder.gep(notes.row(row.index), [index]))
                        exact = [builder.fptosi(broadcast(builder, offset, HALF), INTS)] * 2
                    for quad in range(group * size, (group + 1) * size):
                        value = broadcast(builder, builder.load(builder.gep(values, [INT64(quad)])), HALF)
                        exact = [_dot(builder, vnni, exact[half], weights[half][0][quad], value) for half in range(2)]
                    sums = [
                        builder.add(sums[half], builder.mul(exact[half], weights[half][1][group])) for half in range(2)
                    ]
                for total, home in zip(sums, homes, strict=True):
                    builder.store(total, home)

        return types.void(encoding, block, types.int64, types.int64, left, notes, totals), emit

    return add_run


@routine
def column_factors(encoding: int, block: Pointer, column: int) -> tuple[Vector, tuple[Vector, ...]]:
    """A vector of columns' steps, and what each group takes off their weights."""
    steps = load_halves(advance(block, 2 * column))
    if encoding == Q6_K:
        return steps, (steps, steps, steps, steps, steps, steps, steps, steps)  # of no use
    step, mins = load_halves(advance(block, 2 * (PANEL + column))), advance(block, 12 * PANEL + column)

    def of(group: int) -> Vector:
        return step * load_bytes(advance(mins, group * PANEL))

    return steps, (of(0), of(1), of(2), of(3), of(4), of(5), of(6), of(7))


@routine
def add_block(encoding: int, exact: Vector, factors: tuple[Vector, Any], notes: Pointer, sums: Pointer) -> None:
    """For a vector of one row's sums."""
    value = from_integers(exact) * factors[0]
    if encoding != Q6_K:
        for group in range(8):
            value = fma(splat(notes[1 + group]), factors[1][group], value)
    store(sums, LANES, fma(value, splat(notes[0]), load(sums, LANES, 0)))


@routine
def clear(sums: Rows, rows: int) -> None:
    for row in range(rows):
        for column in range(0, PANEL, LANES):
            store(advance(sums[0], row * sums[1] + column), LANES, splat(0))


def multiplier(*, vnni: bool) -> Any:
    add_run = _adding_run(vnni)

    @routine
    def multiply_blocks(
        encoding: int, rows: int, depth: int, x: Rows, panel: Pointer, sums: Rows, ahead: Pointer
    ) -> None:
        """`sums[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL]`. It prefetches a panel's size from `ahead`."""
        totals, size, parts = scratch(_TOTALS), block_bytes(encoding), -(-rows // MOST_ROWS)
        lines = -(-size // (64 * 8 * parts))
        clear(sums, rows)
        for part in range(parts):
            first = rows * part // parts
            count, left = rows * (part + 1) // parts - first, advance(x[0], first * x[1])
            for number in range(depth // BLOCK):
                block, notes = advance(panel, number * size), notes_of(left, encoding, depth, number)
                upcoming = advance(ahead, (part * depth // BLOCK + number) * size // parts)
                clear((totals, PANEL), count)
                for run in range(8):
                    upcoming = prefetch_lines(upcoming, lines)
                    codes = advance(left, (number * BLOCK + 32 * run) // 4), x[1]
                    if encoding == Q4_K:
                        add_run(Q4_K, block, run, count, codes, (notes, x[1]), totals)
                    elif encoding == Q5_K:
                        add_run(Q5_K, block, run, count, codes, (notes, x[1]), totals)
                    else:
                        add_run(Q6_K, block, run, count, codes, (notes, x[1]), totals)
                for column in range(0, PANEL, LANES):
                    factors = column_factors(encoding, block, column)
                    for row in range(count):
                        exact = load(advance(totals, row * PANEL + column), LANES, 0)
                        own = advance(sums[0], (first + row) * sums[1] + column)
                        add_block(encoding, exact, factors, advance(notes, row * x[1]), own)

    return multiply_blocks
