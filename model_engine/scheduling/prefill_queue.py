"""The order in which a node reads its prompts.

Streams that were under way come first, and then each priority. Within one, the aim is that as many first tokens as
possible come in time. Prompts go by deadline, and whenever one would miss it, the longest so far is put last (Moore
and Hodgson's rule). So that none is put last for ever, the oldest gets a share of the steps once it is overdue.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import count, groupby, islice, takewhile
from operator import attrgetter, itemgetter
from typing import NamedTuple

from model_engine.scheduling.sequence import Sequence

_WEIGHED = 128


class _SortKey(NamedTuple):
    is_new: bool
    priority: int
    is_late: bool
    due_at: float
    number: int


class _RankedQueue:
    """Sequences by rank, and the time that each was expected to take when it joined."""

    def __init__(self) -> None:
        self.places: list[tuple[_SortKey, Sequence]] = []
        self.entries: dict[Sequence, tuple[_SortKey, float]] = {}
        self.total_s = 0.0

    def add(self, sequence: Sequence, rank: _SortKey, time_s: float) -> None:
        insort(self.places, (rank, sequence))
        self.entries[sequence] = rank, time_s
        self.total_s += time_s

    def discard(self, sequence: Sequence) -> None:
        if entry := self.entries.pop(sequence, None):
            del self.places[bisect_left(self.places, entry[0], key=itemgetter(0))]
            self.total_s = self.total_s - entry[1] if self.places else 0.0


class PrefillQueue:
    """It keeps the sequences that wait for pages. A step weighs only the first few whose place can still change."""

    def __init__(self, prefill_s: Callable[[Sequence], float]) -> None:
        self._prefill_s = prefill_s
        self._numbers = count()
        self._waiting: dict[Sequence, None] = {}  # as they came
        self._hopeful, self._settled = _RankedQueue(), _RankedQueue()
        self.backlog_s = 0.0  # as of the last ranking

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._waiting

    @property
    def resuming(self) -> Iterator[Sequence]:
        return takewhile(attrgetter("resumes"), map(itemgetter(1), self._settled.places))

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._join(self._settled if sequence.resumes else self._hopeful, sequence)

    def discard(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._hopeful.discard(sequence)
        self._settled.discard(sequence)

    def overdue(self, readers: list[Sequence], now: float) -> Sequence | None:
        oldest = min([*readers, *islice(self._waiting, 1)], key=attrgetter("asked_at"), default=None)
        return oldest if oldest and now - oldest.asked_at > oldest.limits.overdue_s else None

    def rank(self, readers: list[Sequence], now: float) -> Iterator[Sequence]:
        """Those that wait, together with the `readers` that have their pages. Nothing may be discarded meanwhile."""
        hopeful, settled = self._hopeful, self._settled
        while expired := [sequence for _, sequence in hopeful.places[:_WEIGHED] if sequence.due_at < now]:
            for sequence in expired:
                hopeful.discard(sequence)
                self._join(settled, sequence)
        near = [sequence for _, sequence in hopeful.places[:_WEIGHED]]
        times_s = {sequence: self._prefill_s(sequence) for sequence in (*readers, *near)}
        far_s = max(0.0, hopeful.total_s - sum(hopeful.entries[sequence][1] for sequence in near))
        self.backlog_s = sum(times_s.values()) + far_s + settled.total_s
        late = _hopeless(times_s, now)
        ranked = sorted((_rank(each, each in late, number), each) for number, each in enumerate(times_s, -len(times_s)))
        if len(near) == len(self):
            return map(itemgetter(1), ranked)
        return map(itemgetter(1), heapq.merge(ranked, islice(hopeful.places, _WEIGHED, None), settled.places))

    def _join(self, line: _RankedQueue, sequence: Sequence) -> None:
        line.add(sequence, _rank(sequence, line is self._settled, next(self._numbers)), self._prefill_s(sequence))


def _rank(sequence: Sequence, is_late: bool, number: int) -> _SortKey:
    is_new = not sequence.resumes
    return _SortKey(is_new, sequence.priority, is_new and is_late, sequence.due_at, number)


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
