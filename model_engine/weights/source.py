"""The interface that each format of weight files implements, and the precisions of weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

from numpy.typing import NDArray

from model_engine.weights.quantization import BLOCK, GROUP, LONG_GROUP, NORMAL_LEVELS, KQuantBlocks, QuantizedGroups
from model_engine.weights.weight import ShardSlice


class WeightPrecision(StrEnum):
    """The types of weight that the kernels can multiply by."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    # Baton's own integers.
    INT8 = "int8"
    INT5 = "int5"
    INT4 = "int4"
    # GGUF's.
    Q8_0 = "q8_0"
    Q5_0 = "q5_0"
    Q4_0 = "q4_0"
    MXFP4 = "mxfp4"
    IQ4_NL = "iq4_nl"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def is_k_quant(self) -> bool:
        return self.endswith("_k")

    @property
    def is_integer(self) -> bool:
        """Whether a weight is just an integer times its group's scale."""
        return self.is_quantized and not self.is_k_quant

    @property
    def is_rotated(self) -> bool:
        return self in (WeightPrecision.INT8, WeightPrecision.INT5, WeightPrecision.INT4)

    @property
    def bits(self) -> int:
        return int(re.findall(r"\d+", self)[0])

    @property
    def group(self) -> int:
        """How many weights share a scale in float16, if any do."""
        return BLOCK if self.is_k_quant else LONG_GROUP if self.is_rotated else GROUP if self.is_integer else 0

    @property
    def levels(self) -> tuple[int, ...]:
        """The integers that its codes stand for, if it has fewer than eight bits and is no K-quant."""
        return _LEVELS.get(self, ())


_LEVELS = {
    WeightPrecision.INT5: NORMAL_LEVELS[5],
    WeightPrecision.INT4: NORMAL_LEVELS[4],
    WeightPrecision.Q5_0: tuple(range(-16, 16)),
    WeightPrecision.Q4_0: tuple(range(-8, 8)),
    WeightPrecision.MXFP4: tuple(sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)),
    WeightPrecision.IQ4_NL: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


@dataclass(frozen=True, slots=True)
class StoredTensorInfo:
    shape: tuple[int, ...]
    format: str  # the file's own name for it
    precision: WeightPrecision | None  # the one that holds it with little or no loss; None if it cannot be read
    is_fp8: bool = False  # it is in E4M3, and each `FP8_GROUP` weights of a row have one scale


class WeightSource(Protocol):
    """Tensors go by their names in `transformers`."""

    @property
    def tensors(self) -> Mapping[str, StoredTensorInfo]: ...

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        """Reads a tensor, or a slice of it, as floats."""

    def read_groups(self, name: str, cut: ShardSlice | None = None) -> QuantizedGroups:
        """Reads the codes and scales of a tensor, or of some of its rows, that is stored in an integer precision."""

    def read_blocks(self, name: str, cut: ShardSlice | None = None) -> KQuantBlocks:
        """Reads the blocks of a tensor, or of some of its rows, that is stored as a K-quant."""
