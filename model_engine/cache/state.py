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


def cells_of(pages: list[int], page_size: int, start: int, stop: int) -> Indices:
    """Where a block table has the positions from `start` up to `stop`."""
    first_page, first_offset = divmod(start, page_size)
    used = np.array(pages[first_page : -(-stop // page_size)], np.int64)
    index, offset = np.divmod(np.arange(first_offset, first_offset + stop - start), page_size)
    cells: Indices = used[index] * page_size + offset
    return cells


class Store(Protocol):
    """One state's memory, in whatever layout suits the back end.

    A cell is a slot's number, or `page * page_size + offset`. Values are `[cells, *spec.shape]`.
    """

    def read(self, cells: Indices) -> NDArray[Any]: ...

    def write(self, cells: Indices, values: NDArray[Any]) -> None: ...

    def copy(self, sources: Indices, targets: Indices) -> None: ...
