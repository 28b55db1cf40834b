"""The one form behind every published quantization: a weight is (its code - a zero point) * a scale.

A block of rows and columns shares a scale and a zero point. It may be the whole tensor, a row, a group within a row or
a square. Only GPTQ's act-order differs, in that it scatters a group's columns, and lists the group of each.

The CPU kernels have integers with a float16 scale for each 32 adjacent weights. Where the codes less their zero points
fit one of those precisions, and the groups are made of such runs, the matrix is kept exactly and at about its size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.weights.quantization import FP8_GROUP, GROUP, QuantizedGroups
from model_engine.weights.source import WeightPrecision
from model_engine.weights.weight import Shape, ShardSlice

Array: TypeAlias = NDArray[Any]

_INTEGERS = (WeightPrecision.Q4_0, 8), (WeightPrecision.Q5_0, 16), (WeightPrecision.Q8_0, 128)  # from minus that on
# If the largest scale is in this range, float16 moves none by more than bfloat16 would move the largest.
_FLOAT16_SCALES = 2.0**-16, 65504.0
_NO_SCALE = 2.0**-120  # a matrix of zeros has the least exponent


@dataclass(frozen=True)
class ScaledTensor:
    """Its parts are functions, since a model has too many tensors to keep them all mapped."""

    shape: Shape
    format: str
    block: Shape  # how far a scale reaches along each axis
    codes: Callable[[slice], Array]  # for a run of the first axis
    scales: Callable[[], Array]  # one for each block, as floats or as the exponents of E8M0
    zeros: Callable[[], Array] | None = None  # likewise
    column_groups: Callable[[], Array] | None = None
    code_range: range | None = None  # if the codes are integers
    is_fp4: bool = False  # the codes are then MXFP4's levels, which are twice the values
    factor: float = 1.0  # of all the scales

    def precision(self) -> WeightPrecision:
        """Reads the scales and the zero points to decide, but not the codes."""
        if self.code_range is None and not self.is_fp4:
            return WeightPrecision.FLOAT16
        lowest, highest = _FLOAT16_SCALES
        largest = self._as_floats(np.abs(self.scales()).max(keepdims=True)).item()
        if _NO_SCALE < largest < lowest or largest > highest:
            return WeightPrecision.BFLOAT16
        if len(self.shape) != 2 or self.shape[1] % GROUP or not self._has_whole_runs():
            return WeightPrecision.FLOAT16
        if self.code_range is None:
            return WeightPrecision.MXFP4
        zeros = self.zeros() if self.zeros else np.zeros(1)
        reach = max(int(zeros.max()) - self.code_range.start, self.code_range.stop - int(zeros.min()))
        return next((precision for precision, limit in _INTEGERS if reach <= limit), WeightPrecision.FLOAT16)

    @property
    def is_fp8(self) -> bool:
        is_plain = self.format == "F8_E4M3" and len(self.shape) == 2 and not (self.zeros or self.column_groups)
        return is_plain and (self.block[1] % FP8_GROUP == 0 or self.block[1] >= self.shape[1])

    def fp8(self) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Its codes, and their groups' scales."""
        scales = self.scales()[self._blocks(0)[:, None], self._blocks(1)[::FP8_GROUP]]
        return self.codes(slice(None)).view(np.uint8), self._as_floats(scales)

    def values(self, cut: ShardSlice | None = None) -> NDArray[np.float32]:
        """Only the codes within the cut are multiplied, and only its rows are read."""
        blocks = [self._blocks(axis) for axis in range(len(self.shape))]
        if cut is None:
            codes = self.codes(slice(None))
        else:
            runs = [slice(run.start, run.stop) for run in cut.runs]
            codes = cut(self.codes(slice(None))) if cut.axis else np.concatenate([self.codes(run) for run in runs])
            blocks[cut.axis] = np.concatenate([blocks[cut.axis][run] for run in runs])

        def for_each_weight(grid: Array, convert: Callable[[Array], Array]) -> Array:
            spread = convert(grid[blocks[0]])
            for axis in range(1, len(blocks)):
                spread = spread.take(blocks[axis], axis) if spread.shape[axis] > 1 else spread
            return spread

        values = _widened(codes)
        if self.zeros:
            values -= for_each_weight(self.zeros(), _widened)
        values *= for_each_weight(self.scales(), self._as_floats)
        return values

    def groups(self) -> QuantizedGroups:
        rows, firsts = self._blocks(0)[:, None], self._blocks(1)[::GROUP]
        # A difference that fits eight bits is right even if its terms wrap around.
        codes = self.codes(slice(None)).astype(np.int8, order="C").reshape(self.shape[0], -1, GROUP)
        if self.zeros:
            codes -= self.zeros()[rows, firsts, None].astype(np.int8)
        return QuantizedGroups(codes, self._as_floats(self.scales()[rows, firsts]).astype(np.float16, order="C"))

    def _has_whole_runs(self) -> bool:
        runs = self._blocks(1).reshape(-1, GROUP)
        return bool((runs == runs[:, :1]).all())

    def _blocks(self, axis: int) -> Array:
        """The block of each index along that axis."""
        if self.column_groups and axis == len(self.shape) - 1:
            return self.column_groups()
        return np.arange(self.shape[axis]) // self.block[axis]

    def _as_floats(self, scales: Array) -> NDArray[np.float32]:
        floats = (
            np.ldexp(np.float32(1), scales.astype(np.int32) - 127) if scales.dtype == np.uint8 else _widened(scales)
        )
        return floats * np.float32(self.factor / 2 if self.is_fp4 else self.factor)


def _widened(values: Array) -> NDArray[np.float32]:
    if values.dtype.name.startswith("float8"):  # a table is several times as fast as the conversion
        with np.errstate(invalid="ignore"):
            table = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32)
        return np.ascontiguousarray(table[values.view(np.uint8)])
    return values.astype(np.float32, order="C")
