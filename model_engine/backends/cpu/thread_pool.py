"""The threads that run kernel calls: the caller itself, and workers that sleep while there is no work."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.kernels import work_sharing
from model_engine.backends.cpu.kernels.jit import KernelArgsStruct, KernelStepArgs
from model_engine.cache.state import Indices

_SLICE_NS = 10_000_000  # how often a run reports progress, and checks whether another node wants its cores back


class KernelThreadPool:
    def __init__(self, cores: CoreShare) -> None:
        self._cores = cores
        self._job = np.zeros(work_sharing.job_words(cores.max_threads), np.int64)
        self._workers = [_KernelThread(self._job, number) for number in range(1, cores.max_threads)]
        for worker in self._workers:
            worker.start()
            weakref.finalize(self, worker.stop)

    def run(self, table: Indices, step: KernelStepArgs, on_progress: Callable[[], None]) -> None:
        args, done = KernelArgsStruct(step), 0
        with self._cores.in_use():
            while done < len(table):
                threads = self._cores.claim()
                for worker in self._workers[: threads - 1]:
                    worker.wake()
                done = work_sharing.run_calls(self._job, table, done, args.address, step.rows, threads, _SLICE_NS)
                on_progress()


class _KernelThread(threading.Thread):
    def __init__(self, job: Indices, number: int) -> None:
        super().__init__(name=f"kernels-{number}", daemon=True)
        self._job = job
        self._number = number
        self._woken = threading.Event()
        self._stopped = False

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def run(self) -> None:
        while not self._stopped:
            self._woken.wait()
            self._woken.clear()
            work_sharing.run_worker(self._job, self._number)
