"""The HTTP server of a master or a config server."""

import asyncio
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from baton_common.errors import SetupError
from baton_common.net.listeners import raise_open_files_limit
from baton_common.protocol.messages import MAX_MESSAGE_BYTES
from baton_common.settings import TlsSettings
from pd_master.api.connections import STATE_KEY, ClientConnection, ConnectionLimiter, InheritedRequest, connection_of

_SHUTDOWN_TIMEOUT_S = 2
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so they never reuse a closing one
_MAX_UNTRUSTED_BYTES = 64 << 10


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: TlsSettings) -> None:
        self._tls = _tls_context(tls)
        self._connections = ConnectionLimiter(raise_open_files_limit())
        config = uvicorn.Config(
            self._connections.wrap(app),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            ws=_LimitedWebSocketProtocol,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # the nodes send heartbeats of their own
        )
        self._resuming = set[asyncio.Task[None]]()
        super().__init__(config)

    @asynccontextmanager
    async def running(self, listener: socket.socket) -> AsyncIterator[None]:
        serving = asyncio.create_task(self.serve(sockets=[]))
        accepting = asyncio.create_task(self._connections.accept(listener, self._start))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()
            self.should_exit = True
            await serving

    def inherit(self, ready: asyncio.Event, sock: socket.socket, request: InheritedRequest) -> None:
        """Serves a connection of an earlier master's once this one is ready, as if the request came in again."""

        async def resume() -> None:
            await ready.wait()
            connection = self._connections.add(sock)
            connection.inherited = request
            await self._start(connection)

        self._resuming.add(task := asyncio.create_task(resume()))
        task.add_done_callback(self._resuming.discard)

    async def _start(self, connection: ClientConnection) -> None:
        protocol = partial(_TrackedHttpProtocol, self.config, self.server_state, {STATE_KEY: connection})
        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection.socket, ssl=self._tls)
        except OSError:  # the handshake failed
            connection.on_closed()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the caller. uvicorn would close the nodes' links at once, and fail all running requests."""
        yield


def stop_signals() -> asyncio.Queue[signal.Signals]:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


def trust(scope: Scope) -> None:
    """Lets a websocket's peer send messages of full size, and keeps its connection however many others come."""
    scope["state"]["trusted"] = True
    connection_of(scope).hold()


class _HeadlessTransport:
    """For a stream whose client has had its head from an earlier master. uvicorn sends a head in one write."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._has_had_head = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._has_had_head:
            self._has_had_head = True
            if not data.startswith(b"HTTP/1.1 200 "):  # a refusal cannot be put into the middle of a stream
                self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(data)


class _TrackedHttpProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        connection = self.app_state[STATE_KEY]
        connection.transport = transport
        raw, event_id, _ = connection.inherited or (b"", "", 0)
        super().connection_made(cast(asyncio.Transport, _HeadlessTransport(transport)) if event_id else transport)
        if raw:
            line, _, rest = raw.partition(b"\r\n")
            resume = b"last-event-id: %s\r\n" % event_id.encode() if event_id else b""
            self.data_received(b"%s\r\n%s%s" % (line, resume, rest))

    def handle_websocket_upgrade(self) -> None:
        self.app_state[STATE_KEY].speaks_http = False
        super().handle_websocket_upgrade()

    def connection_lost(self, exc: Exception | None) -> None:
        self.app_state[STATE_KEY].on_closed()
        super().connection_lost(exc)


class _LimitedWebSocketProtocol(WebSocketsSansIOProtocol):
    """Cuts off an untrusted peer that sends too much. It counts raw bytes, since a message is buffered whole."""

    _untrusted_bytes = 0

    def data_received(self, data: bytes) -> None:
        if not (hasattr(self, "scope") and self.scope["state"].get("trusted")):
            self._untrusted_bytes += len(data)
        if self._untrusted_bytes > _MAX_UNTRUSTED_BYTES:
            self.transport.abort()
        else:
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.app_state[STATE_KEY].on_closed()
        super().connection_lost(exc)


def _tls_context(tls: TlsSettings) -> ssl.SSLContext | None:
    if tls.tls_cert is None:
        if tls.tls_key is not None:
            raise SetupError("--tls-key needs --tls-cert.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would prompt for one.
        context.load_cert_chain(tls.tls_cert, tls.tls_key, password="")
    except OSError as error:
        malformed = isinstance(error, ssl.SSLError)
        problem = "they must be a certificate and its unencrypted key" if malformed else error.strerror
        raise SetupError(f"Cannot use --tls-cert and --tls-key: {problem}.") from error
    return context
