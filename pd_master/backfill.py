"""The master's books on the logs that have passed one for which no decode node has room. See `common.backfill`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from common.backfill import grace_s
from common.choices import awaited_width
from common.latency import Limits
from common.messages import Attempt
from pd_master.generation import Generation
from pd_master.moves import room_of
from pd_master.registry import Member


class _Claim(NamedTuple):
    waiter: Attempt
    member: Member
    due_at: float


class Recall(NamedTuple):
    member: Member
    passers: list[Generation]  # that must leave it now, for the waiter to fit; youngest first


class Backfill:
    def __init__(self, limits: Limits, generations: Mapping[int, Generation]) -> None:
        self._grace_s = grace_s(limits)
        self._generations = generations
        self._passed_at: dict[Generation, float] = {}  # until each ends or is recalled, whatever else sets it back
        self._claim: _Claim | None = None

    @property
    def claimed(self) -> Member | None:
        """The node that no passer may go to, as of the last review."""
        return self._claim.member if self._claim else None

    def note_pass(self, generation: Generation, now: float) -> None:
        self._passed_at[generation] = now

    def discard(self, generation: Generation) -> None:
        self._passed_at.pop(generation, None)

    def review(self, waiter: Generation, writers: list[Member], now: float) -> Recall | None:
        """A claim stands for the whole grace, since a report that lags behind a passer's end must not let more in."""
        claim = self._claim
        if claim and (claim.waiter != waiter.attempt or claim.member not in writers):
            claim = None
        if claim and now < claim.due_at:
            return None
        self._claim, passers_on = None, self._passers_of(waiter)
        if claim and (passers := passers_on.get(claim.member)) and self._fits_without(passers, waiter, claim.member):
            return self._recall_fewest(passers, waiter, claim.member)
        for member, passers in passers_on.items():
            if member in writers and self._fits_without(passers, waiter, member):
                self._claim = _Claim(waiter.attempt, member, now + self._grace_s)
                break
        return None

    def _passers_of(self, waiter: Generation) -> dict[Member, list[Generation]]:
        waits_since, passers_on = waiter.last_token_at or waiter.queued_at, defaultdict(list)
        for passer, passed_at in reversed(self._passed_at.items()):
            if passer.route and passed_at >= waits_since:
                passers_on[passer.route.writer].append(passer)
        return passers_on

    def _recall_fewest(self, passers: list[Generation], waiter: Generation, member: Member) -> Recall:
        counts = range(1, len(passers))
        enough = 1 + bisect_left(counts, True, key=lambda count: self._fits_without(passers[:count], waiter, member))
        for passer in passers[:enough]:
            self.discard(passer)
        return Recall(member, passers[:enough])

    def _fits_without(self, passers: list[Generation], waiter: Generation, member: Member) -> bool:
        """The master knows the node's pages only roughly, and a wrong no could starve the waiter.

        So it makes two hopeful estimates, and both must agree. What the node reports, with all that the passers hold,
        overlooks pages that several logs share. The pool less what the others hold overlooks other masters' work.
        """
        log, load, gone = waiter.log, member.load, {passer.id for passer in passers}
        needed = member.room_for(log.next_length, awaited_width(len(log.answers), member.info.max_sequences))

        freed = [room_of(passer.log, member) for passer in passers if passer.id not in member.incoming]
        promised = [room for log_id, room in member.incoming.items() if log_id not in gone]
        pages, sequences = map(sum, zip(needed, *promised, strict=True))
        if pages > load.room_pages + sum(room.pages + room.sequences for room in freed):  # each keeps one to grow into
            return False
        if sequences > load.room_sequences + sum(room.sequences for room in freed):
            return False

        pages, shareable = needed.pages, set[str]()
        for other in [self._generations[log_id].log for log_id in member.assigned if log_id not in gone]:
            hashes = other.hashes.of(other.prompt, member.info.page_size)
            shareable.update(hashes)
            pages += room_of(other, member).pages - len(hashes)
        return pages + len(shareable) <= load.pages.total
