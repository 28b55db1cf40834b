"""How matrices are laid out on the GPU. This needs no torch, so the launcher can work out what a model would take.

A quantized matrix stays quantized, and a kernel widens each tile just before it multiplies by it. All formats are cases
of one: a weight is `level(code) * scale - min`, and a group of adjacent weights in a row shares the scale and the min.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from model_engine.backends.interface import ExpertShard
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import FP8_GROUP

REDUCTION_TILE = 64  # the features that a matmul adds to its sums at a time. Depths are padded to a multiple.
_ALIGNMENT_BYTES = 256
_ITEM_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "uint8": 1}
_ZEROS = {WeightPrecision.Q4_0: 8, WeightPrecision.Q5_0: 16, WeightPrecision.Q6_K: 32}


class Plane(NamedTuple):
    """One of a matrix's arrays."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size_bytes(self) -> int:
        return round_up(math.prod(self.shape) * _ITEM_BYTES[self.dtype], _ALIGNMENT_BYTES)


@dataclass(frozen=True)
class MatrixFormat:
    precision: WeightPrecision
    is_fp8: bool = False
    has_bfloat16: bool = True  # whether the GPU has

    @property
    def dtype(self) -> str:
        """The type in which it is multiplied."""
        if self.precision in (WeightPrecision.FLOAT32, WeightPrecision.FLOAT16) and not self.is_fp8:
            return self.precision.value
        return "bfloat16" if self.has_bfloat16 else "float16"

    @property
    def bits(self) -> int:
        """Of a code, or 0 if the weights are plain floats."""
        return 8 if self.is_fp8 else self.precision.bits * self.precision.is_quantized

    @property
    def group(self) -> int:
        if self.precision.is_k_quant:
            return 16 if self.precision is WeightPrecision.Q6_K else 32
        return FP8_GROUP if self.is_fp8 else self.precision.group

    @property
    def has_mins(self) -> bool:
        return self.precision in (WeightPrecision.Q4_K, WeightPrecision.Q5_K)

    @property
    def zero(self) -> int:
        """Where levels are evenly spaced, a code's level is the code less this."""
        return _ZEROS.get(self.precision, 0)

    @property
    def levels(self) -> tuple[int, ...]:
        """The level of each code, where they are not evenly spaced."""
        return () if self.zero else self.precision.levels

    def padded(self, depth: int) -> int:
        return round_up(depth, max(REDUCTION_TILE, self.group))

    def planes(self, width: int, depth: int) -> dict[str, Plane]:
        """Codes of under eight bits have their low four in `codes` and the rest in `highs`, both packed into words."""
        depth = self.padded(depth)
        if not self.bits:
            return {"codes": Plane((width, depth), self.dtype)}
        planes = {"scales": Plane((depth // self.group, width), "float32" if self.is_fp8 else "float16")}
        if self.bits == 8:
            return planes | {"codes": Plane((width, depth), "uint8" if self.is_fp8 else "int8")}
        planes["codes"] = Plane((width, depth // 8), "int32")
        if self.bits > 4:
            planes["highs"] = Plane((width, depth * (self.bits - 4) // 32), "int32")
        return planes | ({"mins": planes["scales"]} if self.has_mins else {})


@dataclass(frozen=True)
class MatrixSpec:
    """Matrices one above the other. In a gated one they are pairs of a gate and an up, whose rows alternate."""

    weights: tuple[WeightSpec, ...]
    format: MatrixFormat
    is_gated: bool = False

    @property
    def width(self) -> int:
        return sum(weight.shape[0] for weight in self.weights)

    @property
    def depth(self) -> int:
        return self.weights[0].shape[1]

    @property
    def planes(self) -> dict[str, Plane]:
        biases = {"biases": Plane((self.width,), "float32")} if any(each.bias for each in self.weights) else {}
        return self.format.planes(self.width, self.depth) | biases

    @property
    def size_bytes(self) -> int:
        return sum(plane.size_bytes for plane in self.planes.values())


@dataclass(frozen=True)
class MatrixPlanner:
    """Chooses the formats of a checkpoint's matrices."""

    loader: WeightLoader
    has_bfloat16: bool = True

    def whole(self, weights: Sequence[WeightSpec], *, is_gated: bool = False) -> MatrixSpec:
        return MatrixSpec(tuple(weights), self._format_of(*weights), is_gated)

    def split(self, weights: Sequence[WeightSpec]) -> list[MatrixSpec]:
        """Neighbours that differ in their formats become matrices of their own, so that none is widened."""
        return [MatrixSpec(tuple(run), each) for each, run in groupby(weights, self._format_of)]

    def of_experts(self, shard: ExpertShard) -> tuple[MatrixSpec, MatrixSpec]:
        """All the gates and ups, and all the downs."""
        inputs = [weight for expert in shard.weights for weight in (expert.gate, expert.up)]
        return self.whole(inputs, is_gated=True), self.whole([expert.down for expert in shard.weights])

    def _format_of(self, *weights: WeightSpec) -> MatrixFormat:
        precision = self.loader.precision_of(*weights)
        return MatrixFormat(precision, all(map(self.loader.keeps_fp8, weights)), self.has_bfloat16)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
