"""Layers as a list of kernel calls, which runs with no Python between them.

A layer's Python runs once, on symbols, and each operation that it makes adds an instruction. A symbol's memory is
given to the next of its width as soon as Python lets go of it, so all layers work in the same few buffers.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.batch import Batch
from model_engine.backends.cpu.kernels.jit import ArgsStruct, Floats, StepArgs
from model_engine.backends.cpu.kernels.work_sharing import SPENT_NS
from model_engine.backends.cpu.kernels.workspace import pitch
from model_engine.backends.cpu.stores import aligned_zeros
from model_engine.backends.cpu.thread_pool import ThreadPool
from model_engine.backends.interface import Layer, Map
from model_engine.cache.state import Indices

_SPARE_ROWS = 15  # AMX reads whole tiles


class KernelCall:
    def __init__(self, kernel: Any, operands: tuple[Any, ...], *, units: int = 0, units_per_row: int = 0) -> None:
        self.name: str = kernel.__name__
        self.operands = ArgsStruct(operands)
        self.row = kernel.address, self.operands.address, units, units_per_row, 0


def table_of(instructions: Sequence[KernelCall]) -> Indices:
    """It holds addresses, and is valid for as long as the instructions live."""
    return np.array([instruction.row for instruction in instructions], np.int64)


@dataclass(frozen=True)
class SymbolicTensor:
    """Stands for a tensor of any number of rows."""

    trace: "KernelTrace"
    place: int
    width: int


class _BufferSlice(NamedTuple):
    """Where a symbol was, without keeping its memory from others."""

    place: int
    width: int


class KernelTrace:
    def __init__(self) -> None:
        self.instructions: list[KernelCall] = []
        self.pauses: list[tuple[int, Map, _BufferSlice]] = []  # each before the instruction of that number
        self.floats_per_row = 0
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)

    def symbol(self, width: int) -> SymbolicTensor:
        if not (vacant := self._vacant[width]):
            vacant.append(self.floats_per_row)
            self.floats_per_row += pitch(width)
        symbol = SymbolicTensor(self, vacant.pop(), width)
        weakref.finalize(symbol, vacant.append, symbol.place)
        return symbol

    def add(self, kernel: Any, operands: tuple[Any, ...], *, units: int = 0, units_per_row: int = 0) -> None:
        self.instructions.append(KernelCall(kernel, operands, units=units, units_per_row=units_per_row))

    def pause(self, function: Map, x: SymbolicTensor) -> SymbolicTensor:
        self.pauses.append((len(self.instructions), function, _BufferSlice(x.place, x.width)))
        return x


class KernelProgram:
    """It is traced at its first run, when the weights and the pool have their addresses, and serves that pool only."""

    def __init__(self, layers: Sequence[Layer], team: ThreadPool) -> None:
        self._layers = layers
        self._team = team
        self._workspace = aligned_zeros(0, np.float32)
        self._trace: KernelTrace | None = None

    def __call__(self, x: Floats, batch: Batch, on_progress: Callable[[], None]) -> Floats:
        trace, rows = self._trace or self._record(x.shape[1], batch), len(x)
        if len(self._workspace) < (size := (rows + _SPARE_ROWS) * trace.floats_per_row):
            self._workspace = aligned_zeros(size, np.float32)
        self._rows_of(self._input, rows)[:] = x
        tables, slots = batch.spans * batch.block_tables.shape[1], batch.slots[batch.spans]
        step = StepArgs(rows, self._workspace, batch.positions, batch.cells, tables, batch.block_tables, slots)
        done = 0
        for stop, function, spot in trace.pauses:
            self._team.run(self._table[done:stop], step, on_progress)
            function(self._rows_of(spot, rows))
            done = stop
        self._team.run(self._table[done:], step, on_progress)
        return self._rows_of(self._output, rows)

    def take_times(self) -> list[tuple[KernelCall, float]]:
        """The seconds spent on each instruction since the last time that this was asked."""
        assert self._trace is not None
        times_s, self._table[:, SPENT_NS] = self._table[:, SPENT_NS] / 1e9, 0
        return list(zip(self._trace.instructions, times_s.tolist(), strict=True))

    def _record(self, width: int, batch: Batch) -> KernelTrace:
        self._trace = trace = KernelTrace()
        self._input = self._output = trace.symbol(width)
        for layer in self._layers:
            self._output = layer(self._output, batch)
        self._table = table_of(trace.instructions)
        return trace

    def _rows_of(self, symbol: SymbolicTensor | _BufferSlice, rows: int) -> Floats:
        return self._workspace[symbol.place * rows :][: rows * pitch(symbol.width)].reshape(rows, -1)[:, : symbol.width]
