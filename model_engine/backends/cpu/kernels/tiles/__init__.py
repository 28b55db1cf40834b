"""The inner loops of a matmul, one for each kind of weight."""

from llvmlite import ir

from model_engine.backends.cpu.target import PANEL

# How the weights are packed. Kernels compare these numbers, so their order matters.
BFLOAT16, FLOAT16, FLOAT32, INT16, INT8, INT5, INT4, Q4_K, Q5_K, Q6_K = range(10)

HALF = PANEL // 2  # a row of a panel is two vectors of this many lanes
FLOATS, INTS = ir.VectorType(ir.FloatType(), HALF), ir.VectorType(ir.IntType(32), HALF)
SHORTS, BYTES = ir.VectorType(ir.IntType(16), 2 * HALF), ir.VectorType(ir.IntType(8), 4 * HALF)
