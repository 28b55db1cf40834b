"""Runs a stack of layers from CUDA graphs, since a step's kernels take longer to launch than many of them take to run.

There is a graph for each of a few numbers of rows, and a step is padded to the next. The kernels read all else about a
batch from memory, so one graph serves decodes, drafts and prefills in any mixture.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton_common.errors import SetupError, first_line
from model_engine.backends.batch import Batch
from model_engine.backends.cuda.attention_plan import AttentionTiling
from model_engine.backends.cuda.deferred import computed
from model_engine.backends.cuda.device_batch import DeviceBatch
from model_engine.backends.cuda.transfers import staged
from model_engine.backends.interface import Layer

logger = logging.getLogger(__name__)

_SIZES = 1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 2305, 128)  # a larger step outlasts its launches
_MAX_TABLE_ENTRIES = 1 << 21
_PLAN_ENTRIES = 1 << 16  # hold an attention plan, or the fields of the rows


class GraphedLayers:
    """A layer stack. It records its graphs at its first run, when the KV pool has its addresses."""

    def __init__(
        self,
        layers: Sequence[Layer],
        tilings: Sequence[AttentionTiling],
        rows: int,
        chunks: int,
        *,
        has_collectives: bool = False,
    ) -> None:
        """Graphs cover steps of up to that many rows, which may be none, and chunks.

        Ranks whose layers have collectives must all pad a step alike, so none of them may go on without graphs.
        """
        self._has_collectives = has_collectives
        self._layers, self._tilings, self._max_chunks = layers, tilings, chunks
        self._unrecorded = [size for below, size in pairwise((0, *_SIZES)) if below < rows]
        self._replays: dict[int, Callable[[], None]] = {}

    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        if sizes := self._unrecorded:
            self._unrecorded = []
            try:
                self._record_all(sizes, x, batch)
            except RuntimeError as error:
                if self._has_collectives:
                    raise SetupError(f"This rank cannot record its CUDA graphs: {first_line(error)}.") from error
                logger.warning("steps run without CUDA graphs, which could not be recorded (%s)", first_line(error))
        if (out := self._replay(x, batch)) is None:
            out = self._forward(x.contiguous(), DeviceBatch(batch, self._tilings, x.device))
        on_progress()
        return out

    def _replay(self, x: Tensor, batch: Batch) -> Tensor | None:
        size = min((size for size in self._replays if size >= len(x)), default=None)
        if size is None or len(batch.slots) > self._max_chunks or batch.block_tables.size > _MAX_TABLE_ENTRIES:
            return None
        indices = staged(self._padded(batch, size).arrays, x.device)
        self._indices[: len(indices)].copy_(indices, non_blocking=True)
        self._input[: len(x)] = x
        if len(x) < size:  # or rows that earlier steps have left would choose experts, whose weights would be read
            self._input[len(x) : size] = 0
        self._replays[size]()
        return self._output[: len(x)]

    def _record_all(self, sizes: list[int], x: Tensor, batch: Batch) -> None:
        """Records on rows of padding, which leave the KV pool unchanged. The largest is first, and lends its memory."""
        none = np.zeros(0, np.int64)
        empty = Batch.of_text(none, none, batch.block_tables[:, :0], 1, none, batch.stores)
        self._input = x.new_zeros((sizes[-1], x.shape[1]))
        entries = _MAX_TABLE_ENTRIES + _PLAN_ENTRIES * (1 + len(self._tilings))
        self._indices = x.new_zeros(entries, dtype=torch.int32).view(torch.uint8)
        width = self._forward(self._input[:1], DeviceBatch(empty, self._tilings, x.device, (1, 1))).shape[1]
        self._output = x.new_zeros((sizes[-1], width))  # the last stage drops the side inputs
        gc.collect()  # now, since to free a graph or mapped memory during a recording would spoil it
        memory_pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        self._replays = {size: self._record(self._padded(empty, size), size, memory_pool) for size in reversed(sizes)}

    def _record(self, batch: DeviceBatch, size: int, memory_pool: Any) -> Callable[[], None]:
        def step() -> None:
            self._output[:size] = self._forward(self._input[:size], batch)

        if memory_pool is None:  # in Triton's interpreter
            return step
        indices = staged(batch.arrays, self._input.device)
        self._indices[: len(indices)] = indices
        step()  # a kernel cannot be compiled during a recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def _padded(self, batch: Batch, size: int) -> DeviceBatch:
        padded = size, min(size, self._max_chunks) + 1
        return DeviceBatch(batch, self._tilings, self._input.device, padded, self._indices)

    def _forward(self, x: Tensor, batch: Any) -> Tensor:
        for layer in self._layers:
            x = computed(layer(x, batch))
        return x
