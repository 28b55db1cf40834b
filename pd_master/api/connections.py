"""Shares a server's file descriptors among its connections, so that no crowd can keep out probes and nodes.

A connection is busy while it carries a request that was admitted, or a peer that has proved the cluster token. Any
other is idle, from its TLS handshake on. Requests are admitted only while that leaves a reserve of connections that
are not busy, and the rest get 503. When all are taken, the one that has been idle longest makes way for a newcomer.
So the reserve keeps turning over, and what needs only a moment is answered from it without being admitted.

Idleness is measured on a clock that runs only while all are taken, and that skips the event loop's stalls. A burst
of requests stalls it for seconds, and a newcomer whose request it has not yet read must not pass for a silent one.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, NoReturn, cast

from starlette.types import ASGIApp, Receive, Scope, Send

from baton_common.net.discovery import ANNOUNCE_PATH, LIST_PATH
from baton_common.protocol.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH
from pd_master.api.middleware import RequestIdMiddleware
from pd_master.api.responses import error_response
from pd_master.errors import RequestError

logger = logging.getLogger(__name__)

STATE_KEY = "connection"  # where an ASGI scope's `state` keeps its `ClientConnection`

_RESERVED_METHODS = "GET", "HEAD", "OPTIONS"
_RESERVED_PATHS = "/readiness", "/liveness", ANNOUNCE_PATH, LIST_PATH, DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH
_GRACE_S = 0.5  # how long a new connection has to send its request before it may be evicted
_RECHECK_S = 0.05
_UPLOAD_TIMEOUT_S = 10.0
_LOG_EVERY_S = 10.0
_FULL = RequestError(503, "too_many_connections", "The server has too many connections; try again shortly.")


class InheritedRequest(NamedTuple):
    """A request that an earlier master had read from a connection, before it crashed."""

    raw: bytes
    event_id: str  # the last that the client has been sent, or empty if it has been sent nothing
    crashes: int


class ClientConnection:
    def __init__(self, sock: socket.socket, limiter: "ConnectionLimiter") -> None:
        self.socket = sock
        self.transport: asyncio.Transport | None = None  # once TLS is set up
        self.speaks_http = True
        self.inherited: InheritedRequest | None = None
        self._limiter = limiter
        self._holds = 0

    def hold(self) -> None:
        """Marks the connection as busy, which protects it from eviction."""
        self._holds += 1
        self._limiter.idle_since.pop(self, None)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds and self in self._limiter.open:
                self._limiter.idle_since[self] = self._limiter.clock_s

    def on_closed(self) -> None:
        self._limiter.open.discard(self)
        self._limiter.idle_since.pop(self, None)
        self._limiter.closed_event.set()

    @property
    def is_sending(self) -> bool:
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def evict(self) -> None:
        if self.transport is None:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # this makes the TLS handshake fail
            return
        if self.speaks_http and not (self.is_sending or self.transport.is_closing()):
            self.transport.write(_raw_refusal())
        self.transport.close()
        asyncio.get_running_loop().call_soon(self.transport.abort)  # `close` alone would wait for the peer


class ConnectionLimiter:
    def __init__(self, open_files: int) -> None:
        self.open: set[ClientConnection] = set()
        self.idle_since: dict[ClientConnection, float] = {}  # the oldest first
        self.clock_s = 0.0
        self.closed_event = asyncio.Event()
        self._open_files = open_files
        self._max_open = max(2, open_files - max(32, open_files // 8))  # the process has other files too
        self._max_busy = self._max_open - min(max(16, self._max_open // 8), self._max_open // 2)
        self._refused, self._next_log_at = 0, 0.0

    async def accept(
        self, listener: socket.socket, start: Callable[[ClientConnection], Coroutine[Any, Any, None]]
    ) -> NoReturn:
        """Replaces the event loop's accept loop, which runs out of descriptors and then resets new connections."""
        listener.setblocking(False)
        starting = set[asyncio.Task[None]]()
        try:
            while True:
                await self._make_room()
                try:
                    connection = self.add(await _next_socket(listener))
                except OSError as error:
                    self._log_throttled(f"cannot accept a connection: {error.strerror}")
                    await asyncio.sleep(_RECHECK_S)
                    continue
                starting.add(task := asyncio.create_task(start(connection)))
                task.add_done_callback(starting.discard)
        finally:
            for task in starting:
                task.cancel()

    def add(self, sock: socket.socket) -> ClientConnection:
        self.open.add(connection := ClientConnection(sock, self))
        self.idle_since[connection] = self.clock_s
        return connection

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Adds admission control to the app: a request gets 503 if too many connections are busy."""
        refuse = RequestIdMiddleware(_refuse)

        async def admit(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or _needs_only_a_moment(scope):
                await app(scope, receive, send)
            elif len(self.open) - len(self.idle_since) >= self._max_busy:
                self._count_refusal()
                await refuse(scope, receive, send)
            else:
                with connection_of(scope).held():
                    await app(scope, receive, send)

        return admit

    async def _make_room(self) -> None:
        while len(self.open) >= self._max_open:
            # A connection that is still sending the end of a reply is evicted only if no other is idle.
            quiet = (each for each in self.idle_since if not each.is_sending)
            oldest = next(quiet, None) or next(iter(self.idle_since), None)
            if oldest is not None and self.clock_s - self.idle_since[oldest] >= _GRACE_S:
                del self.idle_since[oldest]
                oldest.evict()
                self._count_refusal()
            self.closed_event.clear()
            began_at = monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_S):
                    await self.closed_event.wait()
            self.clock_s += min(monotonic() - began_at, _RECHECK_S)

    def _count_refusal(self) -> None:
        self._refused += 1
        self._log_throttled(
            f"the limit of {self._open_files} open files allows {self._max_busy} requests and nodes at once, and "
            f"connections are being refused or closed ({self._refused} so far); raise it with `ulimit -n`"
        )

    def _log_throttled(self, message: str) -> None:
        if (now := monotonic()) >= self._next_log_at:
            self._next_log_at = now + _LOG_EVERY_S
            logger.warning("%s", message)


def connection_of(scope: Scope) -> ClientConnection:
    return cast(ClientConnection, scope["state"][STATE_KEY])


def _needs_only_a_moment(scope: Scope) -> bool:
    is_stream = scope["path"].startswith("/v1/responses/") and b"stream=" in scope["query_string"]
    return scope["path"] in _RESERVED_PATHS or (scope["method"] in _RESERVED_METHODS and not is_stream)


async def _next_socket(listener: socket.socket) -> socket.socket:
    try:
        return listener.accept()[0]  # trying this first takes a whole burst in one turn of a busy loop
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    """Reads the body before it refuses: closing a socket with unread bytes resets it, and the reply would be lost."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_UPLOAD_TIMEOUT_S):
            while (await receive()).get("more_body"):
                pass
    await error_response(_FULL, headers={"Connection": "close"})(scope, receive, send)


def _raw_refusal() -> bytes:
    """The 503 that an evicted connection gets. A client that was about to send a request reads it as the reply."""
    reply = error_response(_FULL)
    headers = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
    return b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n%s\r\n%s" % (headers, reply.body)
