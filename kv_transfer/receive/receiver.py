"""A rank's KV port. Each connection has a thread, which writes KV, and leaves all other changes to the step loop."""

import logging
import secrets
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from baton_common.net import sockets
from baton_common.protocol.messages import Address, Transport
from kv_transfer import protocol
from kv_transfer.probe import answer_probe
from kv_transfer.receive.leases import LeaseTable
from kv_transfer.receive.rank_receiver import RankKvReceiver
from kv_transfer.send.rank_sender import KvDialer
from kv_transfer.transport import rpc
from model_engine.cache.device_buffers import KvBuffer

logger = logging.getLogger(__name__)

T = TypeVar("T")


class TaskInbox(Protocol):
    def post(self, task: Callable[[], object]) -> None: ...

    def call(self, task: Callable[[], T]) -> T: ...


class KvReceiver:
    """Only the leader rank has `leases`, and so only it accepts control connections."""

    def __init__(
        self,
        advertised: Address,
        kv_endpoint: KvDialer,
        loop: TaskInbox,
        rank_receiver: RankKvReceiver,
        leases: LeaseTable | None = None,
    ) -> None:
        self._advertised = advertised
        self._kv_endpoint = kv_endpoint
        self._loop = loop
        self._rank_receiver = rank_receiver
        self._leases = leases
        rank_receiver.new_lock = threading.Lock

    def start(self, listener: socket.socket) -> None:
        threading.Thread(target=sockets.serve, args=(listener, self._serve), name="kv-receiver", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        kinds, peer = [protocol.DATA, protocol.PROBE, *([protocol.CONTROL] if self._leases else [])], None
        try:
            peer = connection.getpeername()[0]
            kind, connection = sockets.accept_handshake(connection, self._advertised, kinds, self._kv_endpoint.token)
            with connection:
                if kind == protocol.PROBE:
                    answer_probe(connection)
                elif kind == protocol.DATA:
                    limit, device = self._rank_receiver.max_chunk_bytes, self._rank_receiver.pool.device_buffers
                    self._kv_endpoint.transports.receive(connection, limit, self._deliver, device)
                elif self._leases:
                    self._serve_control(connection, self._leases)
        except (EOFError, OSError):
            pass  # every connection ends like this, and the sender reports it if that was too early
        except Exception as error:  # rpyc's parser raises whatever its input trips over
            logger.warning("closed a KV connection from %s: %r", peer, error)

    def _serve_control(self, connection: socket.socket, leases: LeaseTable) -> None:
        granted: list[str] = []

        def reserve(data: bytes) -> bytes:
            request = protocol.RESERVE.decode(data)
            reply = self._loop.call(lambda: leases.reserve(secrets.token_hex(16), request))
            if reply.lease:
                granted.append(reply.lease)
                leases.followers.barrier()
            return protocol.REPLY.encode(reply)

        def commit(data: bytes) -> bytes:
            request = protocol.COMMIT.decode(data)
            leases.followers.barrier()
            return protocol.REPLY.encode(self._loop.call(lambda: leases.commit(request)))

        def cancel(lease_id: str) -> None:
            self._loop.post(lambda: leases.cancel(lease_id))

        procedures = {"reserve": reserve, "commit": commit}
        try:
            rpc.serve(connection, {**procedures, "cancel": lambda data: cancel(protocol.CANCEL.decode(data).lease)})
        finally:
            for lease_id in granted:
                cancel(lease_id)

    def _deliver(self, lease: str, channel: int, chunk: KvBuffer, transport: Transport) -> None:
        if progress := self._rank_receiver.write(lease, channel, chunk, transport):
            self._loop.post(partial(self._rank_receiver.report, progress))
