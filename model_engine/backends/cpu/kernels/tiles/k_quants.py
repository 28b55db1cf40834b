"""The inner loop of a matmul with GGUF's K-quants, using the file's own codes and scales.

A block is 256 features of one column, in groups of 32, or of 16 in Q6_K. A weight is `step * scale * code`, where the
block has the step in float16 and the group has a small whole scale. Q4_K and Q5_K subtract `min_step * min`, and
Q6_K takes 32 off each code. Activations have eight bits and one scale for the block, so the sum of
`scale * code * activation` over a block is an exact integer, whichever instructions compute it. The blocks are then
scaled and added in order, as floats. What is subtracted needs only each group's sum of activations: its offset.

A panel holds one block after another. First come rows with a number for each column: steps, min steps, each group's
scales, and each group's mins. Then each 32 features have rows with four bytes for each column, one for each feature of
a quad. The first four rows hold the low four bits of two quads, and any others the high bits of all eight, or of four.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Rows, Vector, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import FEW_ROWS, HALF, INTS, Q4_K, Q5_K, Q6_K, STREAMS
from model_engine.backends.cpu.kernels.tiles.dots import add_quads, load_quad
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, clear, each_value, halves
from model_engine.backends.cpu.kernels.vectors import (
    INT64,
    LANES,
    advance,
    broadcast,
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
from model_engine.backends.cpu.kernels.workspace import scale_index
from model_engine.backends.cpu.target import HOST_DOTS, PANEL
from model_engine.weights.quantization import BLOCK

_MAX_ROWS = 48  # multiplied at a time, so that their sums stay in the first-level cache
_TOTALS = _MAX_ROWS * PANEL


def block_dtype(bits: int) -> np.dtype[Any]:
    """One block of a panel, as `packing` writes it."""
    steps, codes = (1 if bits == 6 else 2, PANEL), (8, bits, PANEL)
    return np.dtype([("steps", "f2", steps), ("scales", "i1", (16, PANEL)), ("codes", "u4", codes)])


_Q4_K_BYTES, _Q5_K_BYTES, _Q6_K_BYTES = (block_dtype(bits).itemsize for bits in (4, 5, 6))


class KQuantBlockLayout:
    """Where a block's parts begin, in bytes."""

    def __init__(self, encoding: int) -> None:
        self.bits = {Q4_K: 4, Q5_K: 5, Q6_K: 6}[encoding]
        self.groups_in_32 = 2 if encoding == Q6_K else 1
        self.scales = block_dtype(self.bits)["steps"].itemsize
        self.codes = self.scales + block_dtype(self.bits)["scales"].itemsize


@routine
def block_bytes(encoding: int) -> int:
    return _Q4_K_BYTES if encoding == Q4_K else _Q5_K_BYTES if encoding == Q5_K else _Q6_K_BYTES


@routine
def x_scale_at(x: Pointer, encoding: int, depth: int, block: int) -> Pointer:
    """Points to a row of activations' scale for a block, which its offsets follow."""
    return advance(x, scale_index(depth, block, 16 if encoding == Q6_K else 8))


