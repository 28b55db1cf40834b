"""A node's `/liveness` and `/health`, for an orchestrator. It is healthy while it serves a master."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from baton_common.errors import SetupError
from baton_common.net import sockets
from baton_common.net.listeners import listen, parse_address
from baton_common.settings import SecuritySettings


class HealthServer:
    def __init__(self, address: str | None, security: SecuritySettings) -> None:
        self.is_ready: Callable[[], bool] = lambda: False
        if address is not None:
            if not (local := parse_address(address, "--probe-listen")).port:
                raise SetupError(f"--probe-listen takes HOST:PORT, not {address!r}.")
            listener = listen(local, "--probe-listen", security)
            threading.Thread(target=sockets.serve, args=(listener, self._answer), name="probes", daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError):
            _HealthHandler(connection, connection.getpeername(), self)  # type: ignore[arg-type]


class _HealthHandler(BaseHTTPRequestHandler):
    server: HealthServer  # type: ignore[assignment]
    timeout = 5

    def do_GET(self) -> None:
        health = HTTPStatus.OK if self.server.is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
        self.send_response({"/liveness": HTTPStatus.OK, "/health": health}.get(self.path, HTTPStatus.NOT_FOUND))
        self.end_headers()

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
