"""One step's input to the kernels. Each token is a row, and the scheduled chunks' rows follow one another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from baton_common.protocol.messages import MediaItem
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore, PagesAndSlot


@dataclass(frozen=True, slots=True)
class SequenceInputs:
    """What a sequence's KV depends on, besides its tokens."""

    adapter: int = 0
    media_items: tuple[MediaItem, ...] = ()
    rope_offset: int = 0  # where in the rotary table its position 0 is


class BatchChunk(Protocol):
    """The part of a scheduled chunk that every rank knows."""

    @property
    def table(self) -> PagesAndSlot: ...

    @property
    def start(self) -> int: ...

    @property
    def token_ids(self) -> list[int]: ...

    @property
    def inputs(self) -> SequenceInputs: ...


@dataclass(frozen=True, slots=True)
class Batch:
    """`cells` and `block_tables` begin with an axis for the kind of layer: first full attention, last sliding."""

    token_ids: Indices  # [rows]
    positions: Indices  # [rows]
    rope_positions: Indices  # [rows, 3]: time, height and width, which are equal for text
    ends: Indices  # [rows], the position after the last that a row sees where attention is bidirectional
    adapters: Indices  # [rows]
    cells: Indices  # [kinds, rows], where in the pool each row's KV goes (vLLM's slot mapping)
    chunk_ids: Indices  # [rows], the index of each row's chunk
    row_bounds: Indices  # [chunks + 1], chunk i has the rows from row_bounds[i] up to row_bounds[i + 1]
    block_tables: Indices  # [kinds, chunks, pages], padded with zeros
    slots: Indices  # [chunks], each sequence's state slot
    stores: Mapping[LayerCacheSpec, LayerCacheStore]
    token_types: Indices  # [rows], 1 in the second text of a cross-encoder's pair

    @classmethod
    def of(cls, chunks: Sequence[BatchChunk], pool: KvStorage) -> "Batch":
        kinds = [[chunk.table.pages for chunk in chunks]]
        kinds += [[chunk.table.window_pages for chunk in chunks]] if pool.has_window else []
        block_tables = np.zeros((len(kinds), len(chunks), max(map(len, kinds[0]))), np.int64)
        for kind, tables in enumerate(kinds):
            for number, pages in enumerate(tables):
                block_tables[kind, number, : len(pages)] = pages
        token_ids = [chunk.token_ids for chunk in chunks]
        starts, counts = [chunk.start for chunk in chunks], [len(ids) for ids in token_ids]
        slots = np.array([chunk.table.slot for chunk in chunks])
        batch = cls.of_text(starts, counts, block_tables, pool.page_size, slots, pool.stores)
        batch.token_ids[:] = np.concatenate(token_ids)
        for chunk, first_row, count in zip(chunks, batch.row_bounds, counts, strict=False):
            if chunk.inputs != _PLAIN:
                batch._apply(chunk.inputs, slice(first_row, first_row + count))
        return batch

    @classmethod
    def of_text(
        cls,
        starts: Sequence[int] | Indices,
        counts: Sequence[int] | Indices,
        block_tables: Indices,
        page_size: int,
        slots: Indices,
        stores: Mapping[LayerCacheSpec, LayerCacheStore],
    ) -> "Batch":
        """Chunks of those first positions and lengths, whose token ids are zeros."""
        row_bounds, chunk_ids = np.cumsum([0, *counts]), np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(chunk_ids)) + (np.array(starts) - row_bounds[:-1])[chunk_ids]
        pages, offsets = np.divmod(positions, page_size)
        return cls(
            token_ids=np.zeros_like(positions),
            positions=positions,
            rope_positions=np.repeat(positions[:, None], 3, axis=1),
            ends=positions + 1,
            adapters=np.zeros_like(positions),
            cells=np.ascontiguousarray(block_tables[:, chunk_ids, pages]) * page_size + offsets,
            chunk_ids=chunk_ids,
            row_bounds=row_bounds,
            block_tables=block_tables,
            slots=slots,
            stores=stores,
            token_types=np.zeros_like(positions),
        )

    @classmethod
    def for_encoder(
        cls, rows: int, page_size: int, stores: Mapping[LayerCacheSpec, LayerCacheStore], columns: int | None = None
    ) -> "Batch":
        """One chunk whose rows all see each other. With `columns` they are a grid of patches, for RoPE."""
        pages = np.arange(-(-rows // page_size))[None, None]
        batch = cls.of_text([0], [rows], pages, page_size, np.zeros(1, np.int64), stores)
        batch.ends[:] = rows
        if columns:
            batch.rope_positions[:] = _in_grid(batch.positions, columns)
        return batch

    def _apply(self, inputs: SequenceInputs, rows: slice) -> None:
        positions, rope_positions, ends = self.positions[rows], self.rope_positions[rows], self.ends[rows]
        self.adapters[rows] = inputs.adapter
        rope_positions += inputs.rope_offset
        for item in inputs.media_items:
            # A grid takes only as many of RoPE's positions as its longer side has tokens.
            tokens, columns = item.input_tokens, item.columns
            saved = tokens - max(columns, tokens // columns) if columns else 0
            if item.end <= positions[0]:  # as in every decode step
                rope_positions -= saved * len(item.starts)
                continue
            for start in item.starts:
                first, end = np.searchsorted(positions, [start, start + tokens])
                if item.bidirectional:
                    ends[first:end] = start + tokens
                if columns:
                    index = positions[first:end] - start
                    rope_positions[first:end] += _in_grid(index, columns) - index[:, None]
                    rope_positions[end:] -= saved


def _in_grid(index: Indices, columns: int) -> Indices:
    """The time, row and column of those cells of a grid."""
    return np.stack([0 * index, *np.divmod(index, columns)], axis=1)


_PLAIN = SequenceInputs()
