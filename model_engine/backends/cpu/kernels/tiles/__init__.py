"""The inner loops of a matmul, one for each kind of weight.

With a few rows, memory sets the pace. Intel's cores read a quarter faster from several places in turn, each of which
the hardware prefetcher follows, than from one place with any prefetch instructions. AMD's read a quarter slower so.
Exact sums may be taken in any order, so the loops for integers then read a panel as `STREAMS` streams.
"""

from llvmlite import ir

from model_engine.backends.cpu.target import IS_INTEL, PANEL, TILE_ROWS

# How the weights are packed. Kernels compare these numbers, so their order matters.
BFLOAT16, FLOAT16, FLOAT32, INT16, INT8, INT5, INT4, Q4_K, Q5_K, Q6_K = range(10)

STREAMS = 8 if IS_INTEL else 1
PREFETCH_LEAD_BYTES = 4096
FEW_ROWS = TILE_ROWS // 2 - 1  # fewer than any tile of a matmul that has several

HALF = PANEL // 2  # a row of a panel is two vectors of this many lanes
FLOATS, INTS = ir.VectorType(ir.FloatType(), HALF), ir.VectorType(ir.IntType(32), HALF)
SHORTS, BYTES = ir.VectorType(ir.IntType(16), 2 * HALF), ir.VectorType(ir.IntType(8), 4 * HALF)
