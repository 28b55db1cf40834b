"""How the nodes of one host share its cores.

Each node has a record in a small file that they all map, and writes there until when it claims cores. The cores are
divided among the nodes with a live claim, so a node has them all while the others are idle. It renews its claim many
times in a step, and a claim that is not renewed expires, so a node that dies or freezes keeps nothing. While a
node prefills an urgent prompt, its neighbours put off their less urgent streams for a while.
"""

import math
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

# When the claim expires, its number of threads (zero asks for a fair share), and the priority of its prompts.
_RECORD = struct.Struct("dqd")
_MAX_RECORDS = 128
_CLAIM_S = 1.0
_GRACE_S = 0.005  # a claim outlasts its step by this much, to bridge the gap to the next step


class CoreShare:
    def __init__(self, total: int, threads: int | None, cache_folder: Path) -> None:
        """With `threads`, this node always takes that many, and the other nodes divide what is left."""
        self.max_threads = threads or total
        self._total = total
        self._threads = threads or 0
        self._cache_folder = cache_folder
        self.prompt_priority = math.inf  # of the most urgent prompt in this node's step
        path = cache_folder / "cores" / _file_name()
        self.group = None if threads else xxhash.xxh3_64_hexdigest(bytes(path))  # of the nodes that it shares with
        self._pin = disk_cache.DiskCachePin(path)
        with disk_cache.locked(path), path.open("a+b") as file:
            if not file.tell():  # every new container has a host name of its own, and so adds a file
                disk_cache.evict(path.parent, disk_cache.SMALL_FILES_BYTES)
            file.truncate(_MAX_RECORDS * _RECORD.size)
            self._records = mmap.mmap(file.fileno(), 0)
            self._index, self._lock = _lock_record(path)

    def sibling(self) -> "CoreShare":
        """A second share, for work that runs beside the steps and competes with them as another node would."""
        return CoreShare(self._total, self._threads or None, self._cache_folder)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._write(time.monotonic() + _GRACE_S)

    def claim(self) -> int:
        """Renews this node's claim, and returns how many threads it may use for now."""
        now = time.monotonic()
        self._write(now + _CLAIM_S)
        if self._threads:
            return self._threads
        others = {index: threads for index, threads, _ in self._other_claims(now)}
        sharers = [index for index, threads in others.items() if not threads]
        share, extra = divmod(self._total - sum(others.values()), len(sharers) + 1)
        rank = sum(index < self._index for index in sharers)
        return min(self.max_threads, max(1, share + (rank < extra)))

    def give_way(self, priority: int, patience_s: float) -> float:
        """Waits while a node that would use these cores prefills a more urgent prompt. Returns for how long."""
        now = began_at = time.monotonic()
        while not self._threads and now - began_at < patience_s:
            if all(threads or other >= priority for _, threads, other in self._other_claims(now)):
                break
            time.sleep(_GRACE_S)
            now = time.monotonic()
        return now - began_at

    def _other_claims(self, now: float) -> list[tuple[int, int, float]]:
        return [
            (index, threads, priority)
            for index, (until, threads, priority) in enumerate(_RECORD.iter_unpack(self._records))
            if now < until < now + 2 * _CLAIM_S and index != self._index  # a later time is from before a reboot
        ]

    def _write(self, until: float) -> None:
        _RECORD.pack_into(self._records, self._index * _RECORD.size, until, self._threads, self.prompt_priority)


def _file_name() -> str:
    """Names the file by host and CPU affinity, since nodes that share a cache folder need not share cores."""
    pinned_to = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return xxhash.xxh3_64_hexdigest(f"{socket.gethostname()} {pinned_to} {_RECORD.format}".encode())


def _lock_record(path: Path) -> tuple[int, BaseFileLock | None]:
    """Locks a free record until the process ends. All who find none free share the last record."""
    for index in range(_MAX_RECORDS - 1):
        lock = FileLock(f"{path}.{index}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return index, lock
    return _MAX_RECORDS - 1, None
