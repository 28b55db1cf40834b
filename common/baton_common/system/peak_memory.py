"""The most memory that an engine's processes have held."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from baton_common.protocol.messages import PeakMemory
from baton_common.system import nvidia

_HOST_INTERVAL_S = 2.0
_SAMPLES_PER_SURVEY = 15  # to list the processes, and to ask the driver, costs far more than a sample


class MemoryWatch:
    """Of a process and its descendants, for as long as it lives."""

    def __init__(self, pid: int) -> None:
        self._processes = [psutil.Process(pid)]
        self._peak = PeakMemory()
        self._sample(survey=True)
        threading.Thread(target=self._watch, name="memory", daemon=True).start()

    def peak(self) -> PeakMemory:
        return self._peak

    def _watch(self) -> None:
        samples = 0
        while self._processes[0].is_running():
            time.sleep(_HOST_INTERVAL_S)
            samples += 1
            self._sample(survey=samples % _SAMPLES_PER_SURVEY == 0)

    def _sample(self, *, survey: bool) -> None:
        host_bytes, gpu_bytes = self._peak
        if survey:
            with suppress(psutil.Error):
                self._processes[1:] = self._processes[0].children(recursive=True)
            gpu_bytes = max(gpu_bytes or 0, nvidia.used_bytes({each.pid for each in self._processes})) or None
        self._peak = PeakMemory(max(host_bytes or 0, sum(map(_resident_bytes, self._processes))), gpu_bytes)


def _resident_bytes(process: psutil.Process) -> int:
    """Linux keeps the highest value that this has had. Elsewhere it is the present one."""
    with suppress(OSError):
        if found := re.search(rb"^VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE):
            return int(found[1]) << 10
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
