"""What a layer keeps for each sequence."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class StateSpec:
    """`pages` hold one value of this shape for each position, and a `slot` holds one for the whole sequence."""

    name: str
    kind: Literal["pages", "slot"]
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def attention(cls, name: str, kv_heads: int, head_dim: int) -> "StateSpec":
        """Keys, then values."""
        return cls(name, "pages", (2, kv_heads, head_dim), "float16")

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Store(Protocol):
    """One state's memory, in whatever layout suits the back end.

    A cell is a slot's number, or `page * page_size + offset`. Values are `[cells, *spec.shape]`.
    """

    def read(self, cells: Indices) -> NDArray[Any]: ...

    def write(self, cells: Indices, values: NDArray[Any]) -> None: ...

    def copy(self, sources: Indices, targets: Indices) -> None: ...
