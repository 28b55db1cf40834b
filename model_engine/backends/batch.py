"""One step's input to the kernels. Each token is a row, and the scheduled chunks' rows follow one another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore, PagesAndSlot


class BatchChunk(Protocol):
    """The part of a scheduled chunk that every rank knows."""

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
    cells: Indices  # [rows], where in the pool each row's KV goes (vLLM's slot mapping)
    chunk_ids: Indices  # [rows], the index of each row's chunk
    row_bounds: Indices  # [chunks + 1], chunk i has the rows from row_bounds[i] up to row_bounds[i + 1]
    block_tables: Indices  # [chunks, pages], padded with zeros
    slots: Indices  # [chunks], each sequence's state slot
    stores: Mapping[LayerCacheSpec, LayerCacheStore]

    @classmethod
    def of(cls, chunks: Sequence[BatchChunk], pool: KvStorage) -> "Batch":
        block_tables = np.zeros((len(chunks), max(len(chunk.table.pages) for chunk in chunks)), np.int64)
        for row, chunk in zip(block_tables, chunks, strict=True):
            row[: len(chunk.table.pages)] = chunk.table.pages
        token_ids = [chunk.token_ids for chunk in chunks]
        counts = [len(ids) for ids in token_ids]
        bounds = [(chunk.table, chunk.start, chunk.start + count) for chunk, count in zip(chunks, counts, strict=True)]
        return cls(
            token_ids=np.concatenate(token_ids),
            positions=np.concatenate([np.arange(start, end) for _, start, end in bounds]),
            cells=np.concatenate([pool.cells(*each) for each in bounds]),
            chunk_ids=np.repeat(np.arange(len(chunks)), counts),
            row_bounds=np.cumsum([0, *counts]),
            block_tables=block_tables,
            slots=np.array([chunk.table.slot for chunk in chunks]),
            stores=pool.stores,
        )

    @classmethod
    def for_encoder(cls, rows: int, page_size: int, stores: Mapping[LayerCacheSpec, LayerCacheStore]) -> "Batch":
        """A batch for bidirectional attention: every row is given the last position, and so attends to all rows."""
        zeros = np.zeros(rows, np.int64)
        return cls(
            token_ids=zeros,
            positions=zeros + (rows - 1),
            cells=np.arange(rows),
            chunk_ids=zeros,
            row_bounds=np.array([0, rows]),
            block_tables=np.arange(-(-rows // page_size))[None],
            slots=zeros[:1],
            stores=stores,
        )
