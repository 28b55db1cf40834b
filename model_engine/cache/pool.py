"""The pool's bytes, and their portable form.

The portable form is logical. Paged state is one record for each position, which holds every layer's
value in the order of the specs; slot state is one such record for the whole sequence. Neither says
anything about pages or about a back end's layout, so both may differ between a reader and a writer.
"""

from collections.abc import Mapping

import numpy as np

from model_engine.cache.block_table import BlockTable
from model_engine.cache.state import Indices, StateSpec, Store, cells_of


class Pool:
    def __init__(self, stores: Mapping[StateSpec, Store], page_size: int) -> None:
        self.stores = stores
        self.page_size = page_size
        self._paged = _Records({spec: store for spec, store in stores.items() if spec.kind == "pages"})
        self._slotted = _Records({spec: store for spec, store in stores.items() if spec.kind == "slot"})

    def cells(self, table: BlockTable, start: int, stop: int) -> Indices:
        return cells_of(table.pages, self.page_size, start, stop)

    def read_positions(self, table: BlockTable, start: int, stop: int) -> memoryview:
        return self._paged.read(self.cells(table, start, stop))

    def write_positions(self, table: BlockTable, start: int, stop: int, data: memoryview) -> None:
        self._paged.write(self.cells(table, start, stop), data)

    def read_slot(self, table: BlockTable) -> memoryview:
        return self._slotted.read(np.array([table.slot]))

    def write_slot(self, table: BlockTable, data: memoryview) -> None:
        self._slotted.write(np.array([table.slot]), data)

    def copy(self, source: BlockTable, target: BlockTable, positions: range) -> None:
        from_cells, to_cells = (self.cells(table, positions.start, positions.stop) for table in (source, target))
        for spec, store in self.stores.items():
            if spec.kind == "slot":
                store.copy(np.array([source.slot]), np.array([target.slot]))
            elif positions:
                store.copy(from_cells, to_cells)


class _Records:
    def __init__(self, stores: Mapping[StateSpec, Store]) -> None:
        self._stores = stores
        self._dtype = np.dtype([(spec.name, spec.dtype, spec.shape) for spec in stores]).newbyteorder("<")

    def read(self, cells: Indices) -> memoryview:
        records = np.empty(len(cells), self._dtype)
        for spec, store in self._stores.items():
            records[spec.name] = store.read(cells)
        return records.view(np.uint8).data

    def write(self, cells: Indices, data: memoryview) -> None:
        records = np.frombuffer(data, self._dtype, len(cells))
        for spec, store in self._stores.items():
            store.write(cells, records[spec.name])
