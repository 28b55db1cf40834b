"""Dot products of small integers, in the instructions of each ISA. All are exact, and so give the same sums.

Operands and sums are vectors of 32-bit lanes. An operand's lane holds a pair of 16-bit integers, or a quad of bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from model_engine.backends.cpu.kernels.tiles import BYTES, HALF, INTS, SHORTS
from model_engine.backends.cpu.kernels.vectors import INT32, accumulate, assemble, broadcast, call
from model_engine.backends.cpu.target import INSTRUCTION_SET, PLAIN, VNNI

_X86_NAMES = {
    "avx2": {"madd": "pmadd.wd", "maddubs": "pmadd.ub.sw", "shuffle": "pshuf.b", "sign": "psign.b"},
    "avx512": {"madd": "pmaddw.d.512", "maddubs": "pmaddubs.w.512", "shuffle": "pshuf.b.512"},
}
_NEON_BYTES = ir.VectorType(ir.IntType(8), 16)


def _x86(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    assert INSTRUCTION_SET is not None
    return call(builder, f"llvm.x86.{INSTRUCTION_SET}.{_X86_NAMES[INSTRUCTION_SET][name]}", result, *operands)


def _vnni(builder: Any, name: str, sums: Any, a: Any, b: Any) -> Any:
    """AVX-VNNI has the names of AVX512-VNNI. Without the prefix they would be encoded as AVX-512."""
    return accumulate(builder, name if INSTRUCTION_SET == "avx512" else f"{{vex}} {name}", sums, a, b)


def shuffled(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(lanes))


def _by_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Applies a NEON instruction to each of the two registers that a vector fills."""

    def register(vector: Any, number: int) -> Any:
        lanes = vector.type.count // 2
        return shuffled(builder, vector, vector, [*range(number * lanes, (number + 1) * lanes)])

    low, high = (emit(*(register(vector, number) for vector in vectors)) for number in range(2))
    return shuffled(builder, low, high, [*range(2 * low.type.count)])


def _arm_dot(builder: Any, instruction: str, *operands: Any) -> Any:
    """As assembly, an instruction needs no knowledge of this CPU in LLVM.

    The directive only lets the assembler take it. LLVM 15, in llvmlite 0.44, has no `.arch_extension` for these, and
    heeds an `.arch` only if it names some extension.
    """
    return assemble(builder, f".arch armv8.6-a+simd\n{instruction}", "=w,0,w,w", list(operands))


def smmla(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _by_register(builder, partial(_arm_dot, builder, "smmla $0.4s, $2.16b, $3.16b"), sums, a, b)


def _sdot(builder: Any, sums: Any, weights: Any, values: Any) -> Any:
    """Takes the quad from one lane, which spares the load a broadcast."""
    quad = builder.bitcast(builder.extract_element(values, INT32(0)), ir.FloatType())
    instruction = "sdot $0.4s, $2.16b, $3.4b[0]"
    return _by_register(builder, lambda *parts: _arm_dot(builder, instruction, *parts, quad), sums, weights)


def _neon_dot(builder: Any, sums: Any, weights: Any, values: Any) -> Any:
    """One register of `sdot` in four plain instructions. LLVM takes eleven if it is left to find them."""
    shorts, eight = ir.VectorType(SHORTS.element, 8), [*range(8)]
    repeated = shuffled(builder, values, values, eight)
    parts = (shuffled(builder, weights, weights, [first + lane for lane in eight]) for first in (0, 8))
    products = (call(builder, "llvm.aarch64.neon.smull.v8i16", shorts, part, repeated) for part in parts)
    pairs = call(builder, "llvm.aarch64.neon.addp.v8i16", shorts, *products)
    return builder.add(sums, call(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, pairs))


def add_pairs(builder: Any, dot: int, sums: Any, a: Any, b: Any) -> Any:
    """Adds the two products in each lane. Only x86 gains by this over floats."""
    if dot == VNNI:
        return _vnni(builder, "vpdpwssd", sums, a, b)
    products = _x86(builder, "madd", INTS, builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS))
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), products), sums.type)


def load_quad(builder: Any, pointer: Any) -> Any:
    """Loads four values into every lane, for `add_quads`."""
    return broadcast(builder, builder.load(builder.bitcast(pointer, INT32.as_pointer())), HALF)


def add_quads(builder: Any, dot: int, sums: Any, weights: Any, values: Any) -> Any:
    """Adds the four products in each lane. The values are signed, and so are the weights on Arm but not on x86.

    Every lane of `values` holds the same quad. Without a dot-product instruction two products are added in 16 bits,
    which holds for weights up to 128 in size, since no value is -128.
    """
    if dot == VNNI:
        return _vnni(builder, "vpdpbusd", sums, weights, values)
    if dot != PLAIN:
        return _sdot(builder, sums, weights, values)
    weights, values = builder.bitcast(weights, BYTES), builder.bitcast(values, BYTES)
    if INSTRUCTION_SET != "neon":
        pairs = _x86(builder, "maddubs", SHORTS, weights, values)
        return builder.add(sums, _x86(builder, "madd", INTS, pairs, SHORTS([1] * 2 * HALF)))
    return _by_register(builder, partial(_neon_dot, builder), sums, weights, values)


def add_signed_quads(builder: Any, dot: int, sums: Any, weights: Any, values: Any) -> Any:
    """`add_quads` for signed weights. VNNI takes them plus 128, and leaves it to the caller to make up for that."""
    if dot == VNNI:
        weights = builder.xor(weights, INTS([0x80808080 - (1 << 32)] * HALF))
    elif INSTRUCTION_SET != "neon":  # the weights' signs move to the values, which are never -128
        weights, values = builder.bitcast(weights, BYTES), builder.bitcast(values, BYTES)
        is_negative = builder.icmp_signed("<", weights, BYTES(None))
        if INSTRUCTION_SET == "avx2":
            values = _x86(builder, "sign", BYTES, values, weights)
        else:
            values = builder.select(is_negative, builder.sub(BYTES(None), values), values)
        weights = builder.select(is_negative, builder.sub(BYTES(None), weights), weights)
    return add_quads(builder, dot, sums, weights, values)


def load_table(builder: Any, pointer: Any) -> Any:
    """Loads sixteen bytes for `look_up`."""
    table = builder.load(builder.bitcast(pointer, _NEON_BYTES.as_pointer()), align=1)
    return shuffled(builder, table, table, [*range(16)] * (HALF // 4))


def look_up(builder: Any, table: Any, indices: Any) -> Any:
    if INSTRUCTION_SET != "neon":
        return _x86(builder, "shuffle", BYTES, table, indices)
    name = "llvm.aarch64.neon.tbl1.v16i8"
    return _by_register(builder, lambda *parts: call(builder, name, _NEON_BYTES, *parts), table, indices)
