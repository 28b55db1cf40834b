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
    """The fields of a `Batch`, with its block tables as `tables` and `pages`."""

    positions: Tensor
    rope_positions: Tensor
    ends: Tensor
    adapters: Tensor
    cells: Tensor
    row_bounds: Tensor
    chunk_ids: Tensor
    slots: Tensor
    tables: Tensor  # [kinds, chunks], where each block table begins in `pages`
    pages: Tensor
    max_query_len: int  # the rows of the longest chunk
    stores: Mapping[LayerCacheSpec, LayerCacheStore]

    @classmethod
    def of(cls, batch: Batch, device: torch.device, padding: int = 0, memory: Tensor | None = None) -> "DeviceBatch":
        """Each row of padding is a chunk. In `memory`, batches with equal row and chunk counts get equal addresses."""
        (kinds, chunks, pages), counting = batch.block_tables.shape, np.arange(padding)
        zeros, zeros_by_kind = 0 * counting, np.zeros((kinds, padding), np.int64)
        fields: dict[str, Indices] = {
            "positions": np.append(batch.positions, zeros - 1),
            "rope_positions": np.vstack([batch.rope_positions, np.zeros((padding, 3), np.int64)]),
            "ends": np.append(batch.ends, zeros),
            "adapters": np.append(batch.adapters, zeros),
            "cells": np.hstack([batch.cells, zeros_by_kind]),
            "row_bounds": np.append(batch.row_bounds, batch.row_bounds[-1] + 1 + counting),
            "chunk_ids": np.append(batch.chunk_ids, chunks + counting),
            "slots": np.append(batch.slots, zeros),
            "tables": np.hstack([np.arange(kinds * chunks).reshape(kinds, chunks) * pages, zeros_by_kind]),
            "pages": np.append(batch.block_tables, 0),
        }
        # Each field is padded to 16 bytes, since Triton compiles a kernel again for each alignment of its pointers.
        padded = [np.append(field, np.zeros(field.size % 2, np.int64)) for field in fields.values()]
        packed = torch.from_numpy(np.concatenate(padded))
        packed = packed.to(device) if memory is None else memory[: len(packed)].copy_(packed)
        parts = zip(fields.items(), torch.split(packed, list(map(len, padded))), strict=True)
        tensors = {name: part[: field.size].view(field.shape) for (name, field), part in parts}
        return cls(**tensors, max_query_len=int(np.diff(batch.row_bounds).max(initial=1)), stores=batch.stores)
