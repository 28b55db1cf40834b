"""The inner loop of every matmul in floats, attention's two included.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. Each sum is one chain of
fused multiply-adds in the order of the shared dimension, and no chain touches another. That is why a
row gets the same bits whatever the tile's shape and whichever rows share it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Rows, intrinsic, routine
from model_engine.backends.cpu.kernels.tiles import BFLOAT16, FLOAT16, FLOAT32, FLOATS, HALF, INT8, INTS
from model_engine.backends.cpu.kernels.vectors import (
    INT64,
    LANES,
    advance,
    assemble,
    broadcast,
    call,
    emit_prefetch,
    splat,
    store,
)
from model_engine.backends.cpu.target import INSTRUCTION_SET, PANEL, TILE_ROWS

_BYTES = ir.IntType(8).as_pointer()
_ROWS_PER_BASE = 6


def _float_tile(*encodings: int) -> Callable[..., None]:
    """Defines `sums[rows, PANEL] = left[rows, depth] @ right[depth, PANEL]`, or `+=` with `resume`.

    `shape` is (rows, depth). Each matrix is a pair of a pointer and the distance between its rows, in
    that pointer's elements. `ahead` is such a pair too, for memory that a later call will read: each
    step of the loop prefetches one of its rows.
    """

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        def fused(total: Any, a: Any, b: Any) -> Any:
            return call(builder, f"llvm.fma.v{HALF}f32", FLOATS, a, b, total)

        rows, depth = cgutils.unpack_tuple(builder, args[1])
        operands = [TileOperand(builder, args[index]) for index in (2, 3, 4, 6)]
        for encoding in each_value(builder, args[0], encodings):
            for count in each_value(builder, rows, range(1, TILE_ROWS + 1)):
                emit_tile(builder, encoding, count, depth, args[5], operands, fused)

    def define(_: Any, encoding: Any, shape: Any, left: Any, right: Any, sums: Any, resume: Any, ahead: Any) -> Emitter:
        return types.void(types.int64, types.UniTuple(types.int64, 2), left, right, sums, types.boolean, ahead), emit

    return intrinsic(define)


multiply_tile, multiply_kv_tile = _float_tile(BFLOAT16, FLOAT16, FLOAT32), _float_tile(FLOAT16, INT8)


@routine
def clear(sums: Rows, rows: int) -> None:
    for row in range(rows):
        for column in range(0, PANEL, LANES):
            store(advance(sums[0], row * sums[1] + column), LANES, splat(0))


def each_value(builder: Any, value: Any, choices: Iterable[int]) -> Iterator[int]:
    """Emits a switch on the value, and yields each choice so that the caller can emit the code for that case."""
    done = builder.append_basic_block()
    cases = builder.switch(value, done)
    for choice in choices:
        block = builder.append_basic_block()
        cases.add_case(choice, block)
        builder.position_at_end(block)
        yield choice
        builder.branch(done)
    builder.position_at_end(done)


class TileOperand:
    def __init__(self, builder: Any, pair: Any) -> None:
        self._builder = builder
        self._start, self._stride = cgutils.unpack_tuple(builder, pair)

    def row(self, index: Any) -> Any:
        return self._builder.gep(self._start, [self._builder.mul(index, self._stride)])

    def column(self, index: Any, rows: int) -> list[Any]:
        """Pointers to that element of each row.

        They are offsets from a few bases that LLVM cannot see through. It would step a pointer for each row, and those
        additions take turns on the ports that multiply.
        """
        builder, firsts = self._builder, range(0, rows, _ROWS_PER_BASE)
        bases = [assemble(builder, "", "=r,0", [builder.gep(self.row(INT64(first)), [index])]) for first in firsts]
        offsets = [builder.mul(INT64(row), self._stride) for row in range(_ROWS_PER_BASE)]
        return [builder.gep(base, [offset]) for base in bases for offset in offsets][:rows]

    def prefetch(self, index: Any, lines: int = 1) -> None:
        row = self._builder.bitcast(self.row(index), _BYTES)
        for line in range(lines):
            emit_prefetch(self._builder, self._builder.gep(row, [INT64(64 * line)]))


def halves(builder: Any, row: Any, vector: Any) -> list[Any]:
    """Pointers to the two vectors that make up a row."""
    first = builder.bitcast(row, vector.as_pointer())
    return [first, builder.gep(first, [INT64(1)], source_etype=vector)]


def widen(builder: Any, encoding: int, row: Any) -> list[Any]:
    if encoding == BFLOAT16:  # each 32 bits hold the top halves of two floats
        pairs = builder.load(builder.bitcast(row, INTS.as_pointer()), align=1)
        bits = builder.shl(pairs, INTS([16] * HALF)), builder.and_(pairs, INTS([-(1 << 16)] * HALF))
        return [builder.bitcast(half, FLOATS) for half in bits]
    if encoding == FLOAT16:
        stored = halves(builder, row, ir.VectorType(ir.HalfType(), HALF))
        return [builder.fpext(builder.load(half, align=1), FLOATS) for half in stored]
    if encoding == INT8:
        stored = halves(builder, row, ir.VectorType(ir.IntType(8), HALF))
        return [builder.sitofp(builder.load(half, align=1), FLOATS) for half in stored]
    return [builder.load(half, align=1) for half in halves(builder, row, FLOATS)]


def barrier(builder: Any, registers: list[Any]) -> None:
    """A compiler barrier that keeps later loads behind these sums. LLVM would load all rows first, and spill."""
    for register in registers if INSTRUCTION_SET != "neon" else []:
        value = builder.load(register)
        signature = ir.FunctionType(value.type, [value.type])
        builder.store(builder.asm(signature, "", "=v,0,~{memory}", [value], side_effect=True), register)


def _in_register(builder: Any, value: Any) -> Any:
    """NEON multiplies by one lane for free, but LLVM would merge the load and the broadcast into a slower `ld1r`."""
    return assemble(builder, "", "=w,0", [value]) if INSTRUCTION_SET == "neon" else value


def emit_tile(
    builder: Any,
    encoding: int,
    rows: int,
    depth: Any,
    resume: Any,
    operands: list[TileOperand],
    add: Callable[..., Any],
    streams: int = 1,
) -> None:
    """Emits the loop for one encoding and number of rows. `add(total, a, b)` emits one multiply-add.

    With several `streams`, it takes that many equal parts of the depth in turn, and prefetches nothing.
    """
    left, right, sums, ahead = operands
    targets = [target for row in range(rows) for target in halves(builder, sums.row(INT64(row)), FLOATS)]
    registers = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in targets]
    with builder.if_then(resume):
        for target, register in zip(targets, registers, strict=True):
            builder.store(builder.load(target, align=4), register)

    with cgutils.for_range(builder, depth) as step:
        start = builder.mul(builder.urem(step.index, INT64(streams)), builder.udiv(depth, INT64(streams)))
        at = builder.add(start, builder.udiv(step.index, INT64(streams)))
        if streams == 1:
            ahead.prefetch(at)
        weights = widen(builder, encoding, right.row(at))
        for row, values in enumerate(left.column(at, rows)):
            value = broadcast(builder, _in_register(builder, builder.load(values)), HALF)
            for register, weight in zip(registers[2 * row : 2 * row + 2], weights, strict=True):
                builder.store(add(builder.load(register), value, weight), register)
            barrier(builder, registers[2 * row : 2 * row + 2])

    for target, register in zip(targets, registers, strict=True):
        builder.store(builder.load(register), target, align=4)
