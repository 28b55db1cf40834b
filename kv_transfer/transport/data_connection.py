"""A channel's data connection, over CUDA IPC, shared memory, TCP or NIXL.

The sender opens with its lease, its channel and the ring buffers that it offers: one in the host's memory, and perhaps
one on its GPU. The receiver answers with a transport, and which ring that takes. The sender puts each chunk in the ring
and says where. The receiver maps that ring (cuda-ipc, shm), or has one of its own and fills the same place from the
socket (tcp) or through NIXL. It acknowledges a chunk once that is in its pool, which frees the place for another.
"""

import mmap
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeAlias

from pydantic import Field, PositiveInt

from baton_common.errors import SetupError
from baton_common.net import sockets
from baton_common.protocol.codec import MessageCodec, ProtocolError
from baton_common.protocol.messages import Transport
from baton_common.settings import TransportChoice
from baton_common.system.memfd import SharedMemoryAddress, open_shared_memory
from kv_transfer.manifest import CHUNK_BYTES
from kv_transfer.transport.nixl_agent import POLL_S, NixlOffer
from kv_transfer.transport.ring_buffer import (
    DEVICE_CHUNK_BYTES,
    DEVICE_RING_BYTES,
    DeviceRingBuffer,
    KvRingBuffer,
    KvRingBufferPool,
    ring_bytes,
)
from model_engine.cache.device_buffers import DeviceBuffers, KvBuffer

Deliver: TypeAlias = Callable[[str, int, KvBuffer, Transport], None]  # stores a chunk of a lease's channel

_PLACE = struct.Struct("<QQ")  # a chunk's offset and size
_WRITTEN, _FETCHED = b"+", b"="  # acknowledgements; the second is sent only after a read through NIXL
_MAX_HELLO_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class _KvChannelHello:
    lease: str
    channel: int
    ring_bytes: PositiveInt
    shared_ring: SharedMemoryAddress | None = None
    nixl: NixlOffer | None = None
    device_ring: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None  # its name
    device_nixl: NixlOffer | None = None


@dataclass(frozen=True, slots=True)
class _KvChannelAnswer:
    transport: Transport
    is_on_device: bool


_HELLO = MessageCodec[_KvChannelHello](_KvChannelHello)
_ANSWER = MessageCodec[_KvChannelAnswer](_KvChannelAnswer)


class _Inlet(NamedTuple):
    transport: Transport
    memory: KvBuffer  # in which chunks will be
    fetch: Callable[[int, int], None] = lambda offset, size_bytes: None  # brings one there


