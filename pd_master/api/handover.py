"""The master's part in keeping its clients' connections through its own crash. See `baton_common.net.handover`."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from starlette.types import Scope

from baton_common.net.handover import SLOTS, HandoverMessage, WriteJournal, carried_bytes
from baton_common.system.memfd import create_memfd
from pd_master.api.connections import ClientConnection, InheritedRequest, connection_of

_RETRY_S = 0.01
_FRAMING_HEADERS = b"content-length", b"transfer-encoding", b"expect"


class KeptRequest:
    """A request whose connection the launcher holds too, until `release`."""

    def __init__(
        self, connection: ClientConnection, journal: WriteJournal, slot: int, drop: Callable[[int], None]
    ) -> None:
        self._connection, self._journal, self._drop = connection, journal, drop
        self._slot: int | None = slot
        self._numbers = count()
        self._carried_bytes = 0
        journal.clear(slot)

    def note_position(self, event_id: str) -> bool:
        """Notes that all which has been written so far leads up to that event. Returns whether it is still kept."""
        connection = self._connection
        assert connection.transport is not None
        try:
            self._carried_bytes = carried_bytes(connection.socket) + connection.transport.get_write_buffer_size()
        except (OSError, ValueError):  # the connection has closed
            self.release()
        self.note_chunk(0, event_id)
        return self._slot is not None

    def note_chunk(self, size_bytes: int, event_id: str) -> None:
        """Call it before a chunk of the body is written. HTTP adds its size in hexadecimal, and two line ends."""
        self._carried_bytes += size_bytes and size_bytes + (size_bytes.bit_length() + 3) // 4 + 4
        if self._slot is not None:
            self._journal.note(self._slot, next(self._numbers), self._carried_bytes, event_id)

    def release(self) -> None:
        if self._slot is not None:
            slot, self._slot = self._slot, None
            self._drop(slot)


class Handover:
    def __init__(self, channel_descriptor: int, journal_descriptor: int) -> None:
        self._channel, self._journal = socket.socket(fileno=channel_descriptor), WriteJournal(journal_descriptor)
        self._channel.setblocking(False)
        os.close(journal_descriptor)
        self._free_slots = list(reversed(range(SLOTS)))
        self._undropped = deque[int]()

    def keep(self, scope: Scope, body: bytes) -> KeptRequest | None:
        """Returns None if the launcher cannot hold the request now. The state of TLS would die with this process."""
        connection = connection_of(scope)
        if not self._free_slots or connection.transport is None or connection.transport.get_extra_info("sslcontext"):
            return None
        inherited, connection.inherited = connection.inherited, None
        kept = KeptRequest(connection, self._journal, slot := self._free_slots.pop(), self._drop)
        if not kept.note_position(inherited.event_id if inherited else ""):
            return None
        try:
            with os.fdopen(create_memfd("request-to-baton"), "wb") as file:
                file.writelines([_head(scope, len(body)), body])
                file.flush()
                descriptors = connection.socket.fileno(), file.fileno()
                HandoverMessage(slot, inherited.crashes if inherited else 0, "", descriptors).send(self._channel)
        except OSError:
            kept.release()
            return None
        return kept

    def receive(self, on_request: Callable[[socket.socket, InheritedRequest], None]) -> None:
        """Passes on each request that the last master has left, as it arrives from the launcher."""

        def read() -> None:
            try:
                message = HandoverMessage.receive(self._channel)
            except BlockingIOError:
                return
            except OSError:
                message = None
            if message is None:
                asyncio.get_running_loop().remove_reader(self._channel)
            elif len(message.descriptors) == 2:
                with os.fdopen(message.descriptors[1], "rb") as file:
                    file.seek(0)
                    request = InheritedRequest(file.read(), message.event_id, message.crashes)
                on_request(socket.socket(fileno=message.descriptors[0]), request)
            else:
                message.close()

        asyncio.get_running_loop().add_reader(self._channel, read)

    def _drop(self, slot: int) -> None:
        self._undropped.append(slot)
        if len(self._undropped) == 1:
            self._send_drops()

    def _send_drops(self) -> None:
        """A slot is reused only once the launcher is sure to learn that its last request has ended."""
        while self._undropped:
            try:
                with suppress(ConnectionError):  # the launcher has gone, and this process is about to follow
                    HandoverMessage(self._undropped[0]).send(self._channel)
            except OSError:
                asyncio.get_running_loop().call_later(_RETRY_S, self._send_drops)
                return
            self._free_slots.append(self._undropped.popleft())


def _head(scope: Scope, body_bytes: int) -> bytes:
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    lines = [b"%s %s HTTP/%s" % (scope["method"].encode(), target, scope["http_version"].encode())]
    lines += [b"%s: %s" % header for header in scope["headers"] if header[0] not in _FRAMING_HEADERS]
    return b"\r\n".join([*lines, b"content-length: %d" % body_bytes, b"", b""])
