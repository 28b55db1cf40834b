"""The portable matmul: rows of activations times packed weights, fused with the residual or the SwiGLU gate.

A unit of work is a panel (see `packing`). It comes from memory once and then serves every row from the cache. Meanwhile
each tile prefetches its share of the next panel.
"""

from typing import NamedTuple

import numpy as np

from model_engine.backends.cpu.kernels.activations import silu
from model_engine.backends.cpu.kernels.jit import (
    BytesAt,
    FloatsAt,
    KernelStepArgs,
    Pointer,
    Rows,
    Vector,
    kernel,
    routine,
)
from model_engine.backends.cpu.kernels.tiles import (
    FEW_ROWS,
    INT4,
    INT5,
    INT8,
    INT16,
    PREFETCH_LEAD_BYTES,
    Q4_K,
    STREAMS,
)
from model_engine.backends.cpu.kernels.tiles.floats import multiply_tile
from model_engine.backends.cpu.kernels.tiles.integers import multiply_few_rows, multiply_groups, widen_panel
from model_engine.backends.cpu.kernels.tiles.k_quants import multiply_blocks
from model_engine.backends.cpu.kernels.tiles.shorts import multiply_shorts
from model_engine.backends.cpu.kernels.vectors import LANES, advance, aligned, load, scratch, store
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

_BLOCK_ROWS = 144  # more rows than this would push each other out of the cache
_SUMS_WIDTH = 2 * PANEL
_SUMS = _BLOCK_ROWS * _SUMS_WIDTH


class MatmulArgs(NamedTuple):
    """`out = x @ weights.T`. Panels of two parts, a gate and an up, give `silu(x @ gate.T) * (x @ up.T)`."""

    x: int  # for weights in integers, as `input_quantization` writes it
    x_width: int
    skipped: int  # floats in a row of `x` before those that are multiplied
    depth: int  # input features
    panels: BytesAt
    encoding: int
    group: int
    levels: BytesAt  # what the codes of five or four bits stand for
    dot: int  # one of `target.HOST_DOTS`
    parts: int
    panel_bytes: int
    out: int
    out_width: int
    column: int  # where this matmul's columns begin in `out` and in the biases
    width: int  # output columns
    adds_to_out: int
    biases: FloatsAt
    is_biased: int
    rounds_out: int  # whether to write `out` as bfloat16. Only `x86.matmul` reads this and `amx`.
    amx: int


@routine
def wide_bytes(op: MatmulArgs, rows: int) -> int:
    """The memory in which a panel is widened to eight bits, with room to align it."""
    return 2 * op.panel_bytes + 64 if op.encoding in (INT5, INT4) and rows > FEW_ROWS else 0


@routine
def multiply_quantized(op: MatmulArgs, rows: int, x: Rows, panel: Pointer, sums: Rows, wide: Pointer) -> None:
    # One tile reads a panel as fast as memory can bring it. Several have time to fetch the next.
    widens, shape = wide_bytes(op, rows) > 0, (rows, op.depth, op.group)
    ahead = advance(panel, op.panel_bytes if widens or rows > TILE_ROWS else PREFETCH_LEAD_BYTES)
    if op.encoding >= Q4_K:
        multiply_blocks((op.dot, op.encoding), rows, op.depth, x, panel, sums, ahead)
    elif rows <= FEW_ROWS and (op.encoding != INT8 or STREAMS > 1):
        multiply_few_rows((op.dot, op.encoding), op.levels, shape, x, panel, sums)
    else:
        if widens:
            widen_panel(op.encoding, op.levels, op.depth, op.group, panel, wide)
        multiply_groups(op.dot, shape, x, wide if widens else panel, sums, (ahead, op.panel_bytes))


@routine
def _multiply_unquantized(op: MatmulArgs, rows: int, x: Rows, panel: Pointer, sums: Rows) -> None:
    tiles, steps = -(-rows // TILE_ROWS), op.depth // 2 if op.encoding == INT16 else op.depth
    ahead_bytes = -(-op.panel_bytes // (steps * tiles))
    for tile in range(tiles):
        row = rows * tile // tiles
        shape = rows * (tile + 1) // tiles - row, steps
        left, target = (advance(x[0], row * x[1]), x[1]), (advance(sums[0], row * sums[1]), sums[1])
        ahead = advance(panel, op.panel_bytes * (tiles - 1 + tile) // tiles + PREFETCH_LEAD_BYTES), ahead_bytes
        if op.encoding == INT16:
            multiply_shorts(op.dot, shape, left, panel, target, ahead)
        else:
            multiply_tile(op.encoding, shape, left, (panel, op.panel_bytes // steps), target, False, ahead)


@routine
def write_out(op: MatmulArgs, row: Pointer, column: int, value: Vector) -> None:
    out, remaining = advance(row, op.column + column), op.width - column
    if op.is_biased:
        value += load(advance(op.biases, op.column + column), remaining, 0)
    if op.adds_to_out:
        value += load(out, remaining, 0)
    store(out, remaining, value)


@routine
def _finish_rows(op: MatmulArgs, step: KernelStepArgs, first_row: int, rows: int, sums: Pointer, column: int) -> None:
    for row in range(rows):
        out = row_of(step, op.out, op.out_width, first_row + row)
        for at in range(0, min(PANEL, op.width - column), LANES):
            value = load(advance(sums, row * _SUMS_WIDTH + at), LANES, 0)
            if op.parts == 2:
                value = silu(value) * load(advance(sums, row * _SUMS_WIDTH + PANEL + at), LANES, 0)
            write_out(op, out, column + at, value)


@kernel(MatmulArgs)
def multiply(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step, sums = operands[0], steps[0], scratch(_SUMS)
    blocks, wide = -(-step.rows // _BLOCK_ROWS), np.empty(wide_bytes(op, step.rows), np.uint8)
    for block in range(blocks):
        first_row = step.rows * block // blocks
        rows = step.rows * (block + 1) // blocks - first_row
        x = advance(row_of(step, op.x, op.x_width, first_row), op.skipped), pitch(op.x_width)
        for panel in range(first, end):
            for part in range(op.parts):
                weights = advance(op.panels, (panel * op.parts + part) * op.panel_bytes)
                target = advance(sums, part * PANEL), _SUMS_WIDTH
                if op.encoding >= INT8:
                    multiply_quantized(op, rows, x, weights, target, aligned(wide))
                else:
                    _multiply_unquantized(op, rows, x, weights, target)
            _finish_rows(op, step, first_row, rows, sums, panel * PANEL)
