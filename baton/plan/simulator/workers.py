"""Simulations on every core. A worker is `python -m baton.plan.workers`, with a line of JSON in and one out."""

import json
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Self

from baton.plan.case import SimulationCase
from baton.plan.simulator.simulation import Outcome, Simulation
from baton_common.errors import SetupError
from baton_common.protocol.codec import MessageCodec
from baton_common.system import gc_tuning

_CASE = MessageCodec[SimulationCase](SimulationCase)
_WORTH_A_PROCESS = 2000  # requests


class SimulatorProcessPool:
    def __init__(self, count: int) -> None:
        self._count = count
        self._threads = ThreadPoolExecutor(count)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
            process.wait()

    def simulate(self, cases: list[SimulationCase]) -> Iterator[Outcome]:
        if sum(len(case.requests) for case in cases) < _WORTH_A_PROCESS:
            return (Simulation(case).run() for case in cases)
        while len(self._processes) < min(self._count, len(cases)):
            command = sys.executable, "-P", "-m", __name__
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            self._processes.append(process)
            self._idle.put(process)
        return self._threads.map(self._ask_a_worker, cases)

    def _ask_a_worker(self, case: SimulationCase) -> Outcome:
        process = self._idle.get()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(_CASE.encode(case) + b"\n")
            process.stdin.flush()
            return dict(json.loads(process.stdout.readline()))
        except (OSError, ValueError) as error:
            raise SetupError(f"The simulation of {case.split} ended without a result.") from error
        finally:
            self._idle.put(process)


def _serve() -> None:
    """The work is on another thread, so that this one notices at once if the planner is killed."""

    def answer(line: bytes) -> None:
        try:
            print(json.dumps(Simulation(_CASE.decode(line)).run()), flush=True)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    gc_tuning.collect_rarely()
    for line in sys.stdin.buffer:
        threading.Thread(target=answer, args=(line,), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    _serve()
