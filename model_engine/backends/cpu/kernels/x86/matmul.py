"""`kernels.matmul` on AMX and AVX512-BF16.

These instructions are so fast that the caches set the pace. A block of rows must stay in the second-level cache while
the panels stream past it, so the work is numbered block by block: with several blocks, each thread tends to keep one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.cpu.kernels.jit import KernelStepArgs, Pointer, Rows, Vector, kernel, routine
from model_engine.backends.cpu.kernels.matmul import MatmulArgs, multiply_quantized, wide_bytes, write_out
from model_engine.backends.cpu.kernels.tiles import BFLOAT16, INT8, PREFETCH_LEAD_BYTES, Q4_K, Q6_K
from model_engine.backends.cpu.kernels.tiles.integers import widen_panel
from model_engine.backends.cpu.kernels.vectors import LANES, advance, aligned, load, pointer_to, scratch, splat, store
from model_engine.backends.cpu.kernels.workspace import pitch, row_of
from model_engine.backends.cpu.kernels.x86 import amx, integers, k_quants
from model_engine.backends.cpu.kernels.x86.avx512 import rough_exp2, to_bfloat16
from model_engine.backends.cpu.kernels.x86.bfloat16 import multiply_pairs, round_row
from model_engine.backends.cpu.target import PANEL

_BLOCK_ROWS = 256
_BLOCK_BYTES = 1 << 20
_SUMS = _BLOCK_ROWS * PANEL  # for one part, the gate or the up
_ALL_SUMS = 2 * _SUMS
_SLICE_PAIRS = 256  # this much of a panel stays in the first-level cache while all rows pass
_FEW_ROWS = 6
_LOG2_E = float(np.log2(np.e))


class Bfloat16CastArgs(NamedTuple):
    x: int
    width: int
    out: int
    out_width: int


@kernel(Bfloat16CastArgs)
def round_to_bfloat16(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Rounds a matmul's input to pairs of bfloat16, padded with zeros to whole vectors. A unit of work is a row."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        round_row(row_of(step, op.x, op.width, row), op.width, row_of(step, op.out, op.out_width, row))


@routine
def _multiply_panel(
    op: MatmulArgs, on_amx: bool, rows: int, x: Rows, panel: Pointer, sums: Pointer, wide: Pointer
) -> None:
    # One tile reads a panel as fast as memory can bring it. Several have time to fetch the next.
    lead_bytes = PREFETCH_LEAD_BYTES if rows <= (2 * amx.ROWS if on_amx else _FEW_ROWS) else op.panel_bytes
    ahead, shape = advance(panel, lead_bytes), (rows, op.depth, op.group)
    if op.encoding == BFLOAT16:
        vectors = op.depth // (2 * LANES)
        slices = -(-op.depth // (2 * _SLICE_PAIRS)) if on_amx and rows > 2 * amx.ROWS else 1
        for number in range(slices):
            start, end = vectors * number // slices * LANES, vectors * (number + 1) // slices * LANES
            right, upcoming = (
                advance(pointer_to(panel, np.float32), start * PANEL),
                advance(pointer_to(ahead, np.float32), start * PANEL),
            )
            left = advance(x[0], start), x[1]
            multiply_pairs(on_amx, (rows, end - start), left, right, (sums, PANEL), number > 0, (upcoming, PANEL))
    elif not on_amx:
        multiply_quantized(op, rows, x, panel, (sums, PANEL), wide)
    elif op.encoding >= Q4_K:
        k_quants.multiply_blocks(op.encoding, rows, op.depth, x, panel, (sums, PANEL), ahead)
    elif op.encoding == INT8:
        integers.multiply_groups(shape, x, panel, (sums, PANEL), (ahead, op.panel_bytes))
    else:
        widen_panel(op.encoding, op.levels, op.depth, op.group, panel, wide)
        integers.multiply_groups(shape, x, wide, (sums, PANEL), (advance(panel, op.panel_bytes), op.panel_bytes))


@routine
def _gated(sums: Pointer) -> Vector:
    gate, up = load(sums, LANES, 0), load(advance(sums, _SUMS), LANES, 0)
    return gate * up / (splat(1) + rough_exp2(gate * splat(-_LOG2_E)))


@routine
def _finish_rows(op: MatmulArgs, step: KernelStepArgs, first_row: int, rows: int, sums: Pointer, column: int) -> None:
    out, stride = row_of(step, op.out, op.out_width, first_row), pitch(op.out_width)
    if op.rounds_out:
        for row in range(rows):
            low, high = _gated(advance(sums, row * PANEL)), _gated(advance(sums, row * PANEL + LANES))
            store(advance(out, row * stride + column // 2), LANES, to_bfloat16(low, high))
        return
    for row in range(rows):
        for at in range(0, min(PANEL, op.width - column), LANES):
            source = advance(sums, row * PANEL + at)
            value = _gated(source) if op.parts == 2 else load(source, LANES, 0)
            write_out(op, advance(out, row * stride), column + at, value)


@routine
def _multiply_units(
    op: MatmulArgs, step: KernelStepArgs, on_amx: bool, first: int, end: int, wide: NDArray[Any]
) -> None:
    """Work items are (block of rows, panel) pairs. There is a unit for each panel, so a unit is `blocks` items."""
    tall, sums, panels = 2 * amx.ROWS, scratch(_ALL_SUMS), -(-op.width // PANEL)
    row_bytes = op.depth * (2 if op.encoding == BFLOAT16 else 1)
    tiles = -(-step.rows // tall)
    blocks = -(-tiles // max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // row_bytes) // tall))
    for item in range(first * blocks, end * blocks):
        block, panel = divmod(item, panels)
        row = tiles * block // blocks * tall
        rows = min(step.rows, tiles * (block + 1) // blocks * tall) - row
        x = advance(row_of(step, op.x, op.x_width, row), op.skipped), pitch(op.x_width)
        for part in range(op.parts):
            weights = advance(op.panels, (panel * op.parts + part) * op.panel_bytes)
            _multiply_panel(op, on_amx, rows, x, weights, advance(sums, part * _SUMS), aligned(wide))
        _finish_rows(op, step, row, rows, sums, panel * PANEL)


@routine
def _max_vnni_rows(encoding: int) -> int:
    """Up to this many rows VNNI is faster: AMX takes as long for 1 row as for 16, and may have to unpack weights."""
    return 0 if encoding == BFLOAT16 else 12 if encoding == Q6_K else _FEW_ROWS


@kernel(MatmulArgs)
def multiply(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    op, step = operands[0], steps[0]
    on_amx = op.amx != 0 and step.rows > _max_vnni_rows(op.encoding)
    wide = np.empty(wide_bytes(op, step.rows), np.uint8)
    if on_amx:
        depth_bytes = amx.ROW_BYTES if op.encoding == BFLOAT16 else min(op.group, amx.ROW_BYTES)
        amx.configure_tiles(min(step.rows, amx.ROWS), depth_bytes)
    _multiply_units(op, step, on_amx, first, end, wide)
    if on_amx:
        amx.release_tiles()
