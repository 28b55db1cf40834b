"""The threads that run a node's programs: whoever calls, and helpers that sleep while there is no work."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.kernels import work_sharing
from model_engine.backends.cpu.kernels.jit import ArgsStruct, StepArgs
from model_engine.cache.state import Indices

_SLICE_NS = 10_000_000  # after which the leader reports progress, and sees whether a neighbour wants its cores back


class ThreadPool:
    def __init__(self, cores: CoreShare) -> None:
        self._cores = cores
        self._board = np.zeros(work_sharing.board_words(cores.most), np.int64)
        self._helpers = [_WorkerThread(self._board, number) for number in range(1, cores.most)]
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, helper.dismiss)

    def run(self, table: Indices, step: StepArgs, on_progress: Callable[[], None]) -> None:
        record, done = ArgsStruct(step), 0
        with self._cores.in_use():
            while done < len(table):
                threads = self._cores.claim()
                for helper in self._helpers[: threads - 1]:
                    helper.wake()
                done = work_sharing.lead(self._board, table, done, record.address, step.rows, threads, _SLICE_NS)
                on_progress()


class _WorkerThread(threading.Thread):
    def __init__(self, board: Indices, number: int) -> None:
        super().__init__(name=f"kernels-{number}", daemon=True)
        self._board = board
        self._number = number
        self._wanted = threading.Event()
        self._dismissed = False

    def wake(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()

    def dismiss(self) -> None:
        self._dismissed = True
        self._wanted.set()

    def run(self) -> None:
        while not self._dismissed:
            self._wanted.wait()
            self._wanted.clear()
            work_sharing.assist(self._board, self._number)
