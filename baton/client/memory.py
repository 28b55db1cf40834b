"""The most memory that a process and its descendants have held together."""

import threading
from contextlib import suppress

import psutil

_INTERVAL_S = 5.0  # a sample walks every page, and KV pools never shrink, so this is often enough


class PeakMemorySampler:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._stopped = threading.Event()
        self._peak_bytes = 0

    def start(self) -> None:
        threading.Thread(target=self._watch, name="baton-memory", daemon=True).start()

    def stop(self) -> None:
        self.sample()
        self._stopped.set()

    def sample(self) -> int:
        """PSS, which counts the weights that the nodes share once. Only Linux has it; elsewhere this is RSS."""
        with suppress(psutil.Error):
            sizes = [each.memory_full_info() for each in (self._process, *self._process.children(recursive=True))]
            self._peak_bytes = max(self._peak_bytes, sum(getattr(size, "pss", size.rss) for size in sizes))
        return self._peak_bytes

    def _watch(self) -> None:
        while not self._stopped.wait(_INTERVAL_S):
            self.sample()
