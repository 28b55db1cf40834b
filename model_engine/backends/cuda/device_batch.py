"""A batch's indices on the device. They get there in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.batch import Batch
from model_engine.cache.state import Indices, StateSpec, StateStore


@dataclass(frozen=True)
class DeviceBatch:
    positions: Tensor
    cells: Tensor
    spans: Tensor
    row_bounds: Tensor
    slots: Tensor
    tables: Tensor  # for each span, where its block table begins in `pages`
    pages: Tensor
    longest_span: int
    stores: Mapping[StateSpec, StateStore]

    @classmethod
    def of(cls, batch: Batch, device: torch.device, padding: int = 0, memory: Tensor | None = None) -> "DeviceBatch":
        """Each row of padding is a span. In `memory`, batches of as many rows and spans get the same addresses."""
        spans, zeros, counting = len(batch.slots), np.zeros(padding, np.int64), np.arange(padding)
        fields: list[list[Indices]] = [
            [batch.positions, zeros - 1],
            [batch.cells, zeros],
            [batch.spans, spans + counting],
            [batch.row_bounds, batch.row_bounds[-1] + 1 + counting],
            [batch.slots, zeros],
            [np.arange(spans) * batch.block_tables.shape[1], zeros],
            [batch.block_tables.ravel(), np.zeros(1, np.int64)],
        ]
        sizes = [sum(map(len, field)) for field in fields]
        # Triton compiles a kernel again for each way in which its pointers are aligned.
        evened = [
            part for field, size in zip(fields, sizes, strict=True) for part in (*field, np.zeros(size % 2, np.int64))
        ]
        packed = torch.from_numpy(np.concatenate(evened))
        packed = packed.to(device) if memory is None else memory[: len(packed)].copy_(packed)
        parts = torch.split(packed, [size + size % 2 for size in sizes])
        positions, cells, span_of, bounds, slots, tables, pages = (p[:n] for p, n in zip(parts, sizes, strict=True))
        longest_span = int(np.diff(batch.row_bounds).max(initial=1))
        return cls(positions, cells, span_of, bounds, slots, tables, pages, longest_span, batch.stores)
