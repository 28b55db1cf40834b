"""Rows of activations times packed weights, with the residual or the SwiGLU gate folded in.

A unit of work is a panel. It comes from memory once and then serves every row from the cache, and while it does, the
tiles prefetch the next one, each its own share.
"""

from typing import NamedTuple

from model_engine.backends.cpu.kernels.curves import silu
from model_engine.backends.cpu.kernels.integer_tile import multiply_integers
from model_engine.backends.cpu.kernels.jit import BytesAt, FloatsAt, Pointer, Step, kernel, routine
from model_engine.backends.cpu.kernels.tile import INT4, INT8, multiply_tile
from model_engine.backends.cpu.kernels.vectors import LANES, advance, load, scratch, splat, store
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.target import PANEL, TILE_ROWS

_BLOCK_ROWS = 144  # more rows than this would push each other out of the cache
_SUMS_WIDTH = 2 * PANEL
_SUMS = _BLOCK_ROWS * _SUMS_WIDTH
_PREFETCH_LEAD_BYTES = 4096


class Product(NamedTuple):
    """`out = x @ weights.T`. Panels of two parts, a gate and an up, give `silu(x @ gate.T) * (x @ up.T)`."""

    x: int  # for integer weights, as `rowwise.quantize` leaves it
    depth: int
    panels: BytesAt
    encoding: int
    group: int
    parts: int
    panel_bytes: int
    out: int
    width: int
    adds_to_out: int
    biases: FloatsAt
    is_biased: int


@routine
def _multiply_panel(op: Product, x: Pointer, rows: int, weights: Pointer, sums: Pointer) -> None:
    tiles = -(-rows // TILE_ROWS)
    turns = op.depth - 1 if op.encoding >= INT8 else op.depth
    ahead_bytes = -(-op.panel_bytes // (turns * tiles))
    for tile in range(tiles):
        row = rows * tile // tiles
        count = rows * (tile + 1) // tiles - row
        left = advance(x, row * pitch(op.depth)), pitch(op.depth)
        target = advance(sums, row * _SUMS_WIDTH), _SUMS_WIDTH
        ahead = advance(weights, op.panel_bytes * (tiles - 1 + tile) // tiles + _PREFETCH_LEAD_BYTES), ahead_bytes
        if op.encoding >= INT8:
            group_bytes = PANEL * (2 + op.group // (2 if op.encoding == INT4 else 1))
            multiply_integers(op.encoding, (count, turns, op.group // 2), left, (weights, group_bytes), target, ahead)
        else:
            multiply_tile(op.encoding, (count, turns), left, (weights, op.panel_bytes // turns), target, False, ahead)


@routine
def _finish_rows(op: Product, step: Step, first_row: int, rows: int, sums: Pointer, column: int) -> None:
    for row in range(rows):
        out = advance(row_of(step, op.out, op.width, first_row + row), column)
        scale = splat(row_of(step, op.x, op.depth, first_row + row)[op.depth - 1] if op.encoding >= INT8 else 1)
        for at in range(0, min(PANEL, op.width - column), LANES):  # a row has room for a whole last vector
            value = load(advance(sums, row * _SUMS_WIDTH + at), LANES, 0) * scale
            if op.parts == 2:
                up = load(advance(sums, row * _SUMS_WIDTH + PANEL + at), LANES, 0) * scale
                value = silu(value) * up
            if op.is_biased:
                value += load(advance(op.biases, column + at), op.width - column - at, 0)
            if op.adds_to_out:
                value += load(advance(out, at), LANES, 0)
            store(advance(out, at), LANES, value)


@kernel(Product)
def multiply(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step, sums = operands[0], steps[0], scratch(_SUMS)
    blocks = -(-step.rows // _BLOCK_ROWS)
    for block in range(blocks):
        first_row = step.rows * block // blocks
        rows, x = step.rows * (block + 1) // blocks - first_row, row_of(step, op.x, op.depth, first_row)
        for panel in range(first, end):
            for part in range(op.parts):
                weights = advance(op.panels, (panel * op.parts + part) * op.panel_bytes)
                _multiply_panel(op, x, rows, weights, advance(sums, part * PANEL))
            _finish_rows(op, step, first_row, rows, sums, panel * PANEL)
