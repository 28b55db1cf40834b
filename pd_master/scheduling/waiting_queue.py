"""The token logs that no node has begun on.

Most are in the queue, or in a node's. One for which no node is left is stranded: it stands aside, so that it
holds up nobody, until a node joins. One that rests stands aside for a whole tick of the clock.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from itertools import count
from operator import itemgetter
from typing import TypeAlias

from baton_common.scheduling.slo import OVERDUE_TURN
from pd_master.scheduling.generation import Generation

_Rank: TypeAlias = tuple[bool, int, int]


class WaitingQueue:
    def __init__(self, overdue_s: float) -> None:
        self._overdue_s = overdue_s
        self._unstarted: set[Generation] = set()
        self._ranks: dict[Generation, _Rank] = {}  # of those in the queue, as they came
        self._queue: list[tuple[_Rank, Generation]] = []
        # The queue again, by the number of choices and then by length, so that finding what fits takes no search.
        self._sizes: dict[Generation, tuple[int, int]] = {}
        self._by_size: dict[int, list[tuple[int, _Rank, Generation]]] = {}
        self._stranded: dict[Generation, None] = {}
        self._resting: dict[Generation, bool] = {}  # whether it has seen a tick
        self._numbers = count()
        self._turns = 0

    def __len__(self) -> int:
        return len(self._unstarted)

    def __contains__(self, generation: Generation) -> bool:
        return generation in self._unstarted

    def head(self, now: float) -> Generation | None:
        """Logs that were set back, and then each priority. One that is overdue gets a turn now and then."""
        if not self._queue:
            return None
        oldest = next(iter(self._ranks))
        its_turn = self._turns % OVERDUE_TURN == 0 and now - oldest.queued_at > self._overdue_s
        is_new, *_ = self._queue[0][0]
        return oldest if its_turn and is_new else self._queue[0][1]

    def fitting(self, longest: Callable[[int], int]) -> list[Generation]:
        """In the queue's order. `longest` gives the longest log that fits, for a number of choices."""
        found = []
        for choices, line in self._by_size.items():
            found += line[: bisect_right(line, longest(choices), key=itemgetter(0))]
        return [generation for *_, generation in sorted(found, key=itemgetter(1))]

    def add(self, generation: Generation, *, first: bool = False) -> None:
        self._leave_queue(generation)
        self._unstarted.add(generation)
        number = next(self._numbers)
        rank = self._ranks[generation] = not first, generation.log.priority, -number if first else number
        insort(self._queue, (rank, generation))
        choices, length = self._sizes[generation] = len(generation.log.answers), generation.log.next_length
        insort(self._by_size.setdefault(choices, []), (length, rank, generation))

    def pass_on(self, generation: Generation, *, in_turn: bool = True) -> None:
        """To a node's queue. One that goes out of turn leaves the head its own."""
        self._turns += in_turn
        self._leave_queue(generation)

    def discard(self, generation: Generation) -> None:
        self._unstarted.discard(generation)
        self._leave_queue(generation)
        self._stranded.pop(generation, None)
        self._resting.pop(generation, None)

    def rest(self, generation: Generation) -> None:
        self._leave_queue(generation)
        self._resting[generation] = False

    def wake_rested(self) -> None:
        for generation in [generation for generation, rested in self._resting.items() if rested]:
            del self._resting[generation]
            self.add(generation, first=True)
        self._resting = dict.fromkeys(self._resting, True)

    def strand(self, generation: Generation) -> None:
        self._leave_queue(generation)
        self._stranded[generation] = None

    def recall_stranded(self) -> None:
        while self._stranded:
            self.add(self._stranded.popitem()[0], first=True)

    def stranded_for(self, timeout_s: float, now: float) -> list[Generation]:
        """The wait counts from the first time that this is asked."""
        overdue = []
        for generation in self._stranded:
            if generation.stranded_at is None:
                generation.stranded_at = now
            if now - generation.stranded_at >= timeout_s:
                overdue.append(generation)
        return overdue

    def _leave_queue(self, generation: Generation) -> None:
        if (rank := self._ranks.pop(generation, None)) is not None:
            del self._queue[bisect_left(self._queue, rank, key=itemgetter(0))]
            choices, length = self._sizes.pop(generation)
            line = self._by_size[choices]
            del line[bisect_left(line, (length, rank), key=itemgetter(0, 1))]
            if not line:
                del self._by_size[choices]
