"""One transfer from the sender's side, on a thread of its own: reserve, have every rank ship its lanes, commit."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from typing import Literal, TypeAlias

from baton_common.errors import first_line
from baton_common.protocol.codec import ProtocolError
from kv_transfer import protocol
from kv_transfer.protocol import CancelKv, CommitKv, ReserveKv, TransferReply
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDestination, KvEndpoint, RankSender, RankSendHandle
from kv_transfer.transport import rpc

log = logging.getLogger(__name__)

SendStatus: TypeAlias = Literal["granted", "committed", "busy", "broken"]


class KvSender:
    def __init__(
        self,
        request: ReserveKv,
        outgoing: OutgoingKv,
        destination: KvDestination,
        notify: Callable[[SendStatus], None],
        kv_endpoint: KvEndpoint,
        others: Sequence[RankSendHandle] = (),
    ) -> None:
        self._request = request
        self._outgoing = outgoing
        self._destination = destination
        self._notify = notify  # called on the sender's thread
        self._kv_endpoint = kv_endpoint
        self._rank_senders = [RankSender(outgoing, kv_endpoint), *others]

    def start(self) -> None:
        threading.Thread(target=self._run, name="kv-sender", daemon=True).start()

    def offer(self, computed: int) -> None:
        """Offering all positions leads to the commit."""
        for rank_sender in self._rank_senders if computed > self._outgoing.computed else ():
            rank_sender.offer(computed)

    def release(self) -> None:
        for rank_sender in self._rank_senders:
            rank_sender.release()

    def _run(self) -> None:
        try:
            reply = self._transfer()
            if reply.outcome == "refused":
                raise ProtocolError(reply.reason)
            self._notify(reply.outcome)
        except Exception as error:  # rpyc raises the peer's errors, of any type
            if not self._outgoing.released:
                log.warning("the transfer to %s broke: %r", self._destination.address, first_line(error))
                self._notify("broken")

    def _transfer(self) -> TransferReply:
        with self._kv_endpoint.dial(self._destination, protocol.CONTROL) as control, rpc.client(control) as call:
            grant = protocol.REPLY.decode(call("reserve", protocol.RESERVE.encode(self._request)))
            if grant.outcome != "granted":
                return grant
            self._notify("granted")
            try:
                commit = CommitKv(grant.lease, self._request.plan, self._send(grant))
            except Exception:
                if self._outgoing.released:
                    call("cancel", protocol.CANCEL.encode(CancelKv(grant.lease)))
                raise
            return protocol.REPLY.decode(call("commit", protocol.COMMIT.encode(commit)))

    def _send(self, grant: TransferReply) -> tuple[str, ...]:
        channels = {
            n: each
            for rank_sender in self._rank_senders
            for n, each in rank_sender.send(grant, self._destination).items()
        }
        for checksum in as_completed(channels.values()):
            checksum.result()  # the first lane that breaks ends the wait
        return tuple(channels[number].result() for number in sorted(channels))
