"""The KV pool's memory, in the layouts that the CPU kernels read. The system commits it as it is first used."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from model_engine.backends.cpu.kernels.page_copy import LINE_BYTES, read_pages, write_pages
from model_engine.backends.cpu.target import PANEL
from model_engine.cache.state import SUM_BLOCK_BYTES, BlockSums, Indices, LayerCacheSpec, PageCopier


class CpuPagedKvStore:
    """Each page of each head is laid out as the right-hand side of a matmul, as `kernels.paged_kv` describes."""

    def __init__(self, spec: LayerCacheSpec, pages: int, page_size: int) -> None:
        _, heads, head_dim = spec.shape
        self._page_size = page_size
        size = pages * heads * head_dim * page_size
        self.keys = aligned_zeros(size, spec.dtype).reshape(pages, heads, head_dim, page_size)
        self.values = aligned_zeros(size, spec.dtype).reshape(pages, heads, page_size, head_dim)

    def read(self, cells: Indices) -> NDArray[Any]:
        pages, offsets = np.divmod(cells, self._page_size)
        return np.stack([self.keys[pages, :, :, offsets], self.values[pages, :, offsets]], axis=1)

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        pages, offsets = np.divmod(cells, self._page_size)
        self.keys[pages, :, :, offsets] = values[:, 0]
        self.values[pages, :, offsets] = values[:, 1]

    def copy(self, sources: Indices, targets: Indices) -> None:
        self.write(targets, self.read(sources))

    def read_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        pages, offsets = np.divmod(cells, self._page_size)
        keys[:] = self.keys[pages, heads, :, offsets].transpose(0, 2, 3, 1)
        values[:] = self.values[pages, heads, offsets].transpose(0, 2, 1, 3)

    def write_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        pages, offsets = np.divmod(cells, self._page_size)
        self.keys[pages, heads, :, offsets] = keys.transpose(0, 3, 1, 2)
        self.values[pages, heads, offsets] = values.transpose(0, 2, 1, 3)

    @classmethod
    def page_copier(cls, parts: Sequence[tuple[Self, slice]]) -> PageCopier | None:
        views = [array[:, heads] for store, heads in parts for array in (store.keys, store.values)]
        return None if any(view.strides[1] % LINE_BYTES for view in views) else _PageCopier(views)


class _PageCopier:
    def __init__(self, views: Sequence[NDArray[Any]]) -> None:
        self._strips = np.array([(view.ctypes.data, view.strides[0], view[0].nbytes) for view in views], np.int64)
        self._pages, self._page_bytes = len(views[0]), sum(view[0].nbytes for view in views)
        assert not (self._strips % LINE_BYTES).any()

    def read(self, pages: Indices, into: memoryview) -> BlockSums:
        if _address_of(into) % LINE_BYTES == 0:
            return self._copy(read_pages, pages, into)
        sums = self._copy(read_pages, pages, aligned := aligned_zeros(len(into), np.uint8).data)
        into[:] = aligned
        return sums

    def write(self, pages: Indices, data: memoryview) -> BlockSums:
        return self._copy(write_pages, pages, data)

    def _copy(self, kernel: Callable[..., None], pages: Indices, chunk: memoryview) -> BlockSums:
        assert len(chunk) == len(pages) * self._page_bytes  # the kernels check no bounds
        assert max(pages.tolist()) < self._pages
        kernel(self._strips, pages, _address_of(chunk), sums := np.zeros(-(-len(chunk) // SUM_BLOCK_BYTES), np.uint64))
        return sums


def _address_of(chunk: memoryview) -> int:
    return np.frombuffer(chunk, np.uint8).ctypes.data


class RecurrentStateStore:
    def __init__(self, spec: LayerCacheSpec, slots: int) -> None:
        assert spec.dtype == "float32"
        self.array = aligned_zeros(slots * math.prod(spec.shape), np.float32).reshape(slots, *spec.shape)

    def read(self, cells: Indices) -> NDArray[Any]:
        return self.array[cells]

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        self.array[cells] = values

    def copy(self, sources: Indices, targets: Indices) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.array[target] = self.array[source]


def aligned_zeros(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array that begins at a cache line, with a panel to spare after it, since a tile reads whole panels."""
    memory = np.zeros(size + PANEL + LINE_BYTES, dtype)
    start = -memory.ctypes.data % LINE_BYTES // memory.itemsize
    return memory[start : start + size]
