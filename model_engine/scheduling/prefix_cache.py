"""Prefix caching: what a sequence takes from the cache, and what it adds.

A recurrent model's state cannot be wound back, so its cache hits must end at a snapshot of that state. A snapshot is
far larger than a page, and lives only in a state slot that no sequence needs. So snapshots are taken where a later
prompt is likeliest to diverge from this one: near the prompt's end and ever more sparsely before it, where it has
itself diverged from a cached prompt, and at the end of its output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from baton_common.protocol.prefix_hash import resumable_pages, snapshot_name
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.sliding_window import FROM_THE_START, WindowPrefix
from model_engine.scheduling.sequence import Sequence

_PAGES_BEFORE_THE_END = 0, 2, 16, 128, 1024


@dataclass
class _StateSnapshotPlan:
    stops: set[int]
    latest: str | None = None  # the name of its one snapshot among the output tokens


class StateSnapshots:
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._plans = WeakKeyDictionary[Sequence, _StateSnapshotPlan]()

    def note_fork(self, sequence: Sequence, position: int) -> None:
        self._plan(sequence).stops.add(position)

    def next_stop(self, sequence: Sequence) -> int:
        stops = self._plan(sequence).stops
        return min((stop for stop in stops if stop > sequence.computed), default=sequence.target_length)

    def take(self, sequence: Sequence, page_hash: str) -> None:
        """Takes a snapshot if one is due at the end of this page, which the sequence has just filled."""
        assert sequence.table is not None
        plan, name = self._plan(sequence), snapshot_name(page_hash)
        if sequence.computed in plan.stops:
            sequence.table.snapshot(name)
        elif sequence.computed > sequence.prompt_tokens:
            self._blocks.slots.forget(plan.latest)
            plan.latest = name if sequence.table.snapshot(name) else None

    def _plan(self, sequence: Sequence) -> _StateSnapshotPlan:
        if sequence not in self._plans:
            page_size = self._blocks.page_size
            last = (sequence.prompt_tokens - 1) // page_size
            self._plans[sequence] = _StateSnapshotPlan({(last - back) * page_size for back in _PAGES_BEFORE_THE_END})
        return self._plans[sequence]


class PrefixCacheHit(NamedTuple):
    pages: list[int]
    snapshot: int | None = None  # the slot with the recurrent state at their end, if the model has one
    pages_beyond: int = 0  # further cached pages, which lead to no snapshot
    window: WindowPrefix = FROM_THE_START


class PrefixCache:
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._page_size = blocks.page_size
        self._snapshots = StateSnapshots(blocks) if blocks.recurrent and blocks.caching else None
        # Gets the hashes of pages that were just used, and whether their snapshots will last. Only the latest one
        # among a stream's output does, and which that is shows only at its end.
        self.on_publish: Callable[[list[str], bool], None] = lambda hashes, with_snapshots: None

    def hashes(self, sequence: Sequence) -> list[str]:
        return sequence.hashes.of(sequence.token_ids, self._page_size) if self._blocks.caching else []

    def find(self, sequence: Sequence) -> PrefixCacheHit:
        """Finds the cached pages that continue the sequence from its computed position."""
        first, begun = divmod(sequence.computed, self._page_size)
        if begun or first >= (usable := self._usable_pages(sequence)):
            return PrefixCacheHit([])
        return self.lookup(self.hashes(sequence), first, usable)

    def lookup(self, hashes: list[str], first: int, end: int) -> PrefixCacheHit:
        """Finds the cached pages from `first` on and before `end`, for a table that has those before `first`."""
        blocks, pool = self._blocks, self._blocks.window
        pages = blocks.pages.find(hashes[page] for page in range(first, end))
        if not (pool or blocks.recurrent):
            return PrefixCacheHit(pages)
        found, is_cached = hashes[first : first + len(pages)], (pool.pages if pool else blocks.slots).index.__contains__
        window = pool.window if pool else None
        count = resumable_pages(found, is_cached, self._page_size, window, recurrent=blocks.recurrent)
        if pool:
            return PrefixCacheHit(pages[:count], window=pool.hit(hashes, first + count, first))
        snapshot = blocks.slots.find([snapshot_name(found[count - 1])])[0] if count else None
        return PrefixCacheHit(pages[:count], snapshot, len(pages) - count)

    def wanted(self, sequence: Sequence) -> list[str]:
        """The hashes of the pages from the sequence's computed position on that it could take from a cache."""
        first, begun = divmod(sequence.computed, self._page_size)
        return [] if begun else self.hashes(sequence)[first : self._usable_pages(sequence)]

    def cached_tokens(self, sequence: Sequence) -> int:
        return sequence.computed + len(self.find(sequence).pages) * self._page_size

    def skip(self, sequence: Sequence, hit: PrefixCacheHit) -> None:
        """Advances a sequence over a hit, whose pages its table has just been given."""
        assert sequence.table is not None
        sequence.computed += len(hit.pages) * self._page_size
        if hit.snapshot is not None:
            sequence.table.restore(hit.snapshot)
        if self._snapshots and hit.pages_beyond:
            self._snapshots.note_fork(sequence, sequence.computed + hit.pages_beyond * self._page_size)

    def skip_cached(self, sequence: Sequence) -> None:
        """Advances a running prefill over pages that other sequences have computed since it was admitted."""
        if sequence.table is None or sequence.in_flight or not (hit := self.find(sequence)).pages:
            return
        if sequence.table.adopt(sequence.computed // self._page_size, hit.pages, hit.window):
            self.skip(sequence, hit)

    def tokens_at_once(self, sequence: Sequence) -> int:
        """The most tokens that its next chunk may have, since a chunk must end where a snapshot is due."""
        stop = self._snapshots.next_stop(sequence) if self._snapshots else sequence.target_length
        return min(stop, sequence.target_length) - sequence.scheduled

    def next_page(self, sequence: Sequence) -> str | None:
        """The hash of the page that the sequence computes next, if that page will be full."""
        hashes, page = self.hashes(sequence), sequence.computed // self._page_size
        return hashes[page] if page < len(hashes) else None

    def could_skip_next_page(self, sequence: Sequence) -> bool:
        page, begun = divmod(sequence.computed, self._page_size)
        return not begun and page < self._usable_pages(sequence)

    def publish(self, sequence: Sequence, since: int = 0) -> None:
        """Adds to the cache the pages that the sequence has filled since that position."""
        first, (end, begun) = since // self._page_size, divmod(sequence.computed, self._page_size)
        if first < end and sequence.table is not None:
            hashes = self.hashes(sequence)
            sequence.table.publish(hashes[first:end], first)
            if self._snapshots and not begun and not sequence.in_flight:
                self._snapshots.take(sequence, hashes[end - 1])
            self.on_publish(hashes[first:end], first == 0 or sequence.computed <= sequence.prompt_tokens)

    def _usable_pages(self, sequence: Sequence) -> int:
        """How many pages may come from the cache. The row before a sampled token or a logprob must be computed."""
        if not self._blocks.caching:
            return 0
        pending = sequence.pending_logprobs
        needed = min(sequence.target_length, pending.start) if pending else sequence.target_length
        return (needed - 1) // self._page_size
