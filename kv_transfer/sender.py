"""One transfer from the sender's side, on a thread of its own: reserve, have every rank ship its lanes, commit."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from typing import Literal, TypeAlias

from common.errors import first_line
from common.wire import ProtocolError
from kv_transfer import protocol, rpc
from kv_transfer.cargo import Cargo
from kv_transfer.protocol import Cancel, Commit, Reserve, Verdict
from kv_transfer.shipment import Destination, Dock, Shipment, Shipping

log = logging.getLogger(__name__)

Milestone: TypeAlias = Literal["granted", "committed", "busy", "broken"]


class Sender:
    def __init__(
        self,
        request: Reserve,
        cargo: Cargo,
        destination: Destination,
        notify: Callable[[Milestone], None],
        dock: Dock,
        others: Sequence[Shipping] = (),
    ) -> None:
        self._request = request
        self._cargo = cargo
        self._destination = destination
        self._notify = notify  # called on the sender's thread
        self._dock = dock
        self._shipments = [Shipment(cargo, dock), *others]

    def start(self) -> None:
        threading.Thread(target=self._run, name="kv-sender", daemon=True).start()

    def offer(self, computed: int) -> None:
        """Offering all positions leads to the commit."""
        for shipment in self._shipments if computed > self._cargo.computed else ():
            shipment.offer(computed)

    def release(self) -> None:
        for shipment in self._shipments:
            shipment.release()

    def _run(self) -> None:
        try:
            verdict = self._transfer()
            if verdict.outcome == "refused":
                raise ProtocolError(verdict.reason)
            self._notify(verdict.outcome)
        except Exception as error:  # rpyc raises the peer's errors, of any type
            if not self._cargo.released:
                log.warning("the transfer to %s broke: %r", self._destination.address, first_line(error))
                self._notify("broken")

    def _transfer(self) -> Verdict:
        with self._dock.dial(self._destination, protocol.CONTROL) as control, rpc.client(control) as call:
            grant = protocol.VERDICT.decode(call("reserve", protocol.RESERVE.encode(self._request)))
            if grant.outcome != "granted":
                return grant
            self._notify("granted")
            try:
                commit = Commit(grant.lease, self._request.contents, self._ship(grant))
            except Exception:
                if self._cargo.released:
                    call("cancel", protocol.CANCEL.encode(Cancel(grant.lease)))
                raise
            return protocol.VERDICT.decode(call("commit", protocol.COMMIT.encode(commit)))

    def _ship(self, grant: Verdict) -> tuple[str, ...]:
        lanes = {n: each for shipment in self._shipments for n, each in shipment.ship(grant, self._destination).items()}
        for checksum in as_completed(lanes.values()):
            checksum.result()  # the first lane that breaks ends the wait
        return tuple(lanes[number].result() for number in sorted(lanes))
