"""What a layer keeps for each sequence (paged KV, or a slot of recurrent state), and how backends store it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
BlockSums: TypeAlias = NDArray[np.uint64]

KV_SCALE_BYTES = 2
SUM_BLOCK_BYTES = 4096


class LayerCacheSpec(NamedTuple):
    """One layer's state. `pages` hold a value of this shape for each position, and a `slot` one for the sequence."""

    name: str
    kind: Literal["pages", "slot"]
    shape: tuple[int, ...]
    dtype: str
    # Ranks divide it by heads. Along the axis it has one section for each width, and each section has every head.
    axis: int = 0
    head_widths: tuple[int, ...] = ()  # none if it is not divided
    first_head: int = 0
    window: int | None = None  # if it has one, a position is needed only by that many, and then its page is freed

    @classmethod
    def attention(
        cls, name: str, kv_heads: int, head_dim: int, first_head: int = 0, dtype: str = "float16"
    ) -> "LayerCacheSpec":
        """The KV of an attention layer: keys, then values. In int8, each head's features are followed by its scale."""
        shape = 2, kv_heads, head_dim + KV_SCALE_BYTES * (dtype == "int8")
        return cls(name, "pages", shape, dtype, 1, (1,), first_head)

    @property
    def head_dim(self) -> int:
        return self.shape[2] - KV_SCALE_BYTES * (self.dtype == "int8")

    @property
    def heads(self) -> range:
        count = self.shape[self.axis] // sum(self.head_widths) if self.head_widths else 1
        return range(self.first_head, self.first_head + count)

    def narrowed(self, heads: range) -> "LayerCacheSpec":
        if heads == self.heads:
            return self
        shape = *self.shape[: self.axis], len(heads) * sum(self.head_widths), *self.shape[self.axis + 1 :]
        return self._replace(shape=shape, first_head=heads.start)

    def index_of(self, part: "LayerCacheSpec") -> tuple[slice | Indices, ...]:
        """The index that picks a narrower spec's heads out of one value of this one."""
        if part == self:
            return ()
        starts = np.cumsum([0, *self.head_widths[:-1]]) * len(self.heads)
        first, end = part.heads.start - self.first_head, part.heads.stop - self.first_head
        sections = [
            start + np.arange(first * width, end * width) for start, width in zip(starts, self.head_widths, strict=True)
        ]
        return *[slice(None)] * self.axis, np.concatenate(sections)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def cells_of(pages: list[int], page_size: int, start: int, stop: int) -> Indices:
    """The cells (`page * page_size + offset`) in which a block table has the positions from `start` up to `stop`."""
    first_page, first_offset = divmod(start, page_size)
    used = np.array(pages[first_page : -(-stop // page_size)], np.int64)
    index, offset = np.divmod(np.arange(first_offset, first_offset + stop - start), page_size)
    cells: Indices = used[index] * page_size + offset
    return cells


def block_sums(data: memoryview) -> BlockSums:
    """The sum of the 64-bit words in each block. A last one that is not whole is padded with zeros."""
    whole = len(data) - len(data) % SUM_BLOCK_BYTES
    rest = bytes(data[whole:]) + bytes(-len(data) % SUM_BLOCK_BYTES)
    blocks = (np.frombuffer(each, np.uint64).reshape(-1, SUM_BLOCK_BYTES // 8) for each in (data[:whole], rest))
    return np.concatenate([each.sum(axis=1) for each in blocks])


class PagesAndSlot(Protocol):
    """The part of a block table that every rank knows."""

    @property
    def pages(self) -> list[int]: ...

    @property
    def window_pages(self) -> list[int]:
        """The pages of the layers that have a sliding window. Entries before the window's start mean nothing."""

    @property
    def slot(self) -> int: ...


class LayerCacheStore(Protocol):
    """One state's memory, in whatever layout suits the backend.

    A cell is a slot's number, or `page * page_size + offset`. Values are `[cells, *spec.shape]`.
    """

    def read(self, cells: Indices) -> NDArray[Any]: ...

    def write(self, cells: Indices, values: NDArray[Any]) -> None: ...

    def copy(self, sources: Indices, targets: Indices) -> None: ...


class PageCopier(Protocol):
    """Copies between the portable form and pages that each have the shape of a tile, and returns its `block_sums`."""

    def read(self, pages: Indices, into: memoryview) -> BlockSums: ...

    def write(self, pages: Indices, data: memoryview) -> BlockSums: ...


class PagedStore(LayerCacheStore, Protocol):
    """Cells are `[tiles, positions]`, keys `[tiles, heads, head_dim, positions]`, and values
    `[tiles, heads, positions, head_dim]`. The last two have the spec's type."""

    def read_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None: ...

    def write_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None: ...

    @classmethod
    def page_copier(cls, parts: Sequence[tuple[Self, slice]]) -> PageCopier | None:
        """Returns a fast copier for those heads of those stores together, if their layout allows one."""
