"""A simulated KV transfer between two nodes, which never breaks."""

from collections.abc import Callable

import xxhash

from baton.plan.profile import SpeedProfile
from baton.plan.simulator.clock import VirtualClock
from baton.plan.simulator.node import SimulatedNode
from kv_transfer.protocol import CommitKvMessage, ReserveKvMessage, TransferReply
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.sender import SendStatus


class SimulatedTransfer:
    """Stands in for a `KvSender`. Its chunks take their time as they are computed, but are written together."""

    def __init__(
        self,
        clock: VirtualClock,
        ends: tuple[SimulatedNode, SimulatedNode],
        request: ReserveKvMessage,
        outgoing: OutgoingKv,
        profile: SpeedProfile,
        notify: Callable[[SendStatus], None],
    ) -> None:
        self._clock = clock
        self._source, self._target = ends
        self._leases = self._target.leases
        self._lease_id = str(request.plan.attempt)
        self._request = request
        self._outgoing = outgoing
        self._profile = profile
        self._notify = notify
        self._grant: TransferReply | None = None
        self._offered = self._sent = 0
        self._free_at = 0.0

    def start(self) -> None:
        self._source.send(self._target.post, self._reserve)

    def offer(self, computed: int) -> None:
        self._outgoing.offer(computed)
        if computed > self._offered:
            self._source.send(self._send_up_to, computed)

    def release(self) -> None:
        self._outgoing.release()

    def _reserve(self) -> None:
        if not self._outgoing.released:
            self._target.send(self._on_message, self._leases.reserve(self._lease_id, self._request))

    def _on_message(self, reply: TransferReply) -> None:
        assert reply.outcome != "refused", reply.reason
        self._notify(reply.outcome)
        if reply.outcome == "granted":
            self._grant, self._sent, self._free_at = reply, reply.cached_tokens, self._clock.now
            self._send_up_to(self._offered)

    def _send_up_to(self, computed: int) -> None:
        self._offered = computed
        if self._grant is None:
            return
        tokens, token_s = max(0, computed - self._sent), self._profile.transfer_token_s
        latest_tokens = min(tokens, self._profile.chunk_tokens)  # the rest was ready earlier, in skipped steps
        self._free_at = max(self._free_at + tokens * token_s, self._clock.now + latest_tokens * token_s)
        self._sent = max(self._sent, computed)
        if computed >= self._outgoing.length:
            grant, self._grant = self._grant, None
            self._clock.at(self._free_at, self._target.post, lambda: self._commit(grant))

    def _commit(self, grant: TransferReply) -> None:
        checksum = xxhash.xxh3_128()
        for chunk in self._outgoing.chunks(grant, grant.channels[0]):
            assert isinstance(chunk, memoryview)
            checksum.update(chunk)
            if progress := self._leases.rank_receiver.write(self._lease_id, 0, chunk, "tcp"):
                self._leases.record_progress(progress)
        commit = CommitKvMessage(self._lease_id, self._request.plan, (checksum.hexdigest(),))
        self._target.send(self._on_message, self._leases.commit(commit))
