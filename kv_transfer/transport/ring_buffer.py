"""Ring buffers: the memory in which chunks wait between two pools.

On Linux a ring is a file that has no name in any folder, so no crash can leave it behind, and the size of
`/dev/shm` does not limit it. The receiver opens it through the sender's entry in `/proc`, and knows it
by a random label. That works just when both run on one host, as one user, and can see each
other's processes; trying it is how the transport is chosen.
"""

import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from weakref import finalize

from baton_common.system.memfd import create_memfd
from kv_transfer.manifest import CHUNK_BYTES
from kv_transfer.transport.nixl_agent import NixlAgent

IDLE_RINGS = 4

# Linux's own values. Conda's Python is built against a libc so old that `fcntl` lacks them.
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2


@dataclass(frozen=True, slots=True)
class SharedRingAddress:
    pid: int
    descriptor: int
    label: str


def ring_bytes(max_chunk_bytes: int) -> int:
    """A ring buffer's size, which bounds how far a sender may run ahead of the receiver's step loop."""
    return max(4 * CHUNK_BYTES, max_chunk_bytes)


class KvRingBuffer:
    def __init__(self, size_bytes: int) -> None:
        self.address: SharedRingAddress | None = None
        with suppress(OSError):
            label = secrets.token_hex(16)
            descriptor = create_memfd(f"baton-{label}")
            finalize(self, os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size_bytes)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            self.address = SharedRingAddress(os.getpid(), descriptor, label)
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


def open_shared_ring(address: SharedRingAddress, size_bytes: int) -> memoryview | None:
    """Maps the sender's buffer, or returns None. It must be sealed, since a read from a shrunk file is fatal."""
    link = Path(f"/proc/{address.pid}/fd/{address.descriptor}")
    with suppress(OSError, ValueError):
        if str(link.readlink()) == f"/memfd:baton-{address.label} (deleted)":
            with FileIO(link) as file:
                if fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                    return memoryview(mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ))
    return None
