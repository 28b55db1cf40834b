"""One rank's part in sending a transfer: a thread for each channel, so the step loop never waits for a receiver.

The threads read the pool but never change it, and read only positions that are finished. The step loop may `release`
the pages at any moment, so each chunk is checked for that after it is read and before it is sent.
"""

import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

from baton_common.errors import first_line
from baton_common.net import sockets
from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.messages import Address
from kv_transfer import protocol
from kv_transfer.checksum import ChannelChecksum
from kv_transfer.protocol import TransferReply
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.transport.data_connection import KvTransports

Checksums: TypeAlias = dict[int, Future[str]]  # by channel


class PagesReleasedError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class KvDestination:
    address: Address
    timeout_s: float


@dataclass(frozen=True)
class KvDialer:
    """What all of a rank's transfers need in order to connect."""

    rank: int
    token: ClusterToken
    transports: KvTransports
    plain_kv: bool = False  # leaves the data connections unencrypted. Token ids travel only on the control connection.

    def dial(self, destination: KvDestination, kind: bytes, address: Address | None = None) -> socket.socket:
        plain = self.plain_kv and kind == protocol.DATA
        return sockets.dial(address or destination.address, kind, self.token, destination.timeout_s, plain=plain)


class RankKvSendHandle(Protocol):
    def offer(self, computed: int) -> None: ...

    def send(self, grant: TransferReply, destination: KvDestination) -> Checksums: ...

    def release(self) -> None: ...


class RankKvSender:
    def __init__(self, outgoing: OutgoingKv, kv_endpoint: KvDialer) -> None:
        self.outgoing = outgoing
        self._kv_endpoint = kv_endpoint
        self._changed = threading.Condition()

    def offer(self, computed: int) -> None:
        with self._changed:
            self.outgoing.offer(computed)
            self._changed.notify_all()

    def send(self, grant: TransferReply, destination: KvDestination) -> Checksums:
        def run(number: int) -> None:
            try:
                checksums[number].set_result(self._send_channel(grant, number, destination))
            except Exception as error:  # NIXL's errors have no common base
                # Only the message is kept. The error's traceback would hold the ring buffer in a reference cycle.
                checksums[number].set_exception(ConnectionError(first_line(error)))

        checksums = {
            number: Future[str]()
            for number, channel in enumerate(grant.channels)
            if channel.source == self._kv_endpoint.rank
        }
        for number in checksums:
            threading.Thread(target=run, args=(number,), name="kv-channel", daemon=True).start()
        return checksums

    def release(self) -> None:
        with self._changed:
            self.outgoing.release()
            self._changed.notify_all()

    def _send_channel(self, grant: TransferReply, number: int, destination: KvDestination) -> str:
        outgoing, channel, checksum, seen = self.outgoing, grant.channels[number], ChannelChecksum(), 0
        max_chunk_bytes, device = outgoing.layout(channel).max_chunk_bytes, outgoing.pool.device_buffers
        with (
            self._kv_endpoint.dial(destination, protocol.DATA, channel.address) as connection,
            self._kv_endpoint.transports.sending(connection, grant.lease, number, max_chunk_bytes, device) as writer,
        ):
            on_read = partial(checksum.add, writer.transport)
            for chunk in outgoing.chunks(grant, channel, writer.room, writer.chunk_bytes, on_read):
                if outgoing.released:
                    raise PagesReleasedError
                if chunk is None:
                    seen = self._wait_for_more_than(seen)
                else:
                    writer.send(chunk)
        return checksum.hexdigest()

    def _wait_for_more_than(self, seen: int) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self.outgoing.computed > seen or self.outgoing.released)
            return self.outgoing.computed
