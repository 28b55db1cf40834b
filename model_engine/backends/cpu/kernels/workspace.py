"""The layout of activations in the workspace, the one buffer that all of a program's tensors share.

A tensor's `offset` counts the floats per token of all the tensors before it. So one trace serves any number of tokens,
and a small batch stays close together in memory. A tensor has a row for each token, or for each of a token's experts.
"""

from model_engine.backends.cpu.kernels.jit import KernelStepArgs, Pointer, jitable, routine
from model_engine.backends.cpu.kernels.vectors import LANES, advance


@jitable
def pitch(width: int) -> int:
    """The stride between rows: an odd number of cache lines, or the rows would compete for one set of the cache."""
    return (-(-width // LANES) | 1) * LANES


@jitable
def scale_index(depth: int, group: int, offsets: int) -> int:
    """Where a row of int8 activations has that group's scale, counted in floats.

    The row is `depth` codes, and then for each group its scale and `offsets` offsets.
    """
    return depth // 4 + group * (1 + offsets)


@routine
def row_of(step: KernelStepArgs, offset: int, width: int, row: int) -> Pointer:
    return advance(step.workspace, offset * step.tokens + (step.first_row + row) * pitch(width))
