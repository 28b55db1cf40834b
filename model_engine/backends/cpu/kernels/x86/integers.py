"""`tiles.integers` on AMX, with the same bits, for weights of eight bits."""

from model_engine.backends.cpu.kernels.jit import Pointer, Rows, routine
from model_engine.backends.cpu.kernels.tiles.floats import clear
from model_engine.backends.cpu.kernels.tiles.integers import SCALES_BYTES
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    advance,
    fma,
    from_integers,
    load,
    load_halves,
    prefetch_lines,
    scratch,
    splat,
    store,
)
from model_engine.backends.cpu.kernels.workspace import scale_index
from model_engine.backends.cpu.kernels.x86 import amx
from model_engine.backends.cpu.target import PANEL

_EXACT_SUMS = 2 * amx.ROWS * PANEL
_BOTH_EXACT_SUMS = 2 * _EXACT_SUMS  # one buffer for the group being multiplied, and one for the group before


@routine
def multiply_groups(shape: tuple[int, int, int], left: Rows, panel: Pointer, sums: Rows, ahead: Rows) -> None:
    """It reads rows up to a multiple of 16.

    The vector units scale each group's sums while AMX multiplies the next, a share of the rows after each step.
    """
    rows, depth, group = shape
    stride, group_bytes, exact = min(group, amx.ROW_BYTES), SCALES_BYTES + group * PANEL, scratch(_BOTH_EXACT_SUMS)
    groups, steps = -(-depth // group), -(-rows // (2 * amx.ROWS)) * (depth // stride)
    upcoming, lines, share = ahead[0], -(-ahead[1] // (64 * steps)), 2 * amx.ROWS * stride // group
    clear(sums, rows)
    for row in range(0, rows, 2 * amx.ROWS):
        count, upper = min(2 * amx.ROWS, rows - row), advance(left[0], row * left[1])
        tile_sums = advance(sums[0], row * sums[1]), sums[1]
        for number in range(groups + 1):
            before, scaled = advance(exact, (number + 1) % 2 * _EXACT_SUMS), 0 if number else count
            row_scales = advance(upper, scale_index(depth, number - 1, 1)), left[1]
            scales = row_scales, advance(panel, (number - 1) * group_bytes)
            amx.zero_sum_tiles()
            for at in range(number * group, min((number + 1) * group, depth), stride):
                weights = advance(panel, (number + 1) * SCALES_BYTES + at * PANEL)
                _multiply_tiles(count > amx.ROWS, (advance(upper, at // 4), left[1]), weights)
                upcoming = prefetch_lines(upcoming, lines)
                _add_scaled(before, scaled, min(count, scaled + share), scales, tile_sums)
                scaled += share
            _add_scaled(before, scaled, count, scales, tile_sums)
            if number < groups:
                amx.store_sum_tiles(count > amx.ROWS, (advance(exact, number % 2 * _EXACT_SUMS), PANEL))


@routine
def _multiply_tiles(is_tall: bool, left: Rows, weights: Pointer) -> None:
    amx.stream_tile(4, left[0], left[1])
    amx.load_tile(6, weights, 4 * PANEL)
    amx.multiply_int8_tiles(0, 4, 6)
    amx.load_tile(7, advance(weights, amx.ROW_BYTES), 4 * PANEL)
    amx.multiply_int8_tiles(1, 4, 7)
    if is_tall:
        amx.stream_tile(5, advance(left[0], amx.ROWS * left[1]), left[1])
        amx.multiply_int8_tiles(2, 5, 6)
        amx.multiply_int8_tiles(3, 5, 7)


@routine
def _add_scaled(exact: Pointer, first: int, end: int, scales: tuple[Rows, Pointer], sums: Rows) -> None:
    """Scales those rows of exact sums and adds them to `sums`. `scales` is the rows' scales and the columns'."""
    if first >= end:
        return
    low, high = load_halves(scales[1]), load_halves(advance(scales[1], 2 * LANES))
    for row in range(first, end):
        scale, source = splat(scales[0][0][row * scales[0][1]]), advance(exact, row * PANEL)
        total = advance(sums[0], row * sums[1])
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), low * scale, load(total, LANES, 0)))
        source, total = advance(source, LANES), advance(total, LANES)
        store(total, LANES, fma(from_integers(load(source, LANES, 0)), high * scale, load(total, LANES, 0)))
