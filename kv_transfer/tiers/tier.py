"""What a tier offers, and the tier in host memory.

An *entry* is one rank's part of a page or a snapshot, in the portable form of `model_engine.cache.kv_pool`. It has the
name under which the prefix cache knows it. Any entry may vanish at any time, and no method raises for that.
"""

import threading
from collections import OrderedDict
from typing import Protocol


class KvTier(Protocol):
    """One thread writes, while others read."""

    limit_bytes: int

    def __contains__(self, name: str) -> bool: ...

    def names(self) -> list[str]:
        """Lists the entries, the least recently used first."""

    def touch(self, name: str) -> bool:
        """Marks the entry as used, and returns whether there is one."""

    def put(self, name: str, data: memoryview) -> bool:
        """Returns whether the entry was stored."""

    def get(self, name: str, into: memoryview) -> bool:
        """Fills `into`, and returns whether that is the entry as it was stored."""


class HostTier:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = self._free_bytes = limit_bytes
        self._entries = OrderedDict[str, bytes]()
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        with self._lock:
            return list(self._entries)

    def touch(self, name: str) -> bool:
        with self._lock:
            if found := name in self._entries:
                self._entries.move_to_end(name)
        return found

    def put(self, name: str, data: memoryview) -> bool:
        copy = bytes(data)
        with self._lock:
            self._entries[name] = copy
            self._free_bytes -= _held_bytes(copy)
            while self._free_bytes < 0:
                self._free_bytes += _held_bytes(self._entries.popitem(last=False)[1])
            return name in self._entries

    def get(self, name: str, into: memoryview) -> bool:
        if (data := self._entries.get(name)) is not None:
            into[:] = data
        return data is not None


def _held_bytes(entry: bytes) -> int:
    """An entry may be empty, on a pipeline stage without layers of its kind, and still has a name and a header."""
    return len(entry) + 256
