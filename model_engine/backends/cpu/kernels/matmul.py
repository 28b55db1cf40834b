"""The portable matmul: rows of activations times packed weights, fused with the residual or the SwiGLU gate.

A unit of work is a panel (see `packing`). It comes from memory once and then serves every row from the cache. Meanwhile
each tile prefetches its share of the next panel.
"""

from typing import NamedTuple

from model_engine.backends.cpu.kernels.activations import silu
from model_engine.backends.cpu.kernels.jit import BytesAt, FloatsAt, KernelStepArgs, Pointer, Vector, kernel, routine
from model_engine.backends.cpu.kernels.tiles import INT4, INT8, Q4_K
from model_engine.backends.cpu.kernels.tiles.floats import multiply_tile
from model_engine.backends.cpu.kernels.tiles.integers import multiply_integers
from model_engine.backends.cpu.kernels.tiles.k_quants import make_multiply_blocks
from model_engine.backends.cpu.kernels.vectors import LANES, advance, load, scratch, splat, store
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

_BLOCK_ROWS = 144  # more rows than this would push each other out of the cache
_SUMS_WIDTH = 2 * PANEL
_SUMS = _BLOCK_ROWS * _SUMS_WIDTH
PREFETCH_LEAD_BYTES = 4096

_multiply_blocks = make_multiply_blocks(vnni=False)


class MatmulArgs(NamedTuple):
    """`out = x @ weights.T`. Panels of two parts, a gate and an up, give `silu(x @ gate.T) * (x @ up.T)`."""

    x: int  # for quantized weights, as `input_quantization` writes it
    x_width: int
    skipped: int  # floats in a row of `x` before those that are multiplied
    depth: int  # input features
    panels: BytesAt
    encoding: int
    group: int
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
def _multiply_panel(op: MatmulArgs, x: Pointer, rows: int, weights: Pointer, sums: Pointer) -> None:
    if op.encoding >= Q4_K:
        upcoming = advance(weights, PREFETCH_LEAD_BYTES if rows <= TILE_ROWS else op.panel_bytes)
        _multiply_blocks(op.encoding, rows, op.depth, (x, pitch(op.x_width)), weights, (sums, _SUMS_WIDTH), upcoming)
        return
    tiles = -(-rows // TILE_ROWS)
    steps = op.depth // 2 if op.encoding >= INT8 else op.depth
    ahead_bytes = -(-op.panel_bytes // (steps * tiles))
    for tile in range(tiles):
        row = rows * tile // tiles
        count = rows * (tile + 1) // tiles - row
        left = advance(x, row * pitch(op.x_width)), pitch(op.x_width)
        target = advance(sums, row * _SUMS_WIDTH), _SUMS_WIDTH
        ahead = advance(weights, op.panel_bytes * (tiles - 1 + tile) // tiles + PREFETCH_LEAD_BYTES), ahead_bytes
        if op.encoding >= INT8:
            group_bytes = PANEL * (2 + op.group // (2 if op.encoding == INT4 else 1))
            multiply_integers(op.encoding, (count, steps, op.group // 2), left, (weights, group_bytes), target, ahead)
        else:
            multiply_tile(op.encoding, (count, steps), left, (weights, op.panel_bytes // steps), target, False, ahead)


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
        out, x = row_of(step, op.out, op.out_width, first_row + row), row_of(step, op.x, op.x_width, first_row + row)
        scale = splat(x[op.x_width - 1] if INT8 <= op.encoding <= INT4 else 1)
        for at in range(0, min(PANEL, op.width - column), LANES):
            value = load(advance(sums, row * _SUMS_WIDTH + at), LANES, 0) * scale
            if op.parts == 2:
                up = load(advance(sums, row * _SUMS_WIDTH + PANEL + at), LANES, 0) * scale
                value = silu(value) * up
            write_out(op, out, column + at, value)


@kernel(MatmulArgs)
def multiply(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step, sums = operands[0], steps[0], scratch(_SUMS)
    blocks = -(-step.rows // _BLOCK_ROWS)
    for block in range(blocks):
        first_row = step.rows * block // blocks
        rows, x = step.rows * (block + 1) // blocks - first_row, row_of(step, op.x, op.x_width, first_row)
        for panel in range(first, end):
            for part in range(op.parts):
                weights = advance(op.panels, (panel * op.parts + part) * op.panel_bytes)
                _multiply_panel(op, x, rows, weights, advance(sums, part * PANEL))
            _finish_rows(op, step, first_row, rows, sums, panel * PANEL)
