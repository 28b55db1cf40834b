"""The KV cache's memory, and the portable form in which it travels between nodes.

The portable form is logical: some layers' states, each whole or narrowed to some of its heads, one after another. A
slot is their values as they are. A run of positions is, for each state, its keys and then its values, in tiles of
`TILE` positions; a run that is no multiple of that is one tile. Neither says anything about pages, ranks or a back
end's layout, so all of those may differ between sender and receiver. A tile has the shape of a page of the default size
on the CPU, so there it is merely copied. The states of one run either all have a sliding window, or none.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from model_engine.cache.device_buffers import DeviceBuffers, KvBuffer
from model_engine.cache.state import (
    BlockSums,
    Indices,
    LayerCacheSpec,
    LayerCacheStore,
    PageCopier,
    PagedStore,
    PagesAndSlot,
    cells_of,
)

TILE = 32


class KvStorage:
    device_buffers: DeviceBuffers | None = None  # only a pool that has them takes chunks outside the host's memory

    def __init__(self, stores: Mapping[LayerCacheSpec, LayerCacheStore], page_size: int) -> None:
        self.stores = stores
        self.page_size = page_size
        self.has_window = any(spec.window for spec in stores)
        self._by_name = {spec.name: (spec, store) for spec, store in stores.items()}
        self._copier = lru_cache(64)(self._new_copier)

    def cells(self, spec: LayerCacheSpec, table: PagesAndSlot, positions: range) -> Indices:
        return cells_of(_pages(spec, table), self.page_size, positions.start, positions.stop)

    def read_positions(
        self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, positions: range, into: KvBuffer
    ) -> BlockSums | None:
        """This and `write_positions` return the chunk's `block_sums`, if the copy has given them."""
        assert isinstance(into, memoryview)
        pages = self._whole_pages(state[0], table, positions)
        if pages is not None and (copier := self._copier(tuple(state))):
            return copier.read(pages, into)
        for store, tiles in self._laid_out(state, table, positions, into):
            store.read_tiles(*tiles)
        return None

    def write_positions(
        self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, positions: range, data: KvBuffer
    ) -> BlockSums | None:
        assert isinstance(data, memoryview)
        pages = self._whole_pages(state[0], table, positions)
        if pages is not None and (copier := self._copier(tuple(state))):
            return copier.write(pages, data)
        for store, tiles in self._laid_out(state, table, positions, data):
            store.write_tiles(*tiles)
        return None

    def read_slot(self, table: PagesAndSlot) -> "FrozenSlotState":
        cells = np.array([table.slot])
        return FrozenSlotState(
            {spec: store.read(cells)[0] for spec, store in self.stores.items() if spec.kind == "slot"}
        )

    def write_slot(self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, data: KvBuffer) -> None:
        cells = np.array([table.slot])
        for part, values in _values(state, data if isinstance(data, memoryview) else data.to_host()):
            spec, store = self._by_name[part.name]
            if part == spec:
                store.write(cells, values[None])
            else:
                whole = store.read(cells)
                whole[0][spec.index_of(part)] = values
                store.write(cells, whole)

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        for spec, store in self.stores.items():
            if spec.kind == "slot":
                store.copy(np.array([source.slot]), np.array([target.slot]))
            elif positions:
                store.copy(self.cells(spec, source, positions), self.cells(spec, target, positions))

    def _tiles(self, spec: LayerCacheSpec, table: PagesAndSlot, positions: range) -> Indices:
        """The cells of those positions, as `[tiles, positions]`."""
        return self.cells(spec, table, positions).reshape(-1, len(positions) if len(positions) % TILE else TILE)

    def _whole_pages(self, spec: LayerCacheSpec, table: PagesAndSlot, positions: range) -> Indices | None:
        """Returns the pages of those positions if each is exactly one tile, and otherwise None."""
        if self.page_size != TILE or positions.start % TILE or positions.stop % TILE:
            return None
        return np.array(_pages(spec, table)[positions.start // TILE : positions.stop // TILE], np.int64)

    def _new_copier(self, state: tuple[LayerCacheSpec, ...]) -> PageCopier | None:
        parts = list(map(self._place_of, state))
        return parts[0][0].page_copier(parts)

    def _place_of(self, part: LayerCacheSpec) -> tuple[PagedStore, slice]:
        spec, store = self._by_name[part.name]
        return cast(PagedStore, store), slice(part.heads.start - spec.first_head, part.heads.stop - spec.first_head)

    def _laid_out(
        self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, positions: range, data: memoryview
    ) -> Iterator[tuple[PagedStore, tuple[Indices, slice, NDArray[Any], NDArray[Any]]]]:
        cells = self._tiles(state[0], table, positions)
        width = cells.shape[1]
        for part in state:
            (store, own_heads), (_, heads, items) = self._place_of(part), part.shape
            size_bytes = len(positions) * part.size_bytes
            keys, values = np.frombuffer(data[:size_bytes], np.dtype(part.dtype).newbyteorder("<")).reshape(2, -1)
            yield (
                store,
                (cells, own_heads, keys.reshape(-1, heads, items, width), values.reshape(-1, heads, width, items)),
            )
            data = data[size_bytes:]


class FrozenSlotState:
    """A copy of a slot's recurrent state, which later steps do not change."""

    def __init__(self, values: Mapping[LayerCacheSpec, NDArray[Any]]) -> None:
        self._by_name = {spec.name: (spec, value) for spec, value in values.items()}

    def read(self, state: Sequence[LayerCacheSpec], into: KvBuffer) -> None:
        if not isinstance(into, memoryview):
            self.read(state, on_host := memoryview(bytearray(len(into))))
            return into.fill(on_host)
        for part, values in _values(state, into):
            spec, whole = self._by_name[part.name]
            values[:] = whole[spec.index_of(part)]
        return None


def _pages(spec: LayerCacheSpec, table: PagesAndSlot) -> list[int]:
    return table.window_pages if spec.window else table.pages


def _values(state: Sequence[LayerCacheSpec], data: memoryview) -> Iterator[tuple[LayerCacheSpec, NDArray[Any]]]:
    for spec in state:
        yield spec, np.frombuffer(data[: spec.size_bytes], np.dtype(spec.dtype).newbyteorder("<")).reshape(spec.shape)
        data = data[spec.size_bytes :]