class KvTransports:
    def __init__(self, choice: TransportChoice) -> None:
        self._choice = choice
        self._rings = KvRingBufferPool()
        if choice is TransportChoice.NIXL:  # so that a node which cannot use it does not start
            with self._rings.borrow(ring_bytes(0)) as ring:
                ring.agent.progress()

    @contextmanager
    def sending(
        self, connection: socket.socket, lease: str, channel: int, max_chunk_bytes: int, device: DeviceBuffers | None
    ) -> Iterator["KvChunkWriter"]:
        """Yields a writer for the channel, and on exit waits until the receiver has stored all that was sent."""
        is_auto, is_nixl = self._choice is TransportChoice.AUTO, self._choice is TransportChoice.NIXL
        offered = device if (is_auto or is_nixl) and max_chunk_bytes <= DEVICE_RING_BYTES else None
        with self._rings.borrow(ring_bytes(max_chunk_bytes)) as ring, ExitStack() as on_device:
            device_ring = on_device.enter_context(self._rings.borrow_on(offered, is_shared=is_auto))
            hello = _KvChannelHello(
                lease,
                channel,
                len(ring.memory),
                shared_ring=ring.address if is_auto or self._choice is TransportChoice.SHM else None,
                nixl=ring.agent.offer if is_nixl else None,
                device_ring=device_ring.memory.name if device_ring else None,
                device_nixl=_nixl_offer(device_ring) if is_nixl else None,
            )
            sockets.send_frame(connection, _HELLO.encode(hello))
            answer = _ANSWER.decode(sockets.receive_frame(connection, _MAX_HELLO_BYTES))
            if not (is_auto or self._choice == answer.transport):
                raise ProtocolError(
                    f"--kv-transport is {self._choice}, but the receiver can take only {answer.transport}"
                )
            if answer.is_on_device and device_ring:
                writer = KvChunkWriter(connection, device_ring, answer.transport, DEVICE_CHUNK_BYTES)
            else:
                on_device.close()
                ring.pin(device)
                writer = KvChunkWriter(connection, ring, answer.transport, CHUNK_BYTES)
            yield writer
            writer.flush()

    def receive(
        self, connection: socket.socket, max_chunk_bytes: int, deliver: Deliver, device: DeviceBuffers | None
    ) -> None:
        """Delivers chunks until the connection ends."""
        hello = _HELLO.decode(sockets.receive_frame(connection, _MAX_HELLO_BYTES))
        if hello.ring_bytes > ring_bytes(max_chunk_bytes):
            raise ProtocolError(f"a ring of {hello.ring_bytes} bytes is out of bounds")
        with ExitStack() as stack:
            on_device = self._inlet_on_device(connection, hello, device, stack)
            transport, memory, fetch = on_device or self._inlet_on_host(connection, hello, device, stack)
            sockets.send_frame(connection, _ANSWER.encode(_KvChannelAnswer(transport, on_device is not None)))
            limit = len(memory) if on_device else max_chunk_bytes
            while begun := connection.recv(_PLACE.size):
                offset, size_bytes = _PLACE.unpack(begun + sockets.receive(connection, _PLACE.size - len(begun)))
                if not (0 < size_bytes <= limit and offset + size_bytes <= len(memory)):
                    raise ProtocolError(f"a chunk of {size_bytes} bytes at {offset} is out of bounds")
                fetch(offset, size_bytes)
                deliver(hello.lease, hello.channel, memory[offset : offset + size_bytes], transport)
                connection.sendall(_WRITTEN)

    def _inlet_on_device(
        self, connection: socket.socket, hello: _KvChannelHello, device: DeviceBuffers | None, stack: ExitStack
    ) -> _Inlet | None:
        if device and hello.device_ring and self._choice is TransportChoice.AUTO:
            memory = device.open(hello.device_ring, DEVICE_RING_BYTES)
            return _Inlet("cuda-ipc", memory) if memory else None
        if hello.device_nixl and self._choice is TransportChoice.NIXL:
            ring = stack.enter_context(self._rings.borrow_on(device, is_shared=False))
            if ring and _nixl_offer(ring):
                return _nixl_inlet(connection, ring, hello.device_nixl, stack)
        return None

    def _inlet_on_host(
        self, connection: socket.socket, hello: _KvChannelHello, device: DeviceBuffers | None, stack: ExitStack
    ) -> _Inlet:
        shared_ring = None if self._choice is TransportChoice.TCP else hello.shared_ring
        if shared_ring and (memory := open_shared_memory(shared_ring, hello.ring_bytes)):
            return _Inlet("shm", memory)
        ring = stack.enter_context(self._rings.borrow(hello.ring_bytes))
        ring.pin(device)
        if hello.nixl and self._choice is TransportChoice.NIXL:
            return _nixl_inlet(connection, ring, hello.nixl, stack)
        return _Inlet(
            "tcp", ring.memory, lambda at, size: sockets.receive_into(connection, ring.memory[at : at + size])
        )


def _nixl_offer(ring: DeviceRingBuffer | None) -> NixlOffer | None:
    """None if NIXL cannot register the GPU's memory, as when its UCX was built without CUDA."""
    with suppress(SetupError):
        return ring.agent.offer if ring else None
    return None


def _nixl_inlet(
    connection: socket.socket, ring: KvRingBuffer | DeviceRingBuffer, offer: NixlOffer, stack: ExitStack
) -> _Inlet:
    read = stack.enter_context(ring.agent.reading(offer))

    def fetch(offset: int, size_bytes: int) -> None:
        read(offset, size_bytes)
        connection.sendall(_FETCHED)

    return _Inlet("nixl", ring.memory, fetch)


class KvChunkWriter:
    """To send a chunk, get its memory from `room`, fill that, and call `send`."""

    def __init__(
        self, connection: socket.socket, ring: KvRingBuffer | DeviceRingBuffer, transport: Transport, chunk_bytes: int
    ) -> None:
        self.chunk_bytes = chunk_bytes  # the size to aim for
        self._connection = connection
        self._ring = ring
        self.transport = transport
        self._place = range(0)
        self._unwritten = deque[range]()

    def room(self, size_bytes: int) -> KvBuffer:
        """Takes the buffer's start whenever that is free, so that as little memory as possible is ever touched."""
        while self._unwritten and sockets.is_readable(self._connection):
            self._read_ack()
        while (place := self._free_place(size_bytes)) is None:
            self._read_ack()
        self._place = place
        return self._ring.memory[place.start : place.stop]

    def send(self, chunk: KvBuffer) -> None:
        self._unwritten.append(self._place)
        self._connection.sendall(_PLACE.pack(self._place.start, len(chunk)))
        if self.transport == "tcp" and isinstance(chunk, memoryview):
            sockets.send(self._connection, chunk)
        elif self.transport == "nixl":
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