def emit_weights(
    builder: Any, layout: KQuantBlockLayout, block: Any, run: Any, half: int
) -> tuple[list[Any], list[Any]]:
    """Loads a run of 32 features for half of the columns: a vector of codes for each quad, and each group's scales."""

    def at(start: int, step: int, vector: Any) -> Any:
        pointer = builder.gep(block, [builder.add(INT64(start), builder.mul(run, INT64(step)))])
        return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)

    def bit_field(words: Any, source: int, target: int, bits: int) -> Any:
        shift = builder.shl if target > source else builder.lshr
        mask = 0x01010101 * ((1 << bits) - 1 << target)
        return builder.and_(shift(words, INTS([abs(target - source)] * HALF)), INTS([mask] * HALF))

    run_bytes = 4 * PANEL * layout.bits
    rows = [at(layout.codes + 4 * (row * PANEL + half * HALF), run_bytes, INTS) for row in range(layout.bits)]
    quads = [bit_field(rows[quad // 2], quad % 2 * 4, 0, 4) for quad in range(8)]
    if high := layout.bits - 4:
        tops = (bit_field(rows[4 + quad * high // 8], quad * high % 8, 4, high) for quad in range(8))
        quads = [builder.or_(quad, top) for quad, top in zip(quads, tops, strict=True)]
    starts = (layout.scales + group * PANEL + half * HALF for group in range(layout.groups_in_32))
    scales = (at(start, layout.groups_in_32 * PANEL, ir.VectorType(ir.IntType(8), HALF)) for start in starts)
    return quads, [builder.sext(scale, INTS) for scale in scales]


@intrinsic
def _add_run(_: Any, kind: Any, block: Any, run: Any, rows: Any, left: Any, scale: Any, totals: Any) -> Emitter:
    """Adds a run of 32 features to each row's exact sums. `kind` is (dot product, encoding)."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        dots, encodings = cgutils.unpack_tuple(builder, args[0])
        for dot in each_value(builder, dots, HOST_DOTS):
            for encoding in each_value(builder, encodings, (Q4_K, Q5_K, Q6_K)):
                _emit_run(builder, dot, KQuantBlockLayout(encoding), args[1:])

    return types.void(types.UniTuple(types.int64, 2), block, types.int64, types.int64, left, scale, totals), emit


def _emit_run(builder: Any, dot: int, layout: KQuantBlockLayout, args: list[Any]) -> None:
    """The weights stay in registers while the rows pass."""
    block, run, rows, left, scale, totals = args
    left, scale, size = TileOperand(builder, left), TileOperand(builder, scale), 8 // layout.groups_in_32
    weights = [emit_weights(builder, layout, block, run, half) for half in range(2)]
    with cgutils.for_range(builder, rows) as row:
        values = left.row(row.index)
        targets = halves(builder, builder.gep(totals, [builder.mul(row.index, INT64(PANEL))]), INTS)
        sums = [builder.load(target) for target in targets]
        for group in range(layout.groups_in_32):
            exact = [INTS(None)] * 2
            if layout.bits == 6:
                index = builder.add(builder.shl(run, INT64(1)), INT64(1 + group))
                offset = builder.load(builder.gep(scale.row(row.index), [index]))
                exact = [builder.fptosi(broadcast(builder, offset, HALF), INTS)] * 2
            for quad in range(group * size, (group + 1) * size):
                value = load_quad(builder, builder.gep(values, [INT64(quad)]))
                exact = [add_quads(builder, dot, exact[half], weights[half][0][quad], value) for half in range(2)]
            sums = [builder.add(sums[i], builder.mul(exact[i], weights[i][1][group])) for i in range(2)]
        for total, target in zip(sums, targets, strict=True):
            builder.store(total, target)


@routine
def column_factors(encoding: int, block: Pointer, column: int) -> tuple[Vector, tuple[Vector, ...]]:
    """Loads the steps of a vector of columns, and what each group subtracts from their weights."""
    steps = load_halves(advance(block, 2 * column))
    if encoding == Q6_K:
        return steps, (steps, steps, steps, steps, steps, steps, steps, steps)  # unused, but of the same type
    step, mins = load_halves(advance(block, 2 * (PANEL + column))), advance(block, 12 * PANEL + column)

    def of(group: int) -> Vector:
        return step * load_bytes(advance(mins, group * PANEL))

    return steps, (of(0), of(1), of(2), of(3), of(4), of(5), of(6), of(7))


@routine
def add_block(encoding: int, exact: Vector, factors: tuple[Vector, Any], x_scale: Pointer, sums: Pointer) -> None:
    """Scales a vector of one row's exact sums for a block, and adds it to that row's float sums."""
    value = from_integers(exact) * factors[0]
    if encoding != Q6_K:
        for group in range(8):
            value = fma(splat(x_scale[1 + group]), factors[1][group], value)
    store(sums, LANES, fma(value, splat(x_scale[0]), load(sums, LANES, 0)))


@routine
def multiply_blocks(
    kind: tuple[int, int], rows: int, depth: int, x: Rows, panel: Pointer, sums: Rows, ahead: Pointer
) -> None:
    """`sums[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL]`. One stream prefetches a panel's size at `ahead`."""
    encoding, totals, size, parts = kind[1], scratch(_TOTALS), block_bytes(kind[1]), -(-rows // _MAX_ROWS)
    together, lines = (STREAMS, 0) if STREAMS > 1 and rows <= FEW_ROWS else (1, -(-size // (64 * 8 * parts)))
    clear(sums, rows)
    for part in range(parts):
        first = rows * part // parts
        count, left = rows * (part + 1) // parts - first, advance(x[0], first * x[1])
        for start in range(0, depth // BLOCK, together):
            blocks = range(start, min(start + together, depth // BLOCK))
            upcoming = advance(ahead, (part * depth // BLOCK + start) * size // parts)
            clear((totals, PANEL), count * len(blocks))
            for run in range(8):
                upcoming = prefetch_lines(upcoming, lines)
                for number in blocks:
                    codes = advance(left, (number * BLOCK + 32 * run) // 4), x[1]
                    x_scale = x_scale_at(left, encoding, depth, number), x[1]
                    exact = advance(totals, (number - start) * count * PANEL)
                    _add_run(kind, advance(panel, number * size), run, count, codes, x_scale, exact)
            for number in blocks:
                for column in range(0, PANEL, LANES):
                    factors = column_factors(encoding, advance(panel, number * size), column)
                    for row in range(count):
                        total = load(advance(totals, ((number - start) * count + row) * PANEL + column), LANES, 0)
                        scale = x_scale_at(advance(left, row * x[1]), encoding, depth, number)
                        add_block(encoding, total, factors, scale, advance(sums[0], (first + row) * sums[1] + column))
