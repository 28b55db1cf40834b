"""Pointers and vectors of sixteen floats, for use inside kernels.

The width is the same on every host, and LLVM splits a vector over as many registers as it takes. So a
sum that is kept lane by lane runs in the same order everywhere. Loads and stores take the number of
values that remain, so a kernel needs no separate loop for a tail.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, Vector, intrinsic, routine

binding.initialize_native_asmparser()

LANES = 16
INT32, INT64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
_LARGEST_HALF = 65504.0
_ROUNDER = 1.5 * 2.0**23  # adding it rounds a float32 to a whole number, which lands in the lowest bits


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("Vector")
extending.register_model(_VectorType)(lambda models, kind: extending.models.PrimitiveModel(models, kind, _FLOATS))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def assemble(builder: Any, template: str, constraints: str, vectors: list[Any]) -> Any:
    """Emits inline assembly whose result has the type of its first operand."""
    signature = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
    result = builder.asm(signature, template, constraints, vectors, side_effect=False)
    result.attributes.add("readnone")
    return result


def accumulate(builder: Any, name: str, sums: Any, a: Any, b: Any) -> Any:
    """Emits the x86 dot-product instruction `name`, which adds the products of `a` and `b` to `sums`."""
    return assemble(builder, f"{name} $3, $2, $0", "=v,0,v,v", [sums, a, b])


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))


# Pointers, which unlike array views cost no reference counting.


@intrinsic
def address(_: Any, array: Any, offset: Any) -> Emitter:
    """A pointer to an element of a contiguous array. It does not keep the array alive."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


@intrinsic
def advance(_: Any, pointer: Any, offset: Any) -> Emitter:
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def aligned(_: Any, array: Any) -> Emitter:
    """A pointer to the first cache line that begins in an array. It does not keep the array alive."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        start = context.make_array(array)(context, builder, args[0]).data
        return cgutils.pointer_add(builder, start, builder.and_(builder.neg(builder.ptrtoint(start, INT64)), INT64(63)))

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def pointer_to(_: Any, pointer: Any, kind: Any) -> Emitter:
    """The same address, as a pointer to numbers of that NumPy type."""
    result = types.CPointer(kind.instance_type)
    return result(pointer, kind), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


def emit_prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(2), INT32(1))  # read, into L2, data


@intrinsic
def prefetch(_: Any, pointer: Any) -> Emitter:
    return types.void(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])


@routine
def prefetch_lines(start: Pointer, count: int) -> Pointer:
    """Prefetches `count` cache lines from a pointer to bytes, and returns a pointer to their end."""
    for line in range(count):
        prefetch(advance(start, 64 * line))
    return advance(start, 64 * count)


@intrinsic
def scratch(_: Any, count: Any) -> Emitter:
    """Allocates a constant number of floats on the caller's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        memory = cgutils.alloca_once(builder, _FLOATS, -(-count.literal_value // LANES))
        return builder.bitcast(memory, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(count), emit


# Loads and stores.


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, INT32)))


@intrinsic
def splat(_: Any, value: Any) -> Emitter:
    return _vector(types.float32), lambda _, builder, __, args: broadcast(builder, args[0])


@intrinsic
def load(_: Any, pointer: Any, remaining: Any, padding: Any) -> Emitter:
    """Loads up to `remaining` values, with `padding` in the lanes past the last of them."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        source, result = builder.bitcast(args[0], _FLOATS.as_pointer()), cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", args[1], INT64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=4), result)
            with part:
                mask, rest = _first_lanes(builder, args[1]), broadcast(builder, args[2])
                loaded = call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, source, INT32(4), mask, rest)
                builder.store(loaded, result)
        return builder.load(result)

    return _vector(pointer, types.int64, types.float32), emit


@intrinsic
def load_halves(_: Any, pointer: Any) -> Emitter:
    """Loads a whole vector from float16."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        source = builder.bitcast(args[0], ir.VectorType(ir.HalfType(), LANES).as_pointer())
        return builder.fpext(builder.load(source, align=2), _FLOATS)

    return _vector(pointer), emit


@intrinsic
def load_bytes(_: Any, pointer: Any) -> Emitter:
    """Loads a whole vector from signed bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        source = builder.bitcast(args[0], ir.VectorType(ir.IntType(8), LANES).as_pointer())
        return builder.sitofp(builder.load(source, align=1), _FLOATS)

    return _vector(pointer), emit


@intrinsic
def store(_: Any, pointer: Any, remaining: Any, vector: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        target = builder.bitcast(args[0], _FLOATS.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", args[1], INT64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(args[2], target, align=4)
            with part:
                mask = _first_lanes(builder, args[1])
                call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), args[2], target, INT32(4), mask)

    return types.void(pointer, types.int64, _vector), emit


@intrinsic
def store_halves(_: Any, pointer: Any, vector: Any) -> Emitter:
    """Stores a whole vector as float16. A value beyond its range becomes the largest that fits, and NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        target, vector = args
        for relation, bound in ((">", _FLOATS([_LARGEST_HALF] * LANES)), ("<", _FLOATS([-_LARGEST_HALF] * LANES))):
            vector = builder.select(builder.fcmp_ordered(relation, vector, bound), bound, vector)
        halves = builder.fptrunc(vector, ir.VectorType(ir.HalfType(), LANES))
        builder.store(halves, builder.bitcast(target, halves.type.as_pointer()), align=2)

    return types.void(pointer, _vector), emit


