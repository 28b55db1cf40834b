"""rpyc, cut down to three calls that take bytes and return bytes."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import rpyc
from rpyc.core import consts

from common import sockets
from common.messages import MAX_MESSAGE_BYTES
from common.wire import ProtocolError

Procedure: TypeAlias = Callable[[bytes], bytes | None]

_CONFIG = {"allow_safe_attrs": False, "allow_exposed_attrs": False, "include_local_traceback": False}
_CALLING = {consts.HANDLE_GETROOT, consts.HANDLE_INSPECT, consts.HANDLE_CALLATTR, consts.HANDLE_DEL}


class _Channel(rpyc.Channel):  # type: ignore[misc]
    """rpyc's own reads a frame of any size, inflates it without limit, and outwaits the socket's timeout."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(rpyc.SocketStream(connection), compress=False)
        self._connection = connection

    def recv(self) -> bytes:
        size_bytes, compressed = self.FRAME_HEADER.unpack(sockets.receive(self._connection, self.FRAME_HEADER.size))
        if compressed or size_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError("an rpyc frame is compressed or too large")
        return bytes(sockets.receive(self._connection, size_bytes + len(self.FLUSHER))[:size_bytes])


class _Connection(rpyc.Connection):  # type: ignore[misc]
    @classmethod
    def _request_handlers(cls) -> dict[int, Any]:
        return {code: handler for code, handler in super()._request_handlers().items() if code in _CALLING}

    def close(self) -> None:
        self._channel.close()  # first, or rpyc would wait for a goodbye from a peer that may be frozen
        super().close()


class _ServingConnection(_Connection):
    def _netref_factory(self, id_pack: Any) -> Any:
        raise ProtocolError("arguments must be bytes, not remote references")


class _Service(rpyc.Service):  # type: ignore[misc]
    def __init__(self, procedures: Mapping[str, Procedure]) -> None:
        self._procedures = procedures

    def _rpyc_getattr(self, name: str) -> Procedure:
        if name not in self._procedures:
            raise AttributeError(f"no procedure {name!r}")
        return self._procedures[name]


def serve(connection: socket.socket, procedures: Mapping[str, Procedure]) -> None:
    """Answers calls until the connection ends."""
    _ServingConnection(_Service(procedures), _Channel(connection), _CONFIG).serve_all()


@contextmanager
def client(connection: socket.socket) -> Iterator[Callable[[str, bytes], object]]:
    """A function that calls a procedure by name, and waits for as long as the socket's timeout."""
    config = _CONFIG | {"sync_request_timeout": connection.gettimeout()}
    with _Connection(rpyc.VoidService(), _Channel(connection), config) as link:
        yield lambda name, argument: link.sync_request(consts.HANDLE_CALLATTR, link.root, name, (argument,))
