"""The pool's bytes, and their portable form.

The portable form is logical: some states, each whole or narrowed to some of its heads, one after another. A slot is
their values as they are. A run of positions is, for each state, its keys and then its values, in tiles of `TILE`
positions; a run that is no multiple of that is one tile. Neither says anything about pages, ranks or a back end's
layout, so all may differ between a reader and a writer. A tile has the shape of a page of the default size on the
CPU, so there it is merely copied.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from model_engine.cache.state import Indices, PagedStore, StateSpec, Store, Table, Tiles, cells_of

TILE = 32


class Pool:
    def __init__(self, stores: Mapping[StateSpec, Store], page_size: int) -> None:
        self.stores = stores
        self.page_size = page_size
        self._by_name = {spec.name: (spec, store) for spec, store in stores.items()}

    def cells(self, table: Table, start: int, stop: int) -> Indices:
        return cells_of(table.pages, self.page_size, start, stop)

    def read_positions(self, state: Sequence[StateSpec], table: Table, positions: range, into: memoryview) -> None:
        tiles = self._tiles(table, positions)
        for store, heads, keys, values in self._laid_out(state, tiles, into):
            store.read_tiles(tiles, heads, keys, values)

    def write_positions(self, state: Sequence[StateSpec], table: Table, positions: range, data: memoryview) -> None:
        tiles = self._tiles(table, positions)
        for store, heads, keys, values in self._laid_out(state, tiles, data):
            store.write_tiles(tiles, heads, keys, values)

    def read_slot(self, table: Table) -> "SlotCopy":
        cells = np.array([table.slot])
        return SlotCopy({spec: store.read(cells)[0] for spec, store in self.stores.items() if spec.kind == "slot"})

    def write_slot(self, state: Sequence[StateSpec], table: Table, data: memoryview) -> None:
        cells = np.array([table.slot])
        for part, values in _values(state, data):
            spec, store = self._by_name[part.name]
            if part == spec:
                store.write(cells, values[None])
            else:
                whole = store.read(cells)
                whole[0][spec.index_of(part)] = values
                store.write(cells, whole)

    def copy(self, source: Table, target: Table, positions: range) -> None:
        from_cells, to_cells = (self.cells(table, positions.start, positions.stop) for table in (source, target))
        for spec, store in self.stores.items():
            if spec.kind == "slot":
                store.copy(np.array([source.slot]), np.array([target.slot]))
            elif positions:
                store.copy(from_cells, to_cells)

    def _tiles(self, table: Table, positions: range) -> Tiles:
        width = len(positions) if len(positions) % TILE else TILE
        cells = self.cells(table, positions.start, positions.stop).reshape(-1, width)
        are_pages = width == self.page_size and positions.start % width == 0
        return Tiles(cells, cells[:, 0] // width if are_pages else None)

    def _laid_out(
        self, state: Sequence[StateSpec], tiles: Tiles, data: memoryview
    ) -> Iterator[tuple[PagedStore, slice, NDArray[Any], NDArray[Any]]]:
        rest, (count, width) = np.frombuffer(data, "<u2"), tiles.cells.shape
        for part in state:
            (spec, store), (_, heads, head_dim) = self._by_name[part.name], part.shape
            first, size = part.first_head - spec.first_head, count * heads * head_dim * width
            keys = rest[:size].reshape(count, heads, head_dim, width)
            values = rest[size : 2 * size].reshape(count, heads, width, head_dim)
            yield cast(PagedStore, store), slice(first, first + heads), keys, values
            rest = rest[2 * size :]


class SlotCopy:
    """A slot as it was at one moment."""

    def __init__(self, values: Mapping[StateSpec, NDArray[Any]]) -> None:
        self._by_name = {spec.name: (spec, value) for spec, value in values.items()}

    def read(self, state: Sequence[StateSpec], into: memoryview) -> None:
        for part, values in _values(state, into):
            spec, whole = self._by_name[part.name]
            values[:] = whole[spec.index_of(part)]


def _values(state: Sequence[StateSpec], data: memoryview) -> Iterator[tuple[StateSpec, NDArray[Any]]]:
    for spec in state:
        yield spec, np.frombuffer(data[: spec.size_bytes], np.dtype(spec.dtype).newbyteorder("<")).reshape(spec.shape)
        data = data[spec.size_bytes :]
