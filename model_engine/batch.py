"""One step's tokens, laid out for the kernels: the spans' rows, one after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from model_engine.cache.pool import Pool
from model_engine.cache.state import Indices, StateSpec, Store, Table


class Rows(Protocol):
    """As much of a span as every rank knows."""

    @property
    def table(self) -> Table: ...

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
    stores: Mapping[StateSpec, Store]

    @classmethod
    def of(cls, plan: Sequence[Rows], pool: Pool) -> "Batch":
        block_tables = np.zeros((len(plan), max(len(span.table.pages) for span in plan)), np.int64)
        for row, span in zip(block_tables, plan, strict=True):
            row[: len(span.table.pages)] = span.table.pages
        token_ids = [span.token_ids for span in plan]
        counts = [len(ids) for ids in token_ids]
        bounds = [(span.table, span.start, span.start + count) for span, count in zip(plan, counts, strict=True)]
        return cls(
            token_ids=np.concatenate(token_ids),
            positions=np.concatenate([np.arange(start, end) for _, start, end in bounds]),
            cells=np.concatenate([pool.cells(*each) for each in bounds]),
            spans=np.repeat(np.arange(len(plan)), counts),
            row_bounds=np.cumsum([0, *counts]),
            block_tables=block_tables,
            slots=np.array([span.table.slot for span in plan]),
            stores=pool.stores,
        )

    @classmethod
    def whole(cls, rows: int, page_size: int, stores: Mapping[StateSpec, Store]) -> "Batch":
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
