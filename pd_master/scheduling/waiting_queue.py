"""The generations that no node has started to compute.

Most wait in the master's queue, or have been sent to a node's. Two kinds are set aside, so that they hold up nobody:
an unschedulable one, which no node can run, until a node joins; and one that backs off, for a whole tick of the clock.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import TypeAlias

from baton_common.scheduling.slo import OVERDUE_TURN
from pd_master.scheduling.generation import DispatchState

_Rank: TypeAlias = tuple[bool, int, int]  # whether it is new (not requeued), its priority, and its arrival number


class MasterWaitingQueue:
    def __init__(self, overdue_s: float) -> None:
        self._overdue_s = overdue_s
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
        oldest = next(iter(self._ranks))
        its_turn = self._turns % OVERDUE_TURN == 0 and now - oldest.queued_at > self._overdue_s
        is_new, *_ = self._queue[0][0]
        return oldest if its_turn and is_new else self._queue[0][1]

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
        rank = self._ranks[generation] = not first, generation.priority, -number if first else number
        insort(self._queue, (rank, generation))
        choices, length = self._sizes[generation] = len(generation.log.outputs), generation.log.next_length
        insort(self._by_size.setdefault(choices, []), (length, rank, generation))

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
        if (rank := self._ranks.pop(generation, None)) is not None:
            del self._queue[bisect_left(self._queue, rank, key=itemgetter(0))]
            choices, length = self._sizes.pop(generation)
            entries = self._by_size[choices]
            del entries[bisect_left(entries, (length, rank), key=itemgetter(0, 1))]
            if not entries:
                del self._by_size[choices]
