"""Tracks the requests that were dispatched ahead of a blocked one. `baton_common.scheduling.backfill` has the rule."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from baton_common.protocol.messages import Attempt
from baton_common.scheduling.backfill import choices_to_reserve, grace_s
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.migration import capacity_of


class _BackfillReservation(NamedTuple):
    blocked: Attempt
    node: NodeRecord
    due_at: float  # when the grace period ends


class BackfillVictims(NamedTuple):
    node: NodeRecord
    victims: list[DispatchState]  # these must leave the node now for the blocked request to fit; youngest first


class DispatcherBackfill:
    def __init__(self, limits: SloLimits, generations: Mapping[int, DispatchState]) -> None:
        self._grace_s = grace_s(limits)
        self._generations = generations
        self._backfilled_at: dict[DispatchState, float] = {}  # an entry lasts until its request ends or is preempted
        self._claim: _BackfillReservation | None = None

    @property
    def claimed_node(self) -> NodeRecord | None:
        """The node that the last `review` reserved for the blocked request. Nothing may be backfilled onto it."""
        return self._claim.node if self._claim else None

    def note_backfill(self, generation: DispatchState, now: float) -> None:
        self._backfilled_at[generation] = now

    def discard(self, generation: DispatchState) -> None:
        self._backfilled_at.pop(generation, None)

    def review(self, blocked: DispatchState, decoders: list[NodeRecord], now: float) -> BackfillVictims | None:
        """Claims a node where only backfilled requests keep `blocked` out, and preempts them after the grace period.

        A claim stands for that whole period, or a report that lags behind a request's end would let more be backfilled.
        """
        claim = self._claim
        if claim and (claim.blocked != blocked.attempt or claim.node not in decoders):
            claim = None
        if claim and now < claim.due_at:
            return None
        self._claim, by_node = None, self._backfilled_ahead_of(blocked)
        if claim and (victims := by_node.get(claim.node)) and self._fits_without(victims, blocked, claim.node):
            return self._preempt_fewest(victims, blocked, claim.node)
        for node, victims in by_node.items():
            if node in decoders and self._fits_without(victims, blocked, node):
                self._claim = _BackfillReservation(blocked.attempt, node, now + self._grace_s)
                break
        return None

    def _backfilled_ahead_of(self, blocked: DispatchState) -> dict[NodeRecord, list[DispatchState]]:
        blocked_since, by_node = blocked.last_token_at or blocked.queued_at, defaultdict(list)
        for generation, backfilled_at in reversed(self._backfilled_at.items()):
            if generation.route and backfilled_at >= blocked_since:
                by_node[generation.route.decoder].append(generation)
        return by_node

    def _preempt_fewest(
        self, victims: list[DispatchState], blocked: DispatchState, node: NodeRecord
    ) -> BackfillVictims:
        counts = range(1, len(victims))
        enough = 1 + bisect_left(counts, True, key=lambda count: self._fits_without(victims[:count], blocked, node))
        for generation in victims[:enough]:
            self.discard(generation)
        return BackfillVictims(node, victims[:enough])

    def _fits_without(self, victims: list[DispatchState], blocked: DispatchState, node: NodeRecord) -> bool:
        """Estimates whether `blocked` would fit on the node if the `victims` left it.

        The master knows the node's pages only roughly, and a wrong no could starve the blocked request. So it makes two
        optimistic estimates, which must both say yes. The first, the reported room plus what the victims hold, ignores
        shared pages. The second, the whole pool minus what the others hold, ignores other masters' work.
        """
        log, load, gone = blocked.log, node.load, {victim.id for victim in victims}
        needed = node.capacity_for(log.next_length, choices_to_reserve(len(log.outputs), node.info.max_sequences))

        freed = [capacity_of(victim.log, node) for victim in victims if victim.id not in node.incoming]
        promised = [room for log_id, room in node.incoming.items() if log_id not in gone]
        pages, sequences = map(sum, zip(needed, *promised, strict=True))
        # Each running sequence also holds one spare page to grow into.
        if pages > load.room_pages + sum(room.pages + room.sequences for room in freed):
            return False
        if sequences > load.room_sequences + sum(room.sequences for room in freed):
            return False

        pages, shareable = needed.pages, set[str]()
        for other in [self._generations[log_id].log for log_id in node.assigned if log_id not in gone]:
            hashes = other.page_hashes(node.info.page_size)[: len(other.prompt) // node.info.page_size]
            shareable.update(hashes)
            pages += capacity_of(other, node).pages - len(hashes)
        return pages + len(shareable) <= load.pages.total
