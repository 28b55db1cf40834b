"""How a client's connection passes from a master that has crashed to the next, under `baton serve` on Linux.

No proxy stands before the master, since one would have to copy every token. Instead, the master gives the launcher a
second descriptor of each request's socket, and a copy of the request. While that is open, a crash closes nothing.

The next master must know exactly what the client has been sent. So before each write, a master notes in shared memory
how many bytes the connection will then have carried, and the id of the last event among them. After a crash, the
launcher asks the kernel how many bytes it really took. If a note has that number, the request is resumed from its id.
If none has, the crash fell within an event, and the connection is closed.
"""

import fcntl
import mmap
import os
import socket
import struct
import termios
from collections.abc import Sequence
from typing import NamedTuple

SLOTS = 16384  # how many requests can be kept at once

_NOTES, _NOTE_BYTES = 8, 1024  # the event loop may hold back the latest few writes, so one note is not enough
_NOTE = struct.Struct("<QH")  # the bytes carried, plus one so that a blank note matches nothing, and the id's length
_MESSAGE = struct.Struct("<IB")
_BYTES_ACKED = struct.Struct("=120xQ")  # in Linux's `struct tcp_info`
_INT = struct.Struct("=i")


class HandoverMessage(NamedTuple):
    """From the master, one with descriptors asks to keep a request in that slot, and one without to drop it.

    From the launcher, it is a request to continue. The descriptors are the socket, and a file with the request.
    """

    slot: int
    crashes: int = 0  # how many masters have died under the request
    event_id: str = ""  # empty if nothing of the reply has been sent
    descriptors: Sequence[int] = ()

    def send(self, channel: socket.socket) -> None:
        data = _MESSAGE.pack(self.slot, self.crashes) + self.event_id.encode()
        if self.descriptors:
            socket.send_fds(channel, [data], self.descriptors)
        else:
            channel.send(data)

    @classmethod
    def receive(cls, channel: socket.socket) -> "HandoverMessage | None":
        """Returns None once the other end has closed."""
        data, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE.size + _NOTE_BYTES, 2)
        if not data:
            return None
        slot, crashes = _MESSAGE.unpack_from(data)
        return cls(slot, crashes, data[_MESSAGE.size :].decode(), descriptors)

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


class WriteJournal:
    SIZE_BYTES = SLOTS * _NOTES * _NOTE_BYTES  # of which only the slots in use take memory

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE_BYTES)

    def clear(self, slot: int) -> None:
        for number in range(_NOTES):
            _NOTE.pack_into(self._memory, (slot * _NOTES + number) * _NOTE_BYTES, 0, 0)

    def note(self, slot: int, number: int, carried_bytes: int, event_id: str) -> None:
        start, note = (slot * _NOTES + number % _NOTES) * _NOTE_BYTES, event_id.encode()
        if _NOTE.size + len(note) <= _NOTE_BYTES:
            self._memory[start : start + _NOTE.size + len(note)] = _NOTE.pack(carried_bytes + 1, len(note)) + note

    def event_id_at(self, slot: int, carried_bytes: int) -> str | None:
        for start in range(slot * _NOTES * _NOTE_BYTES, (slot + 1) * _NOTES * _NOTE_BYTES, _NOTE_BYTES):
            noted, length = _NOTE.unpack_from(self._memory, start)
            if noted == carried_bytes + 1:
                return self._memory[start + _NOTE.size : start + _NOTE.size + length].decode()
        return None


def carried_bytes(connection: socket.socket) -> int:
    """How many bytes the kernel has taken for a TCP connection: those acknowledged, and those in its queue."""

    def acknowledged() -> int:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
        if len(info) < _BYTES_ACKED.size:
            raise OSError("this kernel does not count a connection's bytes")
        return int(_BYTES_ACKED.unpack(info)[0])

    while True:
        before, (queued,) = acknowledged(), _INT.unpack(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(_INT.size)))
        if before == acknowledged():
            return before + int(queued)
