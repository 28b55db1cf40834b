"""Where activations lie.

A tensor's `place` counts the floats that each row takes up before it, so one trace serves any number of rows, and a
small batch stays close together.
"""

from numba.extending import register_jitable

from model_engine.backends.cpu.kernels.jit import Pointer, StepArgs, routine
from model_engine.backends.cpu.kernels.vectors import LANES, advance


def pitch(width: int) -> int:
    """From one row to the next: an odd number of cache lines, or the rows would compete for one set of the cache."""
    return (-(-width // LANES) | 1) * LANES


register_jitable(pitch)


@routine
def row_of(step: StepArgs, place: int, width: int, row: int) -> Pointer:
    return advance(step.workspace, place * step.rows + row * pitch(width))
