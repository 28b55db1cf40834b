"""A transfer of KV between two machines, which never breaks."""

from collections.abc import Callable

import xxhash

from baton.plan.clock import Clock
from baton.plan.machine import Machine
from baton.plan.profile import Profile
from kv_transfer.cargo import Cargo
from kv_transfer.protocol import Commit, Reserve, Verdict
from kv_transfer.sender import Milestone


class Transfer:
    """Has the methods of a `Sender`. Its chunks take their time as they are computed, but are written together."""

    def __init__(
        self,
        clock: Clock,
        ends: tuple[Machine, Machine],
        request: Reserve,
        cargo: Cargo,
        profile: Profile,
        notify: Callable[[Milestone], None],
    ) -> None:
        self._clock = clock
        self._source, self._target = ends
        self._leases = self._target.workplace.leases
        self._lease_id = str(request.contents.attempt)
        self._request = request
        self._cargo = cargo
        self._profile = profile
        self._notify = notify
        self._grant: Verdict | None = None
        self._offered = self._sent = 0
        self._free_at = 0.0

    def start(self) -> None:
        self._source.send(self._target.post, self._reserve)

    def offer(self, computed: int) -> None:
        self._cargo.offer(computed)
        if computed > self._offered:
            self._source.send(self._send_up_to, computed)

    def release(self) -> None:
        self._cargo.release()

    def _reserve(self) -> None:
        if not self._cargo.released:
            self._target.send(self._hear, self._leases.reserve(self._lease_id, self._request))

    def _hear(self, verdict: Verdict) -> None:
        assert verdict.outcome != "refused", verdict.reason
        self._notify(verdict.outcome)
        if verdict.outcome == "granted":
            self._grant, self._sent, self._free_at = verdict, verdict.held_tokens, self._clock.now
            self._send_up_to(self._offered)

    def _send_up_to(self, computed: int) -> None:
        self._offered = computed
        if self._grant is None:
            return
        tokens, token_s = max(0, computed - self._sent), self._profile.transfer_token_s
        latest_tokens = min(tokens, self._profile.chunk_tokens)  # any others were ready earlier, during a leap
        self._free_at = max(self._free_at + tokens * token_s, self._clock.now + latest_tokens * token_s)
        self._sent = max(self._sent, computed)
        if computed >= self._cargo.length:
            grant, self._grant = self._grant, None
            self._clock.at(self._free_at, self._target.post, lambda: self._commit(grant))

    def _commit(self, grant: Verdict) -> None:
        checksum = xxhash.xxh3_128()
        for chunk in self._cargo.chunks(grant, grant.lanes[0]):
            assert chunk is not None
            checksum.update(chunk)
            self._leases.inflows.write(self._lease_id, 0, chunk, "tcp")
        commit = Commit(self._lease_id, self._request.contents, (checksum.hexdigest(),))
        self._target.send(self._hear, self._leases.commit(commit))
