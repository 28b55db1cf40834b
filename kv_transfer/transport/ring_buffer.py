"""Ring buffers: the memory in which chunks wait between two pools.

A ring is shared memory if the system has that. Whether the receiver can open it is how the transport is chosen. A node
on a GPU also has a few rings there, for peers that are on GPUs too. Their chunks are larger, since a copy on a GPU
costs little beside its launch.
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
from model_engine.cache.device_buffers import DeviceBuffer, DeviceBuffers

IDLE_RINGS = 4
DEVICE_RINGS = 4  # that may exist at once. Further transfers go through the host.
DEVICE_CHUNK_BYTES = 32 << 20
DEVICE_RING_BYTES = 2 * DEVICE_CHUNK_BYTES


def ring_bytes(max_chunk_bytes: int) -> int:
    """A ring buffer's size, which bounds how far a sender may run ahead of the receiver's step loop."""
    return max(4 * CHUNK_BYTES, max_chunk_bytes)


class KvRingBuffer:
    def __init__(self, size_bytes: int) -> None:
        self.address = SharedMemoryAddress.create(size_bytes)
        if self.address:
            finalize(self, os.close, self.address.descriptor)
        self.memory = memoryview(mmap.mmap(self.address.descriptor if self.address else -1, size_bytes))
        self._is_pinned = False

    def pin(self, device: DeviceBuffers | None) -> None:
        if device and not self._is_pinned:
            self._is_pinned, finalize(self, device.pin(self.memory)).atexit = True, False

    @cached_property
    def agent(self) -> NixlAgent:
        return NixlAgent(self.memory)


class DeviceRingBuffer:
    def __init__(self, memory: DeviceBuffer) -> None:
        self.memory = memory

    @cached_property
    def agent(self) -> NixlAgent:
        return NixlAgent(self.memory)


class KvRingBufferPool:
    """Keeps a few idle buffers, since new memory costs more to touch than a chunk costs to copy."""

    def __init__(self) -> None:
        self._idle: list[KvRingBuffer] = []
        self._idle_on_device: list[DeviceRingBuffer] = []
        self._device_rings = threading.Semaphore(DEVICE_RINGS)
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

    @contextmanager
    def borrow_on(self, device: DeviceBuffers | None, *, is_shared: bool) -> Iterator[DeviceRingBuffer | None]:
        """Like `borrow`, but yields None if the device has no ring to spare."""
        if device is None or not self._device_rings.acquire(blocking=False):
            yield None
            return
        try:
            with self._lock:
                ring = self._idle_on_device.pop() if self._idle_on_device else None
            if ring is None and (memory := device.create(DEVICE_RING_BYTES, is_shared=is_shared)):
                ring = DeviceRingBuffer(memory)
            yield ring
            with self._lock:
                self._idle_on_device += filter(None, [ring])
        finally:
            self._device_rings.release()
