"""Where a recurrent model's slot is copied for later prompts.

A slot cannot be wound back, so a prefix hit ends at a snapshot. One is far larger than a page, and they live only in
slots that no sequence needs. So they are taken where a later prompt is likeliest to part from this one: near the
prompt's end and ever more sparsely before it, where it has itself parted from a cached one, and at its answer's end.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from common.prefix_hash import snapshot_name
from model_engine.cache.block_table import CacheSpace
from model_engine.sequence import Sequence

_PAGES_BEFORE_THE_END = 0, 2, 16, 128, 1024


@dataclass
class _Plan:
    stops: set[int]
    latest: str | None = None  # the name of the one in its answer


class Snapshots:
    def __init__(self, space: CacheSpace) -> None:
        self._space = space
        self._plans = WeakKeyDictionary[Sequence, _Plan]()

    def find(self, hashes: list[str]) -> tuple[int, int | None]:
        """How many of these pages lead to a snapshot, and its slot."""
        for count in range(len(hashes), 0, -1):
            for slot in self._space.slots.index.find([snapshot_name(hashes[count - 1])]):
                return count, slot
        return 0, None

    def note_fork(self, sequence: Sequence, position: int) -> None:
        self._plan(sequence).stops.add(position)

    def next_stop(self, sequence: Sequence) -> int:
        return min((stop for stop in self._plan(sequence).stops if stop > sequence.computed), default=sequence.goal)

    def take(self, sequence: Sequence, page_hash: str) -> None:
        """If one is due at the end of this page, which is where the sequence stands."""
        assert sequence.table is not None
        plan, name = self._plan(sequence), snapshot_name(page_hash)
        if sequence.computed in plan.stops:
            sequence.table.snapshot(name)
        elif sequence.computed > sequence.prompt_tokens:
            self._space.slots.forget(plan.latest)
            plan.latest = name if sequence.table.snapshot(name) else None

    def _plan(self, sequence: Sequence) -> _Plan:
        if sequence not in self._plans:
            page_size = self._space.page_size
            last = (sequence.prompt_tokens - 1) // page_size
            self._plans[sequence] = _Plan({(last - back) * page_size for back in _PAGES_BEFORE_THE_END})
        return self._plans[sequence]
