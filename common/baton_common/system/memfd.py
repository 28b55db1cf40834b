"""Files in memory that have no name in any folder, so that no crash can leave one behind. Only Linux has them.

The size of `/dev/shm` does not limit them. Another process opens one through its owner's entry in `/proc`, and knows it
by a random label. That works just when both run on one host, as one user, and can see each other's processes.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

# Conda's Python is built against a libc so old that `os` and `fcntl` lack the call, and these values of Linux.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2
_libc = ctypes.CDLL(None, use_errno=True)


def create_memfd(name: str) -> int:
    if not hasattr(_libc, "memfd_create"):
        raise OSError("only Linux has memfd_create")
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return int(descriptor)


@dataclass(frozen=True, slots=True)
class SharedMemoryAddress:
    pid: int
    descriptor: int
    label: str

    @classmethod
    def create(cls, size_bytes: int) -> "SharedMemoryAddress | None":
        """Returns None if the system has no such memory. The caller owns the descriptor."""
        with suppress(OSError), ExitStack() as on_error:
            label = secrets.token_hex(16)
            on_error.callback(os.close, descriptor := create_memfd(f"baton-{label}"))
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size_bytes)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            on_error.pop_all()
            return cls(os.getpid(), descriptor, label)
        return None


def open_shared_memory(address: SharedMemoryAddress, size_bytes: int) -> memoryview | None:
    """Maps another process's memory for reading, or returns None. It must be sealed: reading a shrunk file is fatal."""
    link = Path(f"/proc/{address.pid}/fd/{address.descriptor}")
    with suppress(OSError, ValueError):
        if str(link.readlink()) == f"/memfd:baton-{address.label} (deleted)":
            with FileIO(link) as file:
                if fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                    return memoryview(mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ))
    return None
