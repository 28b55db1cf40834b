"""A tensor that a model expects in its checkpoint, and the ways of rearranging it as it is loaded."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]


class WeightTransform(Protocol):
    def shape(self, before: Shape) -> Shape: ...

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]: ...


@dataclass(frozen=True, slots=True)
class WeightSpec:
    name: str
    stored_shape: Shape
    int4_bits: int = 5  # what `--quantization int4` gives it: 4, 5 or 8, by how much accuracy its rounding costs
    bias: "WeightSpec | None" = None  # the bias that goes with this matrix or scale
    views: tuple[WeightTransform, ...] = ()
    is_exact: bool = False  # it is multiplied in float32, whatever the node's precision

    @property
    def shape(self) -> Shape:
        shape = self.stored_shape
        for view in self.views:
            shape = view.shape(shape)
        return shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def viewed(self, *views: WeightTransform) -> "WeightSpec":
        return replace(self, views=self.views + views)

    def rows(self, *runs: range) -> "WeightSpec":
        """Keeps only those runs of rows, one after another, and the same of the bias."""
        return replace(self._cut(ShardSlice(0, runs)), bias=self.bias and self.bias.rows(*runs))

    def at(self, index: int) -> "WeightSpec":
        """One tensor of a stack, such as one expert's."""
        return self.viewed(ShardSlice(0, (range(index, index + 1),)), SqueezeTransform())

    def columns(self, run: range) -> "WeightSpec":
        return self._cut(ShardSlice(1, (run,)))

    def _cut(self, cut: "ShardSlice") -> "WeightSpec":
        joins = [0, *(end for run in cut.runs for end in (run.start, run.stop)), self.shape[cut.axis]]
        return self if joins[::2] == joins[1::2] else self.viewed(cut)


@dataclass(frozen=True)
class ShardSlice:
    """Keeps some runs of indices along one axis, such as a rank's shard."""

    axis: int
    runs: tuple[range, ...]

    def shape(self, before: Shape) -> Shape:
        return *before[: self.axis], sum(map(len, self.runs)), *before[self.axis + 1 :]

    def __call__(self, values: Any) -> NDArray[Any]:
        """It only slices, so the values may still be in their file."""
        parts = [values[*[slice(None)] * self.axis, run.start : run.stop] for run in self.runs]
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class TransposeTransform:
    def shape(self, before: Shape) -> Shape:
        return before[::-1]

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(values.T)


@dataclass(frozen=True)
class ReshapeTransform:
    to: Shape

    def shape(self, before: Shape) -> Shape:
        return self.to

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(self.to)


@dataclass(frozen=True)
class FlattenFiltersTransform:
    """A convolution's filters as the rows of a matrix."""

    def shape(self, before: Shape) -> Shape:
        return before[0], math.prod(before[1:])

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class DeinterleaveTransform:
    """One of two matrices that are stored interleaved, `run` rows at a time."""

    which: int
    run: int

    def shape(self, before: Shape) -> Shape:
        return before[0] // 2, *before[1:]

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(-1, 2, self.run, *values.shape[1:])[:, self.which].reshape(self.shape(values.shape))


@dataclass(frozen=True)
class SqueezeTransform:
    """Drops a first axis of length one."""

    def shape(self, before: Shape) -> Shape:
        return before[1:]

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.squeeze(0)


@dataclass(frozen=True)
class AffineTransform:
    gain: float = 1.0
    offset: float = 0.0

    def shape(self, before: Shape) -> Shape:
        return before

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(np.float32) * np.float32(self.gain) + np.float32(self.offset)


ADD_ONE = AffineTransform(offset=1.0)  # for a scale that is stored as its distance from one
