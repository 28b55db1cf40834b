"""The interface that each format of weight files implements, and the precisions of weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

from numpy.typing import NDArray

from model_engine.weights.quantization import KQuantBlocks, QuantizedGroups
from model_engine.weights.weight import ShardSlice


class WeightPrecision(StrEnum):
    """The types of weight that the kernels can multiply by."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    INT8 = "int8"
    INT4 = "int4"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"

    @property
    def is_integer(self) -> bool:
        return self.startswith("int")

    @property
    def is_k_quant(self) -> bool:
        return self.endswith("_k")

    @property
    def is_quantized(self) -> bool:
        return self.is_integer or self.is_k_quant

    @property
    def bits(self) -> int:
        return int("".join(filter(str.isdigit, self)))


@dataclass(frozen=True, slots=True)
class StoredTensorInfo:
    shape: tuple[int, ...]
    format: str  # the file's own name for it
    precision: WeightPrecision | None  # the one that holds it with little or no loss; None if it cannot be read


class WeightSource(Protocol):
    """Tensors go by their names in `transformers`."""

    @property
    def tensors(self) -> Mapping[str, StoredTensorInfo]: ...

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        """Reads a tensor, or a slice of it, as floats."""

    def read_groups(self, name: str) -> QuantizedGroups:
        """Reads the codes and scales of a tensor that is stored in an integer precision."""

    def read_blocks(self, name: str) -> KQuantBlocks:
        """Reads the blocks of a tensor that is stored as a K-quant."""
