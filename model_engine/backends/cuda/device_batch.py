"""A batch's indices on the GPU, sent there in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.batch import Batch
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore


@dataclass(frozen=True)
class DeviceBatch:
    positions: Tensor
    cells: Tensor
    chunk_ids: Tensor
    row_bounds: Tensor
    slots: Tensor
    tables: Tensor  # for each chunk, where its block table begins in `pages`
    pages: Tensor
    max_query_len: int  # the rows of the longest chunk
    stores: Mapping[LayerCacheSpec, LayerCacheStore]

    @classmethod
    def of(cls, batch: Batch, device: torch.device, padding: int = 0, memory: Tensor | None = None) -> "DeviceBatch":
        """Each row of padding is a chunk. In `memory`, batches with equal row and chunk counts get equal addresses."""
        chunks, zeros, counting = len(batch.slots), np.zeros(padding, np.int64), np.arange(padding)
        fields: list[list[Indices]] = [
            [batch.positions, zeros - 1],
            [batch.cells, zeros],
            [batch.chunk_ids, chunks + counting],
            [batch.row_bounds, batch.row_bounds[-1] + 1 + counting],
            [batch.slots, zeros],
            [np.arange(chunks) * batch.block_tables.shape[1], zeros],
            [batch.block_tables.ravel(), np.zeros(1, np.int64)],
        ]
        sizes = [sum(map(len, field)) for field in fields]
        # Each field is padded to 16 bytes, since Triton compiles a kernel again for each alignment of its pointers.
        padded = [(*field, np.zeros(size % 2, np.int64)) for field, size in zip(fields, sizes, strict=True)]
        packed = torch.from_numpy(np.concatenate([part for field in padded for part in field]))
        packed = packed.to(device) if memory is None else memory[: len(packed)].copy_(packed)
        parts = torch.split(packed, [size + size % 2 for size in sizes])
        positions, cells, chunk_ids, bounds, slots, tables, pages = (p[:n] for p, n in zip(parts, sizes, strict=True))
        max_query_len = int(np.diff(batch.row_bounds).max(initial=1))
        return cls(positions, cells, chunk_ids, bounds, slots, tables, pages, max_query_len, batch.stores)
