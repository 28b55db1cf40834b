"""The generations that no node has started to compute.

Most wait in the master's queue, or have been sent to a node's. Two kinds are set aside, so that they hold up nobody:
an unschedulable one, which no node can run, until a node joins; and one that backs off, for a whole tick of the clock.

In an overload, serving by arrival would make every request late. So one that has spent too much of its TTFT SLO here is
put behind those that can still be in time, as it would be on a node.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import NamedTuple

from baton_common.scheduling.slo import OVERDUE_TURN, SloLimits
from pd_master.scheduling.generation import DispatchState

_LATE_SHARE = 0.5  # of the TTFT SLO; the rest is needed for a node's queue and the prefill


class _Rank(NamedTuple):
    is_new: bool  # and not requeued
    priority: int
    is_late: bool
    number: int


class MasterWaitingQueue:
    def __init__(self, limits: SloLimits) -> None:
        self._limits = limits
        self._unstarted: set[DispatchState] = set()
        self._ranks: dict[DispatchState, _Rank] = {}  # the generations in `_queue`, in order of arrival
        self._queue: list[tuple[_Rank, DispatchState]] = []
        # These two index the queue by number of choices and then by length, so that backfill need not scan it.
        self._sizes: dict[DispatchState, tuple[int, int]] = {}
        self._by_size: dict[int, list[tuple[int, _Rank, DispatchState]]] = {}
        self._unschedulable: dict[DispatchState, None] = {}
        self._backing_off: dict[DispatchState, bool] = {}  # whether a tick has passed since its backoff began
        self._numbers = count()
        self._turns = 0

    def __len__(self) -> int:
        return len(self._unstarted)

    def __contains__(self, generation: object) -> bool:
        return generation in self._unstarted

    def head(self, now: float) -> DispatchState | None:
        """Requeued generations go first, and then each priority. An overdue one gets a turn now and then."""
        if not self._queue:
            return None
        rank, first = self._queue[0]
        oldest = next(iter(self._ranks))
        its_turn = self._turns % OVERDUE_TURN == 0 and now - oldest.queued_at > self._limits.overdue_s
        return oldest if its_turn and rank.is_new else first

    def put_late_last(self, now: float) -> None:
        """Does so only while one that can be in time is waiting too.

        The oldest keeps its place: if it is only too large, the others pass it by backfill, which cannot starve it.
        """
        late_before, oldest = now - _LATE_SHARE * self._limits.ttft_s, next(iter(self._ranks), None)
        fresh = [(rank, generation) for rank, generation in self._queue if rank.is_new and not rank.is_late]
        if any(generation.queued_at >= late_before for _, generation in fresh):
            for rank, generation in [
                each for each in fresh if each[1].queued_at < late_before and each[1] is not oldest
            ]:
                self._unindex(generation)
                self._index(generation, rank._replace(is_late=True))

    def fitting(self, max_tokens: Callable[[int], int]) -> list[DispatchState]:
        """Lists the generations that fit, in order. `max_tokens` gives the length limit for a number of choices."""
        found = []
        for choices, entries in self._by_size.items():
            found += entries[: bisect_right(entries, max_tokens(choices), key=itemgetter(0))]
        return [generation for *_, generation in sorted(found, key=itemgetter(1))]

    def add(self, generation: DispatchState, *, first: bool = False) -> None:
        self._leave_queue(generation)
        self._unstarted.add(generation)
        number = next(self._numbers)
        self._index(generation, _Rank(not first, generation.priority, False, -number if first else number))

    def mark_sent(self, generation: DispatchState, *, in_turn: bool = True) -> None:
        """Notes that the generation now waits in a node's queue. A backfilled one, sent out of turn, uses no turn."""
        self._turns += in_turn
        self._leave_queue(generation)

    def discard(self, generation: DispatchState) -> None:
        self._unstarted.discard(generation)
        self._leave_queue(generation)
        self._unschedulable.pop(generation, None)
        self._backing_off.pop(generation, None)

    def back_off(self, generation: DispatchState) -> None:
        self._leave_queue(generation)
        self._backing_off[generation] = False

    def end_backoffs(self) -> None:
        for generation in [generation for generation, saw_tick in self._backing_off.items() if saw_tick]:
            del self._backing_off[generation]
            self.add(generation, first=True)
        self._backing_off = dict.fromkeys(self._backing_off, True)

    def mark_unschedulable(self, generation: DispatchState) -> None:
        self._leave_queue(generation)
        self._unschedulable[generation] = None

    def requeue_unschedulable(self) -> None:
        while self._unschedulable:
            self.add(self._unschedulable.popitem()[0], first=True)

    def expired(self, timeout_s: float, now: float) -> list[DispatchState]:
        """Lists the generations unschedulable for `timeout_s`, counted from the first call that saw them."""
        expired = []
        for generation in self._unschedulable:
            if generation.unschedulable_since is None:
                generation.unschedulable_since = now
            if now - generation.unschedulable_since >= timeout_s:
                expired.append(generation)
        return expired

    def _leave_queue(self, generation: DispatchState) -> None:
        if generation in self._ranks:
            self._unindex(generation)
            del self._ranks[generation]

    def _index(self, generation: DispatchState, rank: _Rank) -> None:
        self._ranks[generation] = rank
        insort(self._queue, (rank, generation))
        choices, length = self._sizes[generation] = len(generation.log.outputs), generation.log.next_length
        insort(self._by_size.setdefault(choices, []), (length, rank, generation))

    def _unindex(self, generation: DispatchState) -> None:
        rank, (choices, length) = self._ranks[generation], self._sizes.pop(generation)
        del self._queue[bisect_left(self._queue, rank, key=itemgetter(0))]
        entries = self._by_size[choices]
        del entries[bisect_left(entries, (length, rank), key=itemgetter(0, 1))]
        if not entries:
            del self._by_size[choices]
