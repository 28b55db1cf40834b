"""Ring buffers: the memory in which chunks wait between two pools.

A ring is shared memory if the system has that. Whether the receiver can open it is how the transport is chosen.
"""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from weakref import finalize

from baton_common.system.memfd import SharedMemoryAddress
from kv_transfer.manifest import CHUNK_BYTES
from kv_transfer.transport.nixl_agent import NixlAgent

IDLE_RINGS = 4


def ring_bytes(max_chunk_bytes: int) -> int:
    """A ring buffer's size, which bounds how far a sender may run ahead of the receiver's step loop."""
    return max(4 * CHUNK_BYTES, max_chunk_bytes)


class KvRingBuffer:
    def __init__(self, size_bytes: int) -> None:
        self.address = SharedMemoryAddress.create(size_bytes)
        if self.address:
            finalize(self, os.close, self.address.descriptor)
        self.memory = memoryview(mmap.mmap(self.address.descriptor if self.address else -1, size_bytes))

    @cached_property
    def agent(self) -> NixlAgent:
        return NixlAgent(self.memory)


class KvRingBufferPool:
    """Keeps a few idle buffers, since new memory costs more to touch than a chunk costs to copy."""

    def __init__(self) -> None:
        self._idle: list[KvRingBuffer] = []
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, size_bytes: int) -> Iterator[KvRingBuffer]:
        """A buffer is not reused after an error, since the peer may still be reading it."""
        with self._lock:
            if ring := next((ring for ring in reversed(self._idle) if len(ring.memory) == size_bytes), None):
                self._idle.remove(ring)
        yield (ring := ring or KvRingBuffer(size_bytes))
        with self._lock:
            self._idle = [*self._idle, ring][-IDLE_RINGS:]
