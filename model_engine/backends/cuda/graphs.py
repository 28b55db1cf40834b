"""CUDA graphs for decode steps, whose kernels take longer to launch one by one than to run.

There is a graph for each of a few batch sizes, and a step is padded up to the next size.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.batch import Batch
from model_engine.backends.cuda.device_batch import DeviceBatch

Forward: TypeAlias = Callable[[Tensor, DeviceBatch], Tensor]

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_TABLE_ENTRIES = 1 << 20


class CudaGraphs:
    def __init__(self, forward: Forward, x: Tensor, batch: Batch, max_rows: int) -> None:
        """Records every graph on rows of padding, which leave the KV pool unchanged."""
        sizes = [size for size, below in zip(_SIZES, (0, *_SIZES), strict=False) if below < max_rows]
        self._input, self._output = (x.new_zeros((sizes[-1], x.shape[1])) for _ in range(2))
        self._indices = x.new_zeros(_MAX_TABLE_ENTRIES + 8 * _SIZES[-1], dtype=torch.int64)
        none = np.zeros(0, np.int64)
        empty = replace(batch, positions=none, cells=none, chunk_ids=none, slots=none, row_bounds=np.zeros(1, np.int64))
        memory_pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        self._replays = {size: self._record(forward, empty, size, memory_pool) for size in reversed(sizes)}

    def run(self, x: Tensor, batch: Batch) -> Tensor | None:
        """Replays the smallest graph that fits the batch, or returns None if none does."""
        size = min((size for size in self._replays if size >= len(x)), default=None)
        if size is None or len(x) > len(batch.slots) or batch.block_tables.size > _MAX_TABLE_ENTRIES:
            return None
        DeviceBatch.of(batch, x.device, size - len(x), self._indices)
        self._input[: len(x)] = x
        self._replays[size]()
        return self._output[: len(x)]

    def _record(self, forward: Forward, empty: Batch, size: int, memory_pool: Any) -> Callable[[], None]:
        batch = DeviceBatch.of(empty, self._input.device, size, self._indices)

        def step() -> None:
            self._output[:size] = forward(self._input[:size], batch)

        if memory_pool is None:  # in Triton's interpreter
            return step
        step()  # a kernel cannot be compiled during a recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory_pool):
            step()
        return graph.replay
