"""A channel's data connection, over shared memory, TCP or NIXL.

The sender opens with its lease, its channel and the transports that it offers, and the receiver answers with the name
of one. The sender puts each chunk in its ring buffer and says where. The receiver maps that buffer (shm), or has one of
its own and fills the same place from the socket (tcp) or through NIXL. It acknowledges a chunk once that is in its
pool, which frees the place for another.
"""

import mmap
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from pydantic import PositiveInt

from baton_common.net import sockets
from baton_common.protocol.codec import MessageCodec, ProtocolError
from baton_common.protocol.messages import Transport
from baton_common.settings import TransportChoice
from baton_common.system.memfd import SharedMemoryAddress, open_shared_memory
from kv_transfer.transport.nixl_agent import POLL_S, NixlOffer
from kv_transfer.transport.ring_buffer import KvRingBuffer, KvRingBufferPool, ring_bytes

# Takes a lease's id, a channel's number, a chunk, its transport, and a function to call once it is stored.
Deliver: TypeAlias = Callable[[str, int, memoryview, Transport, Callable[[], None]], None]

_PLACE = struct.Struct("<QQ")  # a chunk's offset and size
_WRITTEN, _FETCHED = b"+", b"="  # acknowledgements; the second is sent only after a read through NIXL
_MAX_HELLO_BYTES = 1 << 20
_UNWRITTEN_CHUNKS = 64


@dataclass(frozen=True, slots=True)
class _KvChannelHello:
    lease: str
    channel: int
    ring_bytes: PositiveInt
    shared_ring: SharedMemoryAddress | None = None
    nixl: NixlOffer | None = None


_HELLO = MessageCodec[_KvChannelHello](_KvChannelHello)


class KvTransports:
    def __init__(self, choice: TransportChoice) -> None:
        self._choice = choice
        self._rings = KvRingBufferPool()
        if choice is TransportChoice.NIXL:  # so that a node which cannot use it does not start
            with self._rings.borrow(ring_bytes(0)) as ring:
                ring.agent.progress()

    @contextmanager
    def sending(
        self, connection: socket.socket, lease: str, channel: int, max_chunk_bytes: int
    ) -> Iterator["KvChunkWriter"]:
        """Yields a writer for the channel, and on exit waits until the receiver has stored all that was sent."""
        with self._rings.borrow(ring_bytes(max_chunk_bytes)) as ring:
            shared_ring = ring.address if self._choice in (TransportChoice.AUTO, TransportChoice.SHM) else None
            offer = ring.agent.offer if self._choice is TransportChoice.NIXL else None
            sockets.send_frame(
                connection, _HELLO.encode(_KvChannelHello(lease, channel, len(ring.memory), shared_ring, offer))
            )
            transport = sockets.receive_frame(connection, 8).decode()
            if self._choice not in (TransportChoice.AUTO, transport):
                raise ProtocolError(f"--kv-transport is {self._choice}, but the receiver can take only {transport}")
            yield (writer := KvChunkWriter(connection, ring, transport))
            writer.flush()

    def receive(self, connection: socket.socket, max_chunk_bytes: int, deliver: Deliver) -> None:
        """Delivers chunks until the connection ends."""
        hello = _HELLO.decode(sockets.receive_frame(connection, _MAX_HELLO_BYTES))
        if hello.ring_bytes > ring_bytes(max_chunk_bytes):
            raise ProtocolError(f"a ring of {hello.ring_bytes} bytes is out of bounds")
        unwritten = threading.Semaphore(_UNWRITTEN_CHUNKS)

        def done() -> None:
            with suppress(OSError):
                connection.send(_WRITTEN, socket.MSG_DONTWAIT)  # the step loop waits for no peer
            unwritten.release()

        with ExitStack() as stack:
            transport, memory, fetch = self._open_transport(connection, hello, stack)
            stack.callback(lambda: [unwritten.acquire() for _ in range(_UNWRITTEN_CHUNKS)])
            sockets.send_frame(connection, transport.encode())
            while begun := connection.recv(_PLACE.size):
                offset, size_bytes = _PLACE.unpack(begun + sockets.receive(connection, _PLACE.size - len(begun)))
                if not (0 < size_bytes <= max_chunk_bytes and offset + size_bytes <= len(memory)):
                    raise ProtocolError(f"a chunk of {size_bytes} bytes at {offset} is out of bounds")
                fetch(offset, size_bytes)
                unwritten.acquire()
                deliver(hello.lease, hello.channel, memory[offset : offset + size_bytes], transport, done)

    def _open_transport(
        self, connection: socket.socket, hello: _KvChannelHello, stack: ExitStack
    ) -> tuple[Transport, memoryview, Callable[[int, int], None]]:
        """Returns the transport, the memory in which chunks will be, and a function that fetches one into it."""
        shared_ring = None if self._choice is TransportChoice.TCP else hello.shared_ring
        if shared_ring and (memory := open_shared_memory(shared_ring, hello.ring_bytes)):
            return "shm", memory, lambda offset, size_bytes: None
        ring = stack.enter_context(self._rings.borrow(hello.ring_bytes))
        if hello.nixl is None or self._choice is not TransportChoice.NIXL:
            return "tcp", ring.memory, lambda at, size: sockets.receive_into(connection, ring.memory[at : at + size])
        read = stack.enter_context(ring.agent.reading(hello.nixl))

        def fetch(offset: int, size_bytes: int) -> None:
            read(offset, size_bytes)
            connection.sendall(_FETCHED)

        return "nixl", ring.memory, fetch


class KvChunkWriter:
    """To send a chunk, get its memory from `room`, fill that, and call `send`."""

    def __init__(self, connection: socket.socket, ring: KvRingBuffer, transport: str) -> None:
        self._connection = connection
        self._ring = ring
        self._transport = transport
        self._place = range(0)
        self._unwritten = deque[range]()

    def room(self, size_bytes: int) -> memoryview:
        """Takes the buffer's start whenever that is free, so that as little memory as possible is ever touched."""
        while self._unwritten and sockets.is_readable(self._connection):
            self._read_ack()
        while (place := self._free_place(size_bytes)) is None:
            self._read_ack()
        self._place = place
        return self._ring.memory[place.start : place.stop]

    def send(self, chunk: memoryview) -> None:
        self._unwritten.append(self._place)
        self._connection.sendall(_PLACE.pack(self._place.start, len(chunk)))
        if self._transport == "tcp":
            sockets.send(self._connection, chunk)
        elif self._transport == "nixl":
            self._serve_read()

    def flush(self) -> None:
        while self._unwritten:
            self._read_ack()

    def _free_place(self, size_bytes: int) -> range | None:
        for start in (0, self._place.stop + -self._place.stop % mmap.PAGESIZE):
            stop = start + size_bytes
            if stop <= len(self._ring.memory) and all(stop <= at.start or at.stop <= start for at in self._unwritten):
                return range(start, stop)
        return None

    def _serve_read(self) -> None:
        deadline = time.monotonic() + (self._connection.gettimeout() or 0)
        while not (sockets.is_readable(self._connection) and self._read_ack() == _FETCHED):
            if time.monotonic() > deadline:
                raise TimeoutError("the receiver does not read through NIXL")
            self._ring.agent.progress()
            time.sleep(POLL_S)

    def _read_ack(self) -> bytes:
        if (word := bytes(sockets.receive(self._connection, 1))) == _WRITTEN:
            self._unwritten.popleft()
        return word
