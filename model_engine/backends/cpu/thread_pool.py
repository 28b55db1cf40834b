"""The threads that run kernel calls: the caller itself, and workers that sleep while there is no work."""

import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic_ns

import numpy as np

from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.kernels import work_sharing
from model_engine.backends.cpu.kernels.jit import KernelArgsStruct, KernelStepArgs
from model_engine.cache.state import Indices

_SLICE_NS = 10_000_000  # how often a run reports progress, and checks whether another node wants its cores back
_POOLS: weakref.WeakValueDictionary[CoreShare, "KernelThreadPool"] = weakref.WeakValueDictionary()


class KernelThreadPool:
    def __init__(self, cores: CoreShare) -> None:
        self._cores = cores
        self._job = np.zeros(work_sharing.job_words(cores.max_threads), np.int64)
        self._workers = [_KernelThread(self._job, number) for number in range(1, cores.max_threads)]
        for worker in self._workers:
            worker.start()
            weakref.finalize(self, worker.stop)

    @classmethod
    def of(cls, cores: CoreShare) -> "KernelThreadPool":
        """Models that take turns on one share of the cores use the same workers, since idle ones spin for a while."""
        return _POOLS.get(cores) or _POOLS.setdefault(cores, cls(cores))

    def run(
        self,
        table: Indices,
        step: KernelStepArgs,
        on_progress: Callable[[], None],
        callbacks: Sequence[tuple[int, Callable[[], object]]] = (),
    ) -> None:
        """Each callback runs before the call with that index. There can be a hundred, so little is done for each."""
        args, done, threads, slice_ends_ns = KernelArgsStruct(step), 0, 1, 0
        with self._cores.in_use():
            for stop, callback in (*callbacks, (len(table), on_progress)):
                while done < stop:
                    if (now_ns := monotonic_ns()) >= slice_ends_ns:
                        if slice_ends_ns:
                            on_progress()
                        threads, slice_ends_ns = self._cores.claim(), now_ns + _SLICE_NS
                    for worker in self._workers[: threads - 1]:
                        worker.wake()
                    left_ns = slice_ends_ns - now_ns
                    done = work_sharing.run_calls(
                        self._job, table[:stop], done, args.address, step.rows, threads, left_ns
                    )
                callback()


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
