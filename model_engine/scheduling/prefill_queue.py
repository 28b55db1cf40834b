"""The order in which a node prefills.

Preempted streams come first, and then each priority. Within a priority, the aim is that as many requests as possible
meet the TTFT SLO. Prompts go by deadline, and whenever one would miss it, the longest so far is put last (Moore and
Hodgson's rule). So that none starves, the oldest gets a share of the steps once it is overdue. It takes none from a
short burst of more urgent prompts, or a backlog would slow every request that is meant to pass it.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain, count, groupby, islice, takewhile
from operator import attrgetter, itemgetter
from typing import NamedTuple

from baton_common.scheduling.slo import OVERDUE_TURN
from model_engine.scheduling.sequence import Sequence

_RANKED_PER_STEP = 128
# Of the TTFT SLO, for a prompt that has not begun. In an overload each would otherwise begin at its last moment, and
# the least error in the estimate would make all of them late.
_MARGIN = 0.05


class _PrefillSortKey(NamedTuple):
    is_new: bool
    priority: int
    is_late: bool
    due_at: float
    number: int


class _SortedSequences:
    """Sequences in sorted order, with the prefill time that each was expected to take when it joined."""

    def __init__(self) -> None:
        self.places: list[tuple[_PrefillSortKey, Sequence]] = []
        self.entries: dict[Sequence, tuple[_PrefillSortKey, float]] = {}
        self.total_s = 0.0

    def add(self, sequence: Sequence, rank: _PrefillSortKey, time_s: float) -> None:
        insort(self.places, (rank, sequence))
        self.entries[sequence] = rank, time_s
        self.total_s += time_s

    def discard(self, sequence: Sequence) -> None:
        if entry := self.entries.pop(sequence, None):
            del self.places[bisect_left(self.places, entry[0], key=itemgetter(0))]
            self.total_s = self.total_s - entry[1] if self.places else 0.0


class PrefillWaitingQueue:
    """The sequences that wait for pages. Each step ranks only the first few that can still be in time."""

    def __init__(self, prefill_s: Callable[[Sequence], float]) -> None:
        self._prefill_s = prefill_s
        self._numbers = count()
        self._waiting: dict[Sequence, None] = {}  # in order of arrival
        self._on_time = _SortedSequences()
        self._fixed = _SortedSequences()  # those whose place no longer changes: late ones, and preempted streams
        self._led_at: dict[int, float] = {}  # when a sequence of each priority was last ranked first
        self._steps = 0
        self.backlog_s = self.late_s = 0.0  # as of the last ranking: the work of all, and of those that are put last

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._waiting

    @property
    def with_output(self) -> Iterator[Sequence]:
        return takewhile(attrgetter("has_output"), map(itemgetter(1), self._fixed.places))

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._join(self._fixed if sequence.has_output else self._on_time, sequence)

    def discard(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._on_time.discard(sequence)
        self._fixed.discard(sequence)

    def overdue(self, prefills: list[Sequence], now: float) -> Sequence | None:
        oldest = min([*prefills, *islice(self._waiting, 1)], key=attrgetter("arrived_at"), default=None)
        return oldest if oldest and now - oldest.arrived_at > oldest.limits.overdue_s else None

    def with_overdue_turn(self, ranked: Iterator[Sequence], overdue: Sequence | None, now: float) -> Iterator[Sequence]:
        """Puts the overdue sequence before the ranked ones if this step is its turn. Is called once in each step."""
        self._steps += 1
        if (leader := next(ranked, None)) is None:
            return ranked
        self._led_at = {priority: at for priority, at in self._led_at.items() if now - at < leader.limits.ttft_s}
        self._led_at[leader.priority] = now
        if overdue is None or self._steps % OVERDUE_TURN or leader.priority < overdue.priority <= max(self._led_at):
            return chain([leader], ranked)
        return chain([overdue, leader], ranked)

    def rank(self, prefills: list[Sequence], now: float) -> Iterator[Sequence]:
        """Merges the waiting sequences with the running `prefills`, best first. Discard nothing while iterating."""
        on_time, fixed = self._on_time, self._fixed
        while expired := [sequence for _, sequence in on_time.places[:_RANKED_PER_STEP] if sequence.due_at < now]:
            for sequence in expired:
                on_time.discard(sequence)
                self._join(fixed, sequence)
        near = [sequence for _, sequence in on_time.places[:_RANKED_PER_STEP]]
        times_s = {sequence: self._prefill_s(sequence) for sequence in (*prefills, *near)}
        far_s = max(0.0, on_time.total_s - sum(on_time.entries[sequence][1] for sequence in near))
        self.backlog_s = sum(times_s.values()) + far_s + fixed.total_s
        late = _bound_to_be_late(times_s, now)
        streams_s = sum(fixed.entries[sequence][1] for sequence in self.with_output)
        self.late_s = max(0.0, sum(map(times_s.__getitem__, late)) + fixed.total_s - streams_s)
        ranked = sorted((_rank(each, each in late, number), each) for number, each in enumerate(times_s, -len(times_s)))
        if len(near) == len(self):
            return map(itemgetter(1), ranked)
        return map(itemgetter(1), heapq.merge(ranked, islice(on_time.places, _RANKED_PER_STEP, None), fixed.places))

    def _join(self, line: _SortedSequences, sequence: Sequence) -> None:
        line.add(sequence, _rank(sequence, line is self._fixed, next(self._numbers)), self._prefill_s(sequence))


def _rank(sequence: Sequence, is_late: bool, number: int) -> _PrefillSortKey:
    is_new = not sequence.has_output
    return _PrefillSortKey(is_new, sequence.priority, is_new and is_late, sequence.due_at, number)


def _bound_to_be_late(times_s: dict[Sequence, float], now: float) -> set[Sequence]:
    """Returns the fewest sequences that must miss their TTFT deadline for all the others to meet theirs."""
    late = set()
    done_at = now + sum(time_s for sequence, time_s in times_s.items() if sequence.has_output)
    prompts = sorted((each for each in times_s if not each.has_output), key=attrgetter("priority", "due_at"))
    for _, equals in groupby(prompts, attrgetter("priority")):
        longest: list[tuple[float, int, Sequence]] = []
        put_off_s = 0.0
        for number, sequence in enumerate(equals):
            heapq.heappush(longest, (-times_s[sequence], -number, sequence))
            done_at += times_s[sequence]
            if done_at > sequence.due_at - (0 if sequence.table else _MARGIN * sequence.limits.ttft_s):
                *_, victim = heapq.heappop(longest)
                late.add(victim)
                done_at -= times_s[victim]
                put_off_s += times_s[victim]
        done_at += put_off_s
    return late
