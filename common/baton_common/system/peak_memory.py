"""Watches the peak memory of a process and its descendants."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from baton_common.protocol.messages import PeakMemory
from baton_common.system import nvidia

_RSS_INTERVAL_S = 2.0
_PSS_INTERVAL_S = 5.0  # a PSS sample walks every page, and KV pools never shrink, so this is often enough
_SAMPLES_PER_SURVEY = 15  # listing the processes and asking the GPU driver cost far more than an RSS sample


class PeakMemorySampler:
    """Samples, on a thread that ends with the process, the sum of each process's peak RSS and their GPU memory.

    With `pss` it samples only PSS, which counts once the weights that several nodes share. Only Linux has PSS.
    """

    def __init__(self, pid: int, *, pss: bool = False, start: bool = True) -> None:
        self._processes = [psutil.Process(pid)]
        self._pss, self._peak = pss, PeakMemory()
        if start:
            self.sample()
            self.start()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="baton-memory", daemon=True).start()

    def peak(self) -> PeakMemory:
        return self._peak

    def sample(self, *, survey: bool = True) -> int:
        """Returns the peak of host memory so far. A survey also looks for new descendants, and asks the GPU driver."""
        if survey:
            with suppress(psutil.Error):
                self._processes[1:] = self._processes[0].children(recursive=True)
        gpu_bytes = nvidia.used_bytes({each.pid for each in self._processes}) if survey and not self._pss else 0
        host_bytes = sum(map(_pss_bytes if self._pss else _peak_rss_bytes, self._processes))
        host_bytes = max(host_bytes, self._peak.host_bytes or 0)
        self._peak = PeakMemory(host_bytes, max(gpu_bytes, self._peak.gpu_bytes or 0) or None)
        return host_bytes

    def _watch(self) -> None:
        samples = 0
        while self._processes[0].is_running():
            time.sleep(_PSS_INTERVAL_S if self._pss else _RSS_INTERVAL_S)
            samples += 1
            self.sample(survey=self._pss or samples % _SAMPLES_PER_SURVEY == 0)


def _pss_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        if process.is_running():  # the id of a process that has ended may be another's by now
            return getattr(info := process.memory_full_info(), "pss", info.rss)
    return 0


def _peak_rss_bytes(process: psutil.Process) -> int:
    """Linux records the highest RSS that a process has had. Elsewhere this is the present RSS."""
    with suppress(OSError):
        if found := re.search(rb"^VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE):
            return int(found[1]) << 10
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
