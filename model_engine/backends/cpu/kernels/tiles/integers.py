"""The inner loop of a matmul with int8 or int4 weights.

Activations are 16-bit integers, and weights are widened to match, so each instruction multiplies pairs and adds them,
twice the work of a fused multiply-add. A group's sum is exact, whatever the host's instructions. The groups are then
scaled and added in order, as floats. Eight-bit activations pay only with the instructions of `x86.int8`.

A panel holds one group after another, of which the last may be short: its columns' scales in float16, and then for each
pair of features, each column's two codes. In four bits, a 16-bit word holds the same lane of four such vectors.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, intrinsic
from model_engine.backends.cpu.kernels.tiles import FLOAT16, FLOATS, HALF, INT4, INT8, INTS
from model_engine.backends.cpu.kernels.tiles.floats import TileOperand, barrier, each_case, halves, widen
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, broadcast, call
from model_engine.backends.cpu.target import INSTRUCTION_SET, PANEL

_SHORTS = ir.VectorType(ir.IntType(16), PANEL)
_MULTIPLY_PAIRS = {"avx2": "llvm.x86.avx2.pmadd.wd", "avx512": "llvm.x86.avx512.pmaddw.d.512"}


@intrinsic
def multiply_integers(_: Any, encoding: Any, shape: Any, left: Any, right: Any, sums: Any, ahead: Any) -> Emitter:
    """Like `multiply_tile`. `shape` is (rows, pairs of features, pairs in a group), and a row of `right` is a group."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        rows, pairs, group_pairs = cgutils.unpack_tuple(builder, args[1])
        operands = [TileOperand(builder, pair) for pair in args[2:]]
        for encoding, count in each_case(builder, args[0], (INT8, INT4), rows):
            _emit_loop(builder, encoding, count, pairs, group_pairs, *operands)

    return types.void(types.int64, types.UniTuple(types.int64, 3), left, right, sums, ahead), emit


def _codes(builder: Any, encoding: int, codes: Any, step: Any, vector: int) -> Any:
    """Loads one of the four vectors of weights that an iteration needs for its two pairs of features."""
    if encoding == INT8:
        stored = ir.VectorType(ir.IntType(8), PANEL)
        at = builder.gep(codes, [builder.add(builder.mul(step, INT64(4 * PANEL)), INT64(vector * PANEL))])
        return builder.sext(builder.load(builder.bitcast(at, stored.as_pointer()), align=1), _SHORTS)
    at = builder.gep(codes, [builder.mul(step, INT64(2 * PANEL))])
    words = builder.load(builder.bitcast(at, _SHORTS.as_pointer()), align=1)
    return builder.ashr(builder.shl(words, _SHORTS([12 - 4 * vector] * PANEL)), _SHORTS([12] * PANEL))


def _multiply_pairs(builder: Any, a: Any, b: Any) -> Any:
    if name := _MULTIPLY_PAIRS.get(INSTRUCTION_SET or ""):
        return call(builder, name, INTS, a, b)
    products = builder.mul(*(builder.sext(each, ir.VectorType(INT32, PANEL)) for each in (a, b)))
    return builder.add(*(builder.shuffle_vector(products, products, INTS([*range(i, PANEL, 2)])) for i in (0, 1)))


def _emit_loop(builder: Any, encoding: int, rows: int, pairs: Any, group_pairs: Any, *operands: TileOperand) -> None:
    left, right, sums, ahead = operands
    targets = [target for row in range(rows) for target in halves(builder, sums.row(INT64(row)), FLOATS)]
    registers = [cgutils.alloca_once(builder, INTS) for _ in targets]
    left_rows = [builder.bitcast(left.row(INT64(row)), INT32.as_pointer()) for row in range(rows)]
    for target in targets:
        builder.store(FLOATS(None), target, align=4)

    with cgutils.for_range_slice(builder, INT64(0), pairs, group_pairs) as (first, number):
        scales, count = right.row(number), call(builder, "llvm.smin.i64", INT64, group_pairs, builder.sub(pairs, first))
        codes = builder.gep(scales, [INT64(2 * PANEL)])
        for register in registers:
            builder.store(INTS(None), register)
        with cgutils.for_range(builder, builder.lshr(count, INT64(1))) as step:
            for second in range(2):
                pair = builder.add(builder.mul(step.index, INT64(2)), INT64(second))
                pair = builder.add(first, pair)
                ahead.prefetch(pair)
                weights = [_codes(builder, encoding, codes, step.index, 2 * second + half) for half in range(2)]
                for row, values in enumerate(left_rows):
                    value = broadcast(builder, builder.load(builder.gep(values, [pair])), HALF)
                    value = builder.bitcast(value, _SHORTS)
                    for register, weight in zip(registers[2 * row : 2 * row + 2], weights, strict=True):
                        products = _multiply_pairs(builder, value, weight)
                        builder.store(builder.add(builder.load(register), products), register)
                    barrier(builder, registers[2 * row : 2 * row + 2])
        for target, register, scale in zip(targets, registers, widen(builder, FLOAT16, scales) * rows, strict=True):
            exact = builder.sitofp(builder.load(register), FLOATS)
            total = call(builder, f"llvm.fma.v{HALF}f32", FLOATS, exact, scale, builder.load(target, align=4))
            builder.store(total, target, align=4)
