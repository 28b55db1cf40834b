"""The experts' matmul, on rows that are sorted by expert.

A program has one expert and a tile of its columns, and loops over that expert's rows. So an expert that no row chose
is never read, and the grid does not depend on the routing, which lets a graph record it. A tile has one shape in any
batch, and so a row's sums run in one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import jit

_ROWS, _COLUMNS, _DEPTH = 32, 64, 64


def multiply_grouped(x: Tensor, bounds: Tensor, matrices: Tensor, biases: Tensor | None) -> Tensor:
    count, width, depth = matrices.shape
    out = x.new_zeros(len(x), width)
    widens = matrices.dtype is torch.bfloat16 and triton.knobs.runtime.interpret  # which cannot multiply those
    multiply_tiles[-(-width // _COLUMNS), count](
        *(x.to(matrices.dtype).contiguous(), bounds, matrices, out if biases is None else biases, out),
        *(width, depth, biases is not None, widens, _ROWS, _COLUMNS, _DEPTH),
    )
    return out


@jit
def multiply_tiles(
    x: tl.tensor,
    bounds: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    is_biased: tl.constexpr,
    widens: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
    depth_block: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    columns, end = tl.program_id(0) * column_block + tl.arange(0, column_block)[None, :], tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, row_block):
        rows = (first + tl.arange(0, row_block)[:, None]).to(tl.int64)
        sums = tl.zeros([row_block, column_block], tl.float32)
        for start in range(0, depth, depth_block):
            at = start + tl.arange(0, depth_block)
            left = tl.load(x + rows * depth + at[None, :], (rows < end) & (at[None, :] < depth), other=0.0)
            right_at = matrices + (expert * width + columns) * depth + at[:, None]
            right = tl.load(right_at, (columns < width) & (at[:, None] < depth), other=0.0)
            if widens:
                left, right = left.to(tl.float32), right.to(tl.float32)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if is_biased:
            sums += tl.load(biases + expert * width + columns, columns < width, other=0.0)
        tl.store(out + rows * width + columns, sums, (rows < end) & (columns < width))
