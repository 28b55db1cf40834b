"""Traces layers into a list of kernel calls, which then runs with no Python between them.

A layer's Python runs once, on symbolic tensors, and each of its operations adds a kernel call. As soon as Python frees
a tensor, its memory goes to the next tensor of that width, so all layers work in the same few buffers.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.batch import Batch
from model_engine.backends.cpu.kernels.jit import Floats, KernelArgsStruct, KernelStepArgs
from model_engine.backends.cpu.kernels.work_sharing import SPENT_NS
from model_engine.backends.cpu.kernels.workspace import pitch
from model_engine.backends.cpu.stores import aligned_zeros
from model_engine.backends.cpu.thread_pool import KernelThreadPool
from model_engine.backends.interface import Layer, Map
from model_engine.cache.state import Indices

_SPARE_ROWS = 15  # AMX reads whole tiles of 16 rows


class KernelCall:
    """A kernel with its arguments. Its work is `units + rows * units_per_row` units, which the threads divide."""

    def __init__(self, kernel: Any, operands: tuple[Any, ...], *, units: int = 0, units_per_row: int = 0) -> None:
        self.name: str = kernel.__name__
        self.operands = KernelArgsStruct(operands)
        self.row = kernel.address, self.operands.address, units, units_per_row, 0


def call_table(calls: Sequence[KernelCall]) -> Indices:
    """The table that `KernelThreadPool.run` takes. It holds addresses, and so is valid only while the calls live."""
    return np.array([call.row for call in calls], np.int64)


@dataclass(frozen=True)
class SymbolicTensor:
    """Stands for a tensor of any number of rows."""

    trace: "KernelCallRecorder"
    offset: int  # in the workspace, as `kernels.workspace` counts it
    width: int
    height: int = 1  # rows for each token


class _SymbolicTensorLocation(NamedTuple):
    """Where a symbolic tensor lies. Unlike the tensor itself, it does not keep that memory from being reused."""

    offset: int
    width: int


class KernelCallRecorder:
    def __init__(self) -> None:
        self.calls: list[KernelCall] = []
        self.callbacks: list[tuple[int, Map, _SymbolicTensorLocation]] = []  # each runs before the call with that index
        self.floats_per_row = 0
        self._free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self.scratch = cache(partial(aligned_zeros, dtype=np.float32))  # layers share the floats of one size

    def tensor(self, width: int, height: int = 1) -> SymbolicTensor:
        if not (free := self._free[width, height]):
            free.append(self.floats_per_row)
            self.floats_per_row += pitch(width) * height
        x = SymbolicTensor(self, free.pop(), width, height)
        weakref.finalize(x, free.append, x.offset)
        return x

    def add(self, kernel: Any, operands: tuple[Any, ...], *, units: int = 0, units_per_row: int = 0) -> None:
        self.calls.append(KernelCall(kernel, operands, units=units, units_per_row=units_per_row))

    def add_callback(self, function: Map, x: SymbolicTensor) -> SymbolicTensor:
        self.callbacks.append((len(self.calls), function, _SymbolicTensorLocation(x.offset, x.width)))
        return x


class TracedLayerStack:
    """A layer stack. It is traced at its first run, once weights and KV pool have addresses, and is tied to them."""

    def __init__(self, layers: Sequence[Layer], threads: KernelThreadPool) -> None:
        self._layers = layers
        self._threads = threads
        self._workspace = aligned_zeros(0, np.float32)
        self._trace: KernelCallRecorder | None = None

    def __call__(self, x: Floats, batch: Batch, on_progress: Callable[[], None]) -> Floats:
        trace, rows = self._trace or self._record(x.shape[1], batch), len(x)
        if len(self._workspace) < (size := (rows + _SPARE_ROWS) * trace.floats_per_row):
            self._workspace = aligned_zeros(size, np.float32)
        self._rows_of(self._input, rows)[:] = x
        views = cache(partial(self._rows_of, rows=rows))
        callbacks = [(stop, partial(function, views(buffer))) for stop, function, buffer in trace.callbacks]
        self._threads.run(self._table, _step_args(batch, rows, self._workspace), on_progress, callbacks)
        return self._rows_of(self._output, rows)

    def take_times(self) -> list[tuple[KernelCall, float]]:
        """The seconds spent on each kernel call since this was last called."""
        assert self._trace is not None
        times_s, self._table[:, SPENT_NS] = self._table[:, SPENT_NS] / 1e9, 0
        return list(zip(self._trace.calls, times_s.tolist(), strict=True))

    def _record(self, width: int, batch: Batch) -> KernelCallRecorder:
        self._trace = trace = KernelCallRecorder()
        self._input = self._output = trace.tensor(width)
        for layer in self._layers:
            self._output = layer(self._output, batch)
        self._table = call_table(trace.calls)
        return trace

    def _rows_of(self, x: SymbolicTensor | _SymbolicTensorLocation, rows: int) -> Floats:
        return self._workspace[x.offset * rows :][: rows * pitch(x.width)].reshape(rows, -1)[:, : x.width]


def _step_args(batch: Batch, rows: int, workspace: Floats) -> KernelStepArgs:
    kinds, chunks, pages = batch.block_tables.shape
    tables = (np.arange(kinds)[:, None] * chunks + batch.chunk_ids) * pages
    by_row = batch.positions, batch.rope_positions, batch.ends, batch.adapters, batch.cells
    return KernelStepArgs(rows, 0, rows, workspace, *by_row, batch.block_tables, tables, batch.slots[batch.chunk_ids])
