"""rpyc, cut down to three calls that take bytes and return bytes."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import rpyc
from rpyc.core import consts

from baton_common.net import sockets
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import MAX_MESSAGE_BYTES

Procedure: TypeAlias = Callable[[bytes], bytes | None]


class _BoundedRpycChannel(rpyc.Channel):  # type: ignore[misc]
    """rpyc's own channel reads a frame of any size, inflates it without limit, and ignores the socket's timeout."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(rpyc.SocketStream(connection), compress=False)
        self._connection = connection

    def poll(self, timeout: Any) -> bool:
        return sockets.has_buffered(self._connection) or bool(super().poll(timeout))

    def recv(self) -> bytes:
        size_bytes, compressed = self.FRAME_HEADER.unpack(sockets.receive(self._connection, self.FRAME_HEADER.size))
        if compressed or size_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError("an rpyc frame is compressed or too large")
        return bytes(sockets.receive(self._connection, size_bytes + len(self.FLUSHER))[:size_bytes])


class _KvRpcConnection(rpyc.Connection):  # type: ignore[misc]
    """A call names its procedure, and no object. That spares the two round trips in which rpyc would fetch one."""

    def __init__(self, connection: socket.socket, procedures: Mapping[str, Procedure]) -> None:
        config = {"include_local_traceback": False, "sync_request_timeout": connection.gettimeout()}
        super().__init__(rpyc.VoidService(), _BoundedRpycChannel(connection), config)
        self._procedures = procedures

    @classmethod
    def _request_handlers(cls) -> dict[int, Any]:
        return {consts.HANDLE_CALL: cls._call}

    def _call(self, name: str, argument: bytes) -> bytes | None:
        if name not in self._procedures:
            raise AttributeError(f"no procedure {name!r}")
        return self._procedures[name](argument)

    def _netref_factory(self, id_pack: Any) -> Any:
        raise ProtocolError("arguments must be bytes, not remote references")

    def close(self) -> None:
        self._channel.close()  # first, or rpyc would wait for a goodbye from a peer that may be frozen
        super().close()


def serve(connection: socket.socket, procedures: Mapping[str, Procedure]) -> None:
    """Answers calls until the connection ends."""
    _KvRpcConnection(connection, procedures).serve_all()


@contextmanager
def client(connection: socket.socket) -> Iterator[Callable[[str, bytes], object]]:
    """Yields a function that calls a procedure by name, and waits for as long as the socket's timeout."""
    with _KvRpcConnection(connection, {}) as link:
        yield partial(link.sync_request, consts.HANDLE_CALL)
