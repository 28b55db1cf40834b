"""Tracks the requests that were dispatched ahead of a blocked one. `baton_common.scheduling.backfill` has the rule."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from baton_common.protocol.messages import Attempt
from baton_common.scheduling.backfill import choices_to_reserve, grace_s
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.generation import Generation
from pd_master.scheduling.migration import room_of


class _RoomClaim(NamedTuple):
    waiter: Attempt
    node: NodeRecord
    due_at: float


class BackfillPreemption(NamedTuple):
    node: NodeRecord
    passers: list[Generation]  # that must leave it now, for the waiter to fit; youngest first


class ClusterBackfill:
    def __init__(self, limits: SloLimits, generations: Mapping[int, Generation]) -> None:
        self._grace_s = grace_s(limits)
        self._generations = generations
        self._passed_at: dict[Generation, float] = {}  # until each ends or is recalled, whatever else sets it back
        self._claim: _RoomClaim | None = None

    @property
    def claimed(self) -> NodeRecord | None:
        """The node that no passer may go to, as of the last review."""
        return self._claim.node if self._claim else None

    def note_pass(self, generation: Generation, now: float) -> None:
        self._passed_at[generation] = now

    def discard(self, generation: Generation) -> None:
        self._passed_at.pop(generation, None)

    def review(self, waiter: Generation, decoders: list[NodeRecord], now: float) -> BackfillPreemption | None:
        """A claim stands for the whole grace, since a report that lags behind a passer's end must not let more in."""
        claim = self._claim
        if claim and (claim.waiter != waiter.attempt or claim.node not in decoders):
            claim = None
        if claim and now < claim.due_at:
            return None
        self._claim, passers_on = None, self._passers_of(waiter)
        if claim and (passers := passers_on.get(claim.node)) and self._fits_without(passers, waiter, claim.node):
            return self._recall_fewest(passers, waiter, claim.node)
        for node, passers in passers_on.items():
            if node in decoders and self._fits_without(passers, waiter, node):
                self._claim = _RoomClaim(waiter.attempt, node, now + self._grace_s)
                break
        return None

    def _passers_of(self, waiter: Generation) -> dict[NodeRecord, list[Generation]]:
        waits_since, passers_on = waiter.last_token_at or waiter.queued_at, defaultdict(list)
        for passer, passed_at in reversed(self._passed_at.items()):
            if passer.route and passed_at >= waits_since:
                passers_on[passer.route.decoder].append(passer)
        return passers_on

    def _recall_fewest(self, passers: list[Generation], waiter: Generation, node: NodeRecord) -> BackfillPreemption:
        counts = range(1, len(passers))
        enough = 1 + bisect_left(counts, True, key=lambda count: self._fits_without(passers[:count], waiter, node))
        for passer in passers[:enough]:
            self.discard(passer)
        return BackfillPreemption(node, passers[:enough])

    def _fits_without(self, passers: list[Generation], waiter: Generation, node: NodeRecord) -> bool:
        """The master knows the node's pages only roughly, and a wrong no could starve the waiter.

        So it makes two hopeful estimates, and both must agree. What the node reports, with all that the passers hold,
        overlooks pages that several logs share. The pool less what the others hold overlooks other masters' work.
        """
        log, load, gone = waiter.log, node.load, {passer.id for passer in passers}
        needed = node.room_for(log.next_length, choices_to_reserve(len(log.answers), node.info.max_sequences))

        freed = [room_of(passer.log, node) for passer in passers if passer.id not in node.incoming]
        promised = [room for log_id, room in node.incoming.items() if log_id not in gone]
        pages, sequences = map(sum, zip(needed, *promised, strict=True))
        if pages > load.room_pages + sum(room.pages + room.sequences for room in freed):  # each keeps one to grow into
            return False
        if sequences > load.room_sequences + sum(room.sequences for room in freed):
            return False

        pages, shareable = needed.pages, set[str]()
        for other in [self._generations[log_id].log for log_id in node.assigned if log_id not in gone]:
            hashes = other.hashes.of(other.prompt, node.info.page_size)
            shareable.update(hashes)
            pages += room_of(other, node).pages - len(hashes)
        return pages + len(shareable) <= load.pages.total
