"""How the nodes of one host share its cores.

Each node has a seat in a small file that they all map, and writes there until when it means to compute. The cores are
divided among those that compute just now, so a node has them all while its neighbours are idle. It looks again many
times in a step, and a claim that is not renewed runs out, so a node that dies or freezes keeps nothing.
"""

import mmap
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from baton_common.system import disk_cache

_SEAT = struct.Struct("dq")  # busy until, and with how many threads; zero threads is a fair share
_SEATS = 128
_CLAIM_S = 1.0
_GRACE_S = 0.005  # bridges the gap between two steps


class CoreShare:
    def __init__(self, total: int, threads: int | None, cache_folder: Path) -> None:
        """With `threads`, it takes just so many, and the others divide what is left."""
        self.most = threads or total
        self._total = total
        self._threads = threads or 0
        self._cache_folder = cache_folder
        path = cache_folder / "cores" / _name_of_these_cores()
        self._hold = disk_cache.EntryPin(path)
        with disk_cache.locked(path), path.open("a+b") as file:
            if not file.tell():  # every new container has a host name of its own, and so adds a file
                disk_cache.evict(path.parent, disk_cache.SMALL_FILES_BYTES)
            file.truncate(_SEATS * _SEAT.size)
            self._seats = mmap.mmap(file.fileno(), 0)
            self._seat, self._lock = _take_seat(path)

    def another_seat(self) -> "CoreShare":
        """For work beside the steps, which then shares the cores with them as a neighbour would."""
        return CoreShare(self._total, self._threads or None, self._cache_folder)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._write(time.monotonic() + _GRACE_S)

    def claim(self) -> int:
        """How many threads to compute with for the next moment."""
        now = time.monotonic()
        self._write(now + _CLAIM_S)
        if self._threads:
            return self._threads
        others = {
            seat: threads
            for seat, (until, threads) in enumerate(_SEAT.iter_unpack(self._seats))
            if now < until < now + 2 * _CLAIM_S and seat != self._seat  # a later time is from before a reboot
        }
        sharers = [seat for seat, threads in others.items() if not threads]
        share, extra = divmod(self._total - sum(others.values()), len(sharers) + 1)
        rank = sum(seat < self._seat for seat in sharers)
        return min(self.most, max(1, share + (rank < extra)))

    def _write(self, until: float) -> None:
        _SEAT.pack_into(self._seats, self._seat * _SEAT.size, until, self._threads)


def _name_of_these_cores() -> str:
    """Hosts may share a cache folder, and nodes that are pinned to different cores are no neighbours."""
    pinned_to = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return xxhash.xxh3_64_hexdigest(f"{socket.gethostname()} {pinned_to}".encode())


def _take_seat(path: Path) -> tuple[int, BaseFileLock | None]:
    """The system frees it when the process ends. Whoever finds none free shares the last."""
    for seat in range(_SEATS - 1):
        lock = FileLock(f"{path}.{seat}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return seat, lock
    return _SEATS - 1, None
