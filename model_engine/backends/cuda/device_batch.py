"""A batch's indices on the GPU, sent there in one copy.

A graph replays fixed addresses. So the fields are padded to the graph's numbers of rows and chunks, and whatever varies
in size comes last, in `heap`, where the others point. A row of padding has the cell -1, and belongs to an empty chunk.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_engine.backends.batch import Batch
from model_engine.backends.cuda.attention_plan import AttentionTiling, plan_attention
from model_engine.backends.cuda.transfers import upload, views_of


class BatchIndices(NamedTuple):
    """The fields of a `Batch`, in int32."""

    positions: Tensor
    rope_positions: Tensor
    ends: Tensor
    adapters: Tensor
    chunk_ids: Tensor
    cells: Tensor
    window_cells: Tensor
    row_bounds: Tensor
    starts: Tensor  # [chunks], each one's first position, or -1 if it is empty
    slots: Tensor
    heap: Tensor  # the block tables, and then each plan's items
    # For each tiling: where in the heap its items begin and their number, and then `AttentionPlan.partials`.
    plans: dict[AttentionTiling, tuple[Tensor, Tensor]]


class DeviceBatch:
    def __init__(
        self,
        batch: Batch,
        tilings: Sequence[AttentionTiling],
        device: torch.device,
        padded: tuple[int, int] | None = None,
        memory: Tensor | None = None,
    ) -> None:
        """`padded` is the numbers of rows and chunks. With `memory`, the caller must copy `arrays` there."""
        self.stores, self.positions = batch.stores, batch.positions
        self._batch, self._tilings, self._device, self._memory = batch, tilings, device, memory
        self._rows, self._chunks = padded or (len(batch.positions), len(batch.slots))

    @cached_property
    def indices(self) -> BatchIndices:
        """Sent only when a layer asks, which the LM head never does."""
        memory, plans = self._memory, 2 * len(self._tilings)
        *fields, heap = upload(self._device, *self.arrays) if memory is None else views_of(memory, self.arrays)
        by_tiling = dict(zip(self._tilings, zip(fields[:plans:2], fields[1:plans:2], strict=True), strict=True))
        return BatchIndices._make([*fields[plans:], heap, by_tiling])

    @cached_property
    def arrays(self) -> list[NDArray[np.int32]]:
        batch, rows, chunks = self._batch, self._rows, self._chunks
        arrays, heap = [], list[NDArray[Any]]([batch.block_tables.ravel()])
        for tiling in self._tilings:
            items, partials = plan_attention(batch, tiling)
            arrays += [np.array([sum(map(len, heap)), len(items)], np.int32), _padded(partials, rows, 0)]
            heap.append(items.ravel())
        return [
            *arrays,
            *(_padded(each, rows, 0) for each in (batch.positions, batch.rope_positions, batch.ends, batch.adapters)),
            _padded(batch.chunk_ids, rows, chunks - 1),
            *(_padded(batch.cells[kind], rows, -1) for kind in (0, -1)),
            _padded(batch.row_bounds, chunks + 1, batch.row_bounds[-1]),
            _padded(batch.positions[batch.row_bounds[:-1]], chunks, -1),
            _padded(batch.slots, chunks, 0),
            np.concatenate([*heap, [0]], dtype=np.int32),
        ]


def _padded(values: NDArray[Any], length: int, filler: int) -> NDArray[np.int32]:
    padded = np.empty((length, *values.shape[1:]), np.int32)
    padded[: len(values)], padded[len(values) :] = values, filler
    return padded
