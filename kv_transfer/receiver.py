"""The receiver's port. Each connection has a thread, which leaves every change to the step loop."""

import logging
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from common import sockets
from common.cluster_token import ClusterToken
from common.messages import Address, Transport
from common.settings import TransportChoice
from kv_transfer import protocol, rpc, transports
from kv_transfer.leases import Leases

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_CONNECTIONS = 2048


class StepLoop(Protocol):
    def post(self, task: Callable[[], object]) -> None: ...

    def call(self, task: Callable[[], T]) -> T: ...


class Receiver(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        advertised: Address,
        leases: Leases,
        loop: StepLoop,
        *,
        transport: TransportChoice,
        token: ClusterToken,
    ) -> None:
        super().__init__(listener.getsockname(), socketserver.BaseRequestHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._advertised = advertised
        self._leases = leases
        self._loop = loop
        self._transport = transport
        self._token = token
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, name="kv-receiver", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        if not self._connections.acquire(blocking=False):
            return
        try:
            self._serve(request)
        except (EOFError, OSError):
            pass  # every connection ends so; whether that was early is for the sender to say
        except Exception as error:  # rpyc's parser raises whatever its input trips over
            log.warning("closed a KV connection from %s: %r", client_address[0], error)
        finally:
            self._connections.release()

    def _serve(self, connection: socket.socket) -> None:
        kind = sockets.greet(connection, self._advertised, (protocol.CONTROL, protocol.DATA), self._token)
        if kind == protocol.CONTROL:
            self._serve_control(connection)
        else:
            transports.receive_chunks(connection, self._transport, self._leases.manifest.max_chunk_bytes, self._deliver)

    def _serve_control(self, connection: socket.socket) -> None:
        granted: list[str] = []

        def reserve(data: bytes) -> bytes:
            request = protocol.RESERVE.decode(data)
            verdict = self._loop.call(lambda: self._leases.reserve(secrets.token_hex(16), request))
            if verdict.lease:
                granted.append(verdict.lease)
            return protocol.VERDICT.encode(verdict)

        def commit(data: bytes) -> bytes:
            request = protocol.COMMIT.decode(data)
            return protocol.VERDICT.encode(self._loop.call(lambda: self._leases.commit(request)))

        def cancel(data: bytes) -> None:
            self._cancel(protocol.CANCEL.decode(data).lease)

        try:
            rpc.serve(connection, {"reserve": reserve, "commit": commit, "cancel": cancel})
        finally:
            for lease_id in granted:
                self._cancel(lease_id)

    def _cancel(self, lease_id: str) -> None:
        self._loop.post(lambda: self._leases.cancel(lease_id))

    def _deliver(self, lease_id: str, chunk: memoryview, transport: Transport, done: Callable[[], None]) -> None:
        def write() -> None:
            self._leases.write(lease_id, chunk, transport)
            done()

        self._loop.post(write)
