"""GPU memory that the processes of one user share, by name: the weights of a GPU's nodes, and the KV of a handoff.

It is CUDA's IPC through file descriptors. With the older kind of handle, memory belongs to the process that made it;
this lasts until its last user has gone, so a node's death takes nothing from the others. A process that offers the
memory hands its descriptor out on a socket that has no file, which no crash can leave behind. Anybody can bind or dial
such a socket, so both ends check who the other is.

In Triton's interpreter the device is the CPU, and the memory a memfd.
"""

import logging
import mmap
import os
import socket
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Self

import torch
from torch import Tensor

from baton_common.errors import first_line
from baton_common.system.memfd import create_memfd
from model_engine.backends.cuda.driver import driver_of

logger = logging.getLogger(__name__)

_MAX_OFFERS = 8  # of one name. Each has a socket of its own, so that any survivor can be found.
_TIMEOUT_S = 2.0
_CREDENTIALS = struct.Struct("iII")  # a peer's process, user and group


def device_id(device: torch.device) -> str:
    """The same in every process, however it numbers its GPUs."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type


class SharedDeviceMemory:
    """The memory stays mapped while any view of `tensor` lives, and on offer while this object does."""

    def __init__(self, name: str, descriptor: int, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, name: str, size_bytes: int, device: torch.device) -> Self | None:
        """Returns None if the device has no such memory, as under WSL, or too little of it."""
        try:
            with ExitStack() as on_error:
                on_error.callback(os.close, descriptor := _allocate(size_bytes, device))
                memory = cls(name, descriptor, _map(descriptor, size_bytes, device, is_writable=True))
                on_error.pop_all()
        except OSError as error:
            logger.info("%s has no memory to share with other nodes (%s)", device, first_line(error))
            return None
        return memory

    @classmethod
    def open(cls, name: str, size_bytes: int, device: torch.device) -> Self | None:
        """Maps it for reading. Returns None if nobody offers it, or it is on a GPU that this one cannot reach."""
        for descriptor in _offered(name):
            try:
                return cls(name, descriptor, _map(descriptor, size_bytes, device, is_writable=False))
            except (OSError, ValueError) as error:
                logger.debug("%s cannot map another node's memory (%s)", device, first_line(error))
                os.close(descriptor)
        return None

    @staticmethod
    def exists(name: str) -> bool:
        for descriptor in _offered(name):
            os.close(descriptor)
            return True
        return False

    def offer(self) -> None:
        for address in _addresses(self.name):
            with suppress(OSError), ExitStack() as on_error:
                listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(address)
                listener.listen()
                on_error.pop_all()
                weakref.finalize(self, listener.shutdown, socket.SHUT_RDWR)
                arguments = listener, os.dup(self._descriptor)
                threading.Thread(target=_hand_out, args=arguments, name="gpu-memory", daemon=True).start()
                return


def _addresses(name: str) -> list[str]:
    return [f"\0baton-{name}-{number}" for number in range(_MAX_OFFERS)]


def _is_own_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _hand_out(listener: socket.socket, descriptor: int) -> None:
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as connection, suppress(OSError):
                if _is_own_user(connection):
                    socket.send_fds(connection, [b"+"], [descriptor])
    os.close(descriptor)


def _offered(name: str) -> Iterator[int]:
    for address in _addresses(name):
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
            connection.settimeout(_TIMEOUT_S)
            connection.connect(address)
            if _is_own_user(connection):
                yield from socket.recv_fds(connection, 1, 1)[1]


def _allocate(size_bytes: int, device: torch.device) -> int:
    if device.type == "cpu":
        os.ftruncate(descriptor := create_memfd("device"), size_bytes)
        return descriptor
    return driver_of(device).allocate(size_bytes)


def _map(descriptor: int, size_bytes: int, device: torch.device, *, is_writable: bool) -> Tensor:
    if device.type == "cpu":
        return torch.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=torch.uint8)
    return driver_of(device).map(descriptor, size_bytes, is_writable=is_writable)