@intrinsic
def store_rounded(_: Any, pointer: Any, vector: Any, bits: Any) -> Emitter:
    """Stores a whole vector, rounded to integers of a constant number of bits."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        whole = builder.bitcast(builder.fadd(args[1], _FLOATS([_ROUNDER] * LANES)), _INTS)
        narrow = builder.trunc(whole, ir.VectorType(ir.IntType(bits.literal_value), LANES))
        builder.store(narrow, builder.bitcast(args[0], narrow.type.as_pointer()), align=1)

    return types.void(pointer, _vector, bits), emit


# Arithmetic.


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    extending.type_callable(function)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    extending.lower_builtin(function, _VectorType, _VectorType)(
        lambda _, builder, __, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Emitter:
    """`a * b + c`, rounded once."""
    return _vector(a, b, c), lambda _, builder, __, args: call(builder, "llvm.fma.v16f32", _FLOATS, *args)


@intrinsic
def from_integers(_: Any, vector: Any) -> Emitter:
    """Converts a vector whose bits are those of 32-bit integers to floats."""
    return _vector(vector), lambda _, builder, __, args: builder.sitofp(builder.bitcast(args[0], _INTS), _FLOATS)


@routine
def rounded(x: Vector) -> Vector:
    """Rounds to the nearest whole numbers, which must be below 2 ** 22."""
    return x + splat(_ROUNDER) - splat(_ROUNDER)


@intrinsic
def if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Emitter:
    """Lane by lane, `then if a > b else otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return _vector(a, b, then, otherwise), emit


@intrinsic
def hadamard(_: Any, vector: Any) -> Emitter:
    """Multiplies the vector by the 16 by 16 Hadamard matrix of Sylvester's construction."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        vector = args[0]
        for distance in (1, 2, 4, 8):
            partners = builder.shuffle_vector(vector, vector, _INTS([lane ^ distance for lane in range(LANES)]))
            signs = _FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            vector = call(builder, "llvm.fma.v16f32", _FLOATS, vector, signs, partners)
        return vector

    return _vector(_vector), emit


def _fold(combine: Callable[[Any, Any, Any], Any]) -> Emitter:
    """Combines a vector's two halves, then the halves of the result, down to one value."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        vector = args[0]
        for distance in (8, 4, 2, 1):
            partners = builder.shuffle_vector(vector, vector, _INTS([lane ^ distance for lane in range(LANES)]))
            vector = combine(builder, vector, partners)
        return builder.extract_element(vector, INT32(0))

    return types.float32(_vector), emit


@intrinsic
def lane_sum(_: Any, vector: Any) -> Emitter:
    return _fold(lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def lane_max(_: Any, vector: Any) -> Emitter:
    return _fold(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@routine
def largest(values: Pointer, count: int) -> np.float32:
    """The largest value that is not NaN."""
    best = splat(-math.inf)
    for at in range(0, count, LANES):
        vector = load(advance(values, at), count - at, -math.inf)
        best = if_above(vector, best, vector, best)
    return np.float32(lane_max(best))


@routine
def sum_of_squares(values: Pointer, count: int) -> np.float32:
    squares = splat(0)
    for at in range(0, count, LANES):
        vector = load(advance(values, at), count - at, 0)
        squares = fma(vector, vector, squares)
    return np.float32(lane_sum(squares))


@routine
def copy_scaled(source: Pointer, factor: float, target: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store(advance(target, at), count - at, load(advance(source, at), count - at, 0) * splat(factor))


# exp(x) = 2^n * exp(r), where n is the whole number nearest to x / ln 2 and so |r| <= ln 2 / 2.

_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(n) for n in range(6, -1, -1))
_POWER_TAYLOR = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))
# Smaller results are zero. They could not change a sum, and their products would be subnormal and slow.
_SMALLEST_EXPONENT, _SMALLEST_POWER, _LARGEST_EXPONENT = -64.0, -90.0, 88.0


@intrinsic
def _two_to_the(_: Any, shifted: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        biased = builder.add(builder.bitcast(args[0], _INTS), _INTS([127] * LANES))
        return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)

    return _vector(shifted), emit


@routine
def exp(x: Vector) -> Vector:
    x = if_above(x, splat(_LARGEST_EXPONENT), splat(_LARGEST_EXPONENT), x)
    shifted = fma(x, splat(1 / math.log(2)), splat(_ROUNDER))
    n = shifted - splat(_ROUNDER)
    r = fma(n, splat(-_LN2_LOW), fma(n, splat(-_LN2_HIGH), x))
    series = splat(0)
    for coefficient in _TAYLOR:
        series = fma(series, r, splat(coefficient))
    return if_above(splat(_SMALLEST_EXPONENT), x, splat(0), series * _two_to_the(shifted))


@routine
def exp2(x: Vector) -> Vector:
    """`2 ** x`, for `x` up to zero."""
    shifted = x + splat(_ROUNDER)
    r, series = x - (shifted - splat(_ROUNDER)), splat(_POWER_TAYLOR[0])
    for coefficient in _POWER_TAYLOR[1:]:
        series = fma(series, r, splat(coefficient))
    return if_above(splat(_SMALLEST_POWER), x, splat(0), series * _two_to_the(shifted))
