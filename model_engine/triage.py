"""The order in which a node reads its prompts.

Streams that were under way come first, and then each priority. Within one, the aim is that as many first tokens as
possible come in time. Prompts go by deadline, and whenever one would miss it, the longest so far is put last (Moore
and Hodgson's rule). So that none is put last for ever, the oldest gets a share of the steps once it is overdue.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import count, groupby, islice
from operator import attrgetter, itemgetter
from typing import NamedTuple, TypeAlias

from model_engine.sequence import Sequence


class _Rank(NamedTuple):
    is_new: bool
    priority: int
    is_late: bool
    due_at: float
    number: int


_Ranked: TypeAlias = tuple[_Rank, Sequence]


class Triage:
    """It keeps the sequences that wait for pages. Those whose place can no longer change cost a step nothing."""

    def __init__(self, reading_s: Callable[[Sequence], float]) -> None:
        self._reading_s = reading_s
        self._numbers = count()
        self._waiting: dict[Sequence, tuple[_Rank, float] | None] = {}  # with its place and its time, once settled
        self._unsettled: dict[Sequence, None] = {}
        self._settled: list[_Ranked] = []
        self._settled_s = 0.0
        self.backlog_s = 0.0  # as of the last ranking

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = self._unsettled[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        self._unsettled.pop(sequence, None)
        if settled := self._waiting.pop(sequence, None):
            del self._settled[bisect_left(self._settled, settled[0], key=itemgetter(0))]
            self._settled_s = self._settled_s - settled[1] if self._settled else 0.0

    def overdue(self, readers: list[Sequence], now: float) -> Sequence | None:
        oldest = min([*readers, *islice(self._waiting, 1)], key=attrgetter("asked_at"), default=None)
        return oldest if oldest and now - oldest.asked_at > oldest.limits.overdue_s else None

    def rank(self, readers: list[Sequence], now: float) -> Iterator[Sequence]:
        """Those that wait, together with the `readers` that have their pages. Nothing may be discarded meanwhile."""
        for sequence in [each for each in self._unsettled if each.resumes or each.due_at < now]:
            self._settle(sequence)
        times_s = {sequence: self._reading_s(sequence) for sequence in (*readers, *self._unsettled)}
        self.backlog_s = self._settled_s + sum(times_s.values())
        late = _hopeless(times_s, now)
        ranked = sorted((self._rank(sequence, sequence in late), sequence) for sequence in times_s)
        return map(itemgetter(1), heapq.merge(ranked, self._settled) if self._settled else ranked)

    def _settle(self, sequence: Sequence) -> None:
        del self._unsettled[sequence]
        self._waiting[sequence] = rank, time_s = self._rank(sequence, True), self._reading_s(sequence)
        insort(self._settled, (rank, sequence))
        self._settled_s += time_s

    def _rank(self, sequence: Sequence, is_late: bool) -> _Rank:
        is_new = not sequence.resumes
        return _Rank(is_new, sequence.priority, is_new and is_late, sequence.due_at, next(self._numbers))


def _hopeless(times_s: dict[Sequence, float], now: float) -> set[Sequence]:
    """The fewest that must be late for the others to be in time."""
    late = set()
    done_at = now + sum(time_s for sequence, time_s in times_s.items() if sequence.resumes)
    prompts = sorted((each for each in times_s if not each.resumes), key=attrgetter("priority", "due_at"))
    for _, equals in groupby(prompts, attrgetter("priority")):
        longest: list[tuple[float, int, Sequence]] = []
        put_off_s = 0.0
        for number, sequence in enumerate(equals):
            heapq.heappush(longest, (-times_s[sequence], -number, sequence))
            done_at += times_s[sequence]
            if done_at > sequence.due_at:
                *_, victim = heapq.heappop(longest)
                late.add(victim)
                done_at -= times_s[victim]
                put_off_s += times_s[victim]
        done_at += put_off_s
    return late
