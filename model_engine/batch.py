"""One step's tokens, laid out for the kernels: the spans' rows, one after another."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from model_engine.cache.pool import Pool
from model_engine.cache.state import Indices, StateSpec, Store
from model_engine.step import Span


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
    def of(cls, plan: list[Span], pool: Pool) -> "Batch":
        block_tables = np.zeros((len(plan), max(len(span.table.pages) for span in plan)), np.int64)
        for row, span in zip(block_tables, plan, strict=True):
            row[: len(span.table.pages)] = span.table.pages
        counts = [span.end - span.start for span in plan]
        return cls(
            token_ids=np.concatenate([span.token_ids for span in plan]),
            positions=np.concatenate([np.arange(span.start, span.end) for span in plan]),
            cells=np.concatenate([pool.cells(span.table, span.start, span.end) for span in plan]),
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
