"""The data connection: chunks of KV, through shared memory or through the socket itself.

The sender opens with its lease and an offer of shared memory, and the receiver answers with the
transport's name. For each chunk the sender then writes the size, and over TCP the bytes. The receiver
copies them to memory of its own and acknowledges, which frees the shared memory for the next chunk.
"""

import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from io import FileIO
from typing import TypeAlias

from common import sockets
from common.messages import Transport
from common.settings import TransportChoice
from common.wire import Codec, ProtocolError
from kv_transfer.staging import StagingAddress, create_staging, open_staging

# Takes a lease's id, a chunk, how it came, and a function to call when the chunk is no longer needed.
Deliver: TypeAlias = Callable[[str, memoryview, Transport, Callable[[], None]], None]

_SIZE = struct.Struct("<I")
_ACKNOWLEDGED = b"+"
_MAX_HELLO_BYTES = 1 << 16
_UNWRITTEN_CHUNKS = 4  # how far one connection may run ahead of the step loop


@dataclass(frozen=True, slots=True)
class _Hello:
    lease: str
    staging: StagingAddress | None


_HELLO = Codec[_Hello](_Hello)


@contextmanager
def chunk_sender(
    connection: socket.socket, lease: str, choice: TransportChoice, max_chunk_bytes: int
) -> Iterator[Callable[[memoryview], None]]:
    """A function that sends a chunk, and returns once the receiver has it."""
    offer = None if choice is TransportChoice.TCP else create_staging(max_chunk_bytes)
    with ExitStack() as stack:
        staging = stack.enter_context(offer[0]) if offer else None
        hello = _HELLO.encode(_Hello(lease, offer[1] if offer else None))
        connection.sendall(_SIZE.pack(len(hello)) + hello)
        if sockets.receive(connection, 3) != b"shm":
            staging = None
        if staging is None and choice is TransportChoice.SHM:
            raise ProtocolError("--kv-transport is shm, but the two nodes cannot share memory")
        yield partial(_send_chunk, connection, staging)


def _send_chunk(connection: socket.socket, staging: FileIO | None, chunk: memoryview) -> None:
    if staging is not None:
        os.pwrite(staging.fileno(), chunk, 0)
    connection.sendall(_SIZE.pack(len(chunk)))
    if staging is None:
        sockets.send(connection, chunk)
    sockets.receive(connection, len(_ACKNOWLEDGED))


def receive_chunks(connection: socket.socket, choice: TransportChoice, max_chunk_bytes: int, deliver: Deliver) -> None:
    """Delivers chunks until the connection ends."""
    hello = _HELLO.decode(bytes(sockets.receive(connection, _receive_size(connection, _MAX_HELLO_BYTES))))
    staging = open_staging(hello.staging) if hello.staging and choice is not TransportChoice.TCP else None
    transport: Transport = "tcp" if staging is None else "shm"
    unwritten = threading.Semaphore(_UNWRITTEN_CHUNKS)
    with staging or ExitStack():
        connection.sendall(transport.encode())
        while True:
            size_bytes = _receive_size(connection, max_chunk_bytes)
            unwritten.acquire()
            chunk = os.pread(staging.fileno(), size_bytes, 0) if staging else sockets.receive(connection, size_bytes)
            deliver(hello.lease, memoryview(chunk), transport, unwritten.release)
            connection.sendall(_ACKNOWLEDGED)


def _receive_size(connection: socket.socket, limit_bytes: int) -> int:
    size_bytes: int = _SIZE.unpack(sockets.receive(connection, _SIZE.size))[0]
    if not 0 < size_bytes <= limit_bytes:
        raise ProtocolError(f"a frame of {size_bytes} bytes is out of bounds")
    return size_bytes
