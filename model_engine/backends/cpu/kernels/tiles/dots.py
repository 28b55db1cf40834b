"""Dot products of small integers, in the instructions of each ISA. All are exact, and so give the same sums.

Operands and sums are vectors of 32-bit lanes. An operand's lane holds a pair of 16-bit integers, or a quad of bytes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from model_engine.backends.cpu.kernels.tiles import BYTES, HALF, INTS, SHORTS
from model_engine.backends.cpu.kernels.vectors import INT32, accumulate, assemble, call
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
    count = vectors[0].type.count
    parts = [*range(count // 2)], [*range(count // 2, count)]
    low, high = (emit(*(shuffled(builder, each, each, part) for each in vectors)) for part in parts)
    return shuffled(builder, low, high, [*range(count)])


def arm_dot(builder: Any, name: str, sums: Any, a: Any, b: Any) -> Any:
    """Emits `sdot` or `smmla`. As assembly they need no knowledge of this CPU in LLVM."""
    template = f".arch_extension {'dotprod' if name == 'sdot' else 'i8mm'}\n{name} $0.4s, $2.16b, $3.16b"
    return _by_register(builder, lambda *parts: assemble(builder, template, "=w,0,w,w", list(parts)), sums, a, b)


def add_pairs(builder: Any, dot: int, sums: Any, a: Any, b: Any) -> Any:
    """Adds the two products in each lane. Only x86 gains by this over floats."""
    if dot == VNNI:
        return _vnni(builder, "vpdpwssd", sums, a, b)
    products = _x86(builder, "madd", INTS, builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS))
    return builder.bitcast(builder.add(builder.bitcast(sums, INTS), products), sums.type)


def add_quads(builder: Any, dot: int, sums: Any, weights: Any, values: Any) -> Any:
    """Adds the four products in each lane. The values are signed, and so are the weights on Arm but not on x86.

    Without VNNI, x86 adds two products in 16 bits, which holds for weights up to 128.
    """
    if dot == VNNI:
        return _vnni(builder, "vpdpbusd", sums, weights, values)
    if dot != PLAIN:
        return arm_dot(builder, "sdot", sums, weights, values)
    weights, values = builder.bitcast(weights, BYTES), builder.bitcast(values, BYTES)
    if INSTRUCTION_SET != "neon":
        pairs = _x86(builder, "maddubs", SHORTS, weights, values)
        return builder.add(sums, _x86(builder, "madd", INTS, pairs, SHORTS([1] * 2 * HALF)))

    def neighbours_added(terms: Any) -> Any:
        return builder.add(*(shuffled(builder, terms, terms, [*range(at, terms.type.count, 2)]) for at in (0, 1)))

    products = builder.mul(*(builder.sext(each, ir.VectorType(SHORTS.element, 4 * HALF)) for each in (weights, values)))
    return builder.add(sums, neighbours_added(builder.sext(neighbours_added(products), ir.VectorType(INT32, 2 * HALF))))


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
