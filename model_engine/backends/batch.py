"""One step's tokens, laid out for the kernels: the spans' rows, one after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from model_engine.cache.kv_pool import KvPool
from model_engine.cache.state import Indices, PagesAndSlot, StateSpec, StateStore


class ChunkRows(Protocol):
    """As much of a span as every rank knows."""

    @property
    def table(self) -> PagesAndSlot: ...

    @property
    def start(self) -> int: ...

    @property
    def token_ids(self) -> list[int]: ...


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Indices  # [rows]
    positions: Indices  # [rows]
    cells: Indices  # [rows], where each row's paged state goes
    spans: Indices  # [rows], which span each row is of
    row_bounds: Indices  # [spans + 1], span i has the rows from row_bounds[i] up to row_bounds[i + 1]
    block_tables: Indices  # [spans, pages], padded with zeros
    slots: Indices  # [spans]
    stores: Mapping[StateSpec, StateStore]

    @classmethod
    def of(cls, plan: Sequence[ChunkRows], pool: KvPool) -> "Batch":
        block_tables = np.zeros((len(plan), max(len(chunk.table.pages) for chunk in plan)), np.int64)
        for row, chunk in zip(block_tables, plan, strict=True):
            row[: len(chunk.table.pages)] = chunk.table.pages
        token_ids = [chunk.token_ids for chunk in plan]
        counts = [len(ids) for ids in token_ids]
        bounds = [(chunk.table, chunk.start, chunk.start + count) for chunk, count in zip(plan, counts, strict=True)]
        return cls(
            token_ids=np.concatenate(token_ids),
            positions=np.concatenate([np.arange(start, end) for _, start, end in bounds]),
            cells=np.concatenate([pool.cells(*each) for each in bounds]),
            spans=np.repeat(np.arange(len(plan)), counts),
            row_bounds=np.cumsum([0, *counts]),
            block_tables=block_tables,
            slots=np.array([chunk.table.slot for chunk in plan]),
            stores=pool.stores,
        )

    @classmethod
    def whole(cls, rows: int, page_size: int, stores: Mapping[StateSpec, StateStore]) -> "Batch":
        """An encoder's rows, in stores of its own. Each stands at the last position, and so attends to all."""
        zeros = np.zeros(rows, np.int64)
        return cls(
            token_ids=zeros,
            positions=zeros + (rows - 1),
            cells=np.arange(rows),
            spans=zeros,
            row_bounds=np.array([0, rows]),
            block_tables=np.arange(-(-rows // page_size))[None],
            slots=zeros[:1],
            stores=stores,
        )
