"""One rank's part in sending a transfer: a thread for each of its lanes, so the step loop never waits for a receiver.

The threads read the pool but never change it, and read only positions that are finished. The step loop may `release`
the pages at any moment, so each chunk is checked for that after it is read and before it is sent.
"""

import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import xxhash

from common import sockets
from common.cluster_token import ClusterToken
from common.errors import first_line
from common.messages import Address
from kv_transfer import protocol
from kv_transfer.cargo import Cargo
from kv_transfer.protocol import Verdict
from kv_transfer.transports import Transports

Checksums: TypeAlias = dict[int, Future[str]]  # by lane


class Released(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Destination:
    address: Address
    timeout_s: float


@dataclass(frozen=True)
class Dock:
    """What a rank's transfers share."""

    rank: int
    token: ClusterToken
    transports: Transports

    def dial(self, destination: Destination, kind: bytes, address: Address | None = None) -> socket.socket:
        return sockets.dial(address or destination.address, kind, self.token, destination.timeout_s)


class Shipping(Protocol):
    def offer(self, computed: int) -> None: ...

    def ship(self, grant: Verdict, destination: Destination) -> Checksums: ...

    def release(self) -> None: ...


class Shipment:
    def __init__(self, cargo: Cargo, dock: Dock) -> None:
        self.cargo = cargo
        self._dock = dock
        self._changed = threading.Condition()

    def offer(self, computed: int) -> None:
        with self._changed:
            self.cargo.offer(computed)
            self._changed.notify_all()

    def ship(self, grant: Verdict, destination: Destination) -> Checksums:
        def run(number: int) -> None:
            try:
                checksums[number].set_result(self._send_lane(grant, number, destination))
            except Exception as error:  # NIXL's have no common base
                # Only its words: through its frames, the error itself would keep the lane's ring in a cycle.
                checksums[number].set_exception(ConnectionError(first_line(error)))

        checksums = {number: Future[str]() for number, lane in enumerate(grant.lanes) if lane.source == self._dock.rank}
        for number in checksums:
            threading.Thread(target=run, args=(number,), name="kv-lane", daemon=True).start()
        return checksums

    def release(self) -> None:
        with self._changed:
            self.cargo.release()
            self._changed.notify_all()

    def _send_lane(self, grant: Verdict, number: int, destination: Destination) -> str:
        cargo, lane, checksum, seen = self.cargo, grant.lanes[number], xxhash.xxh3_128(), 0
        with (
            self._dock.dial(destination, protocol.DATA, lane.address) as connection,
            self._dock.transports.sending(connection, grant.lease, number, cargo.form(lane).max_chunk_bytes) as outflow,
        ):
            for chunk in cargo.chunks(grant, lane, outflow.room):
                if cargo.released:
                    raise Released
                if chunk is None:
                    seen = self._wait_for_more_than(seen)
                else:
                    checksum.update(chunk)
                    outflow.send(chunk)
        return checksum.hexdigest()

    def _wait_for_more_than(self, seen: int) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self.cargo.computed > seen or self.cargo.released)
            return self.cargo.computed
