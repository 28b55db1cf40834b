"""Extends the prefix cache into host memory and onto disk: what it gains is saved, and what it lacks is loaded.

When a sequence is admitted, it waits while the tiers are asked for the rest of its prefix. What they have is
loaded into the sequence's own blank pages and published, after which it is a cache hit like any other.

A load must beat computing. One that takes longer is given up, and the tiers are then left alone for a while, so a slow
or hanging disk costs a node only a small share of its time.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from collections.abc import Sequence as SequenceOf
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile

from baton_common.protocol.messages import MAX_STORED_NAMES, Attempt, GenerateCommand
from baton_common.protocol.prefix_hash import resumable_pages, snapshot_name, stored_name, window_name
from kv_transfer.tiers.rank_tiers import KvEntry, RankKvTiers
from model_engine.cache.allocator import BlockAllocator
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import StepLoopHook
from node_runtime.inbox import Post

logger = logging.getLogger(__name__)

_SLACK_S = 1.0  # what any lookup or load may take, since its thread must also get a core
_REST_FACTOR = 10  # after a wait in vain, nothing is loaded for this many times as long


class FollowerTiers:
    """The other ranks' `RankKvTiers`, which carry out these calls in their order. This base class has none."""

    def save(self, entries: SequenceOf[KvEntry]) -> None:
        pass

    def cancel_save(self, name: str) -> None:
        pass

    def load(self, number: int, entries: SequenceOf[KvEntry], on_loaded: Callable[[int], None]) -> None:
        """`on_loaded` is called once for each follower."""

    def cancel_load(self, number: int) -> None:
        pass


class StoredNames:
    """The entries that this node last saw in its tiers. Masters route by them, so a wrong one only costs time."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # beyond which the tiers have evicted the oldest
        self._names = OrderedDict[str, None]()
        self._changes: dict[str, bool] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def add(self, names: list[str]) -> None:
        for name in map(stored_name, names[-self._capacity :]):
            if name not in self._names:
                self._names[name], self._changes[name] = None, True
            self._names.move_to_end(name)
        while len(self._names) > self._capacity:
            self._changes[self._names.popitem(last=False)[0]] = False

    def discard(self, names: list[str]) -> None:
        for name in filter(self._names.__contains__, map(stored_name, names)):
            del self._names[name]
            self._changes[name] = False

    def take_changes(self) -> dict[str, bool]:
        changes, self._changes = self._changes, {}
        return changes


@dataclass(eq=False)
class _Load:
    number: int
    sequence: Sequence
    table: BlockTable
    start: int  # the position from which the sequence lacks its KV
    began_at: float
    due_at: float
    entries: list[KvEntry] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # how many of those each rank has loaded
    held: ExitStack = field(default_factory=ExitStack)  # releases the cells that it holds

    @property
    def is_outdated(self) -> bool:
        """Whether the sequence has been preempted or has ended, or has got further through the prefix cache."""
        return self.sequence.table is not self.table or self.sequence.computed != self.start


class KvTierHook(StepLoopHook):
    def __init__(
        self,
        scheduler: Scheduler,
        tiers: RankKvTiers,
        followers: FollowerTiers,
        ranks: int,
        may_save: Callable[[], bool],
        post: Post,
        clock: Callable[[], float],
    ) -> None:
        self.stored = StoredNames(min(tiers.capacity, MAX_STORED_NAMES))
        self.tokens_loaded = 0
        self._scheduler, self._blocks, self._cache = scheduler, scheduler.blocks, scheduler.prefix_cache
        self._tiers, self._followers, self._ranks = tiers, followers, ranks
        self._may_save, self._post, self._clock = may_save, post, clock
        self._loads: dict[Sequence, _Load] = {}
        self._numbers = count()
        self._is_saving, self._rests_until = True, 0.0
        self._cache.on_publish = self._save
        for allocator in self._blocks.allocators:
            allocator.index.on_remove = self._cancel_save
        tiers.on_stored = lambda names: post(partial(self.stored.add, names))
        tiers.announce_stored()

    def on_request(self, request: GenerateCommand, sequence: Sequence) -> bool:
        for choice in (sequence, *sequence.siblings):
            choice.gates.append(_LoadOnAdmission(partial(self._begin, choice)))
        return False

    def abort(self, attempt: Attempt) -> None:
        for sequence in self._scheduler.sequences.get(attempt, {}).values():
            self._end(sequence)

    def reclaim(self) -> bool:
        if holding := [sequence for sequence, load in self._loads.items() if load.entries]:
            self._end(holding[-1])
        return bool(holding)

    def before_step(self) -> None:
        now = self._clock()
        for sequence, load in list(self._loads.items()):
            if load.is_outdated:
                self._begin(sequence)
            elif now > load.due_at:
                logger.warning("loading KV is slower than computing it, so the KV tiers are left alone for a while")
                self._rests_until = now + _REST_FACTOR * (now - load.began_at)
                self._end(sequence)

    # Saving.

    def _save(self, hashes: list[str], with_snapshots: bool) -> None:
        """The last page goes first, as in the pool, so that a prefix outlasts its continuations."""
        if self._is_saving and not self._may_save():
            self._is_saving = False
            logger.warning("this node has received KV of another numerics class, so it saves none from now on")
        names = reversed(self._names_of(hashes, with_snapshots)) if self._is_saving else ()
        if entries := [KvEntry(name, cell) for name in names for cell in self._blocks.allocator_of(name).find([name])]:
            self._tiers.save(entries)
            self._followers.save(entries)

    def _cancel_save(self, name: str) -> None:
        self._tiers.cancel_save(name)
        self._followers.cancel_save(name)

    def _names_of(self, hashes: list[str], with_snapshots: bool = True) -> list[str]:
        namings: list[Callable[[str], str]] = [str, *[window_name] * bool(self._blocks.window)]
        namings += [snapshot_name] * (self._blocks.recurrent and with_snapshots)
        return [naming(page_hash) for page_hash in hashes for naming in namings]

    # Loading.

    def _begin(self, sequence: Sequence) -> None:
        self._end(sequence)
        now = self._clock()
        if sequence.table is None or now < self._rests_until or not (hashes := self._cache.wanted(sequence)):
            return
        load = _Load(next(self._numbers), sequence, sequence.table, sequence.computed, now, now + _SLACK_S)
        self._loads[sequence], sequence.is_loading = load, True
        self._tiers.find(self._names_of(hashes), lambda found: self._post(partial(self._on_found, load, found)))

    def _on_found(self, load: _Load, found: set[str]) -> None:
        if self._loads.get(load.sequence) is not load or load.is_outdated:
            return
        blocks, hashes = self._blocks, self._cache.wanted(load.sequence)
        self.stored.discard([name for name in self._names_of(hashes) if name not in found])

        def has(name: str) -> bool:
            return name in found or name in blocks.allocator_of(name).index

        window = blocks.window.window if blocks.window else None
        hashes = list(takewhile(has, hashes))
        hashes = hashes[: resumable_pages(hashes, has, blocks.page_size, window, recurrent=blocks.recurrent)]
        if not (hashes and self._hold_cells(load, hashes) and load.entries):
            self._end(load.sequence)
            return
        compute_s = self._scheduler.chunk_budget.prefill_s(load.start, load.start + len(hashes) * blocks.page_size)
        ahead = (each.due_at - _SLACK_S for each in self._loads.values() if each.entries)
        load.due_at = max(self._clock(), *ahead) + compute_s + _SLACK_S
        for ranks in (self._tiers, self._followers):
            ranks.load(load.number, load.entries, lambda loaded: self._post(partial(self._on_loaded, load, loaded)))

    def _hold_cells(self, load: _Load, hashes: list[str]) -> bool:
        """Holds a cell for all that a hit on these pages needs, and lists those to fill, if there is room."""
        blocks, scheduler, first = self._blocks, self._scheduler, load.start // self._blocks.page_size

        def hold(allocator: BlockAllocator, cells: list[int]) -> None:
            allocator.retain(cells)
            load.held.callback(allocator.release, cells[::-1])

        def uncached(allocator: BlockAllocator, names: list[str]) -> list[str]:
            hold(allocator, [cell for name in names for cell in allocator.find([name])])
            return [name for name in names if name not in allocator.index]

        def take(allocator: BlockAllocator, names: list[str], spare: Callable[[], int]) -> bool:
            if len(missing := uncached(allocator, names)) > spare():
                return False
            load.held.callback(allocator.release, cells := allocator.take(len(missing)))
            load.entries += map(KvEntry, missing, cells)
            return True

        blank = dict(zip(hashes, load.table.pages[first:], strict=False))
        load.entries += [KvEntry(name, blank[name]) for name in uncached(blocks.pages, hashes)]
        hold(blocks.pages, [entry.cell for entry in load.entries])
        if pool := blocks.window:
            window_start = pool.first_seen((first + len(hashes)) * blocks.page_size) // blocks.page_size
            names = list(map(window_name, hashes[max(0, window_start - first) :]))
            return take(pool.pages, names, lambda: scheduler.spare_window_pages)
        return not blocks.recurrent or take(blocks.slots, [snapshot_name(hashes[-1])], lambda: scheduler.spare_slots)

    def _on_loaded(self, load: _Load, loaded: int) -> None:
        load.counts.append(loaded)
        if self._loads.get(sequence := load.sequence) is not load or len(load.counts) < self._ranks:
            return
        whole, missing = load.entries[: min(load.counts)], load.entries[min(load.counts) :]
        self.stored.discard([entry.name for entry in missing[:1]])
        if not (missing and (self._blocks.window or self._blocks.recurrent)):  # where pages alone are of no use
            for name, cell in whole:
                self._blocks.allocator_of(name).publish([name], [cell])
            before = sequence.computed
            self._cache.skip_cached(sequence)
            self.tokens_loaded += sequence.computed - before
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if load := self._loads.pop(sequence, None):
            sequence.is_loading = False
            for ranks in (self._tiers, self._followers) if load.entries else ():
                ranks.cancel_load(load.number)
            load.held.close()


@dataclass(frozen=True)
class _LoadOnAdmission:
    begin_load: Callable[[], None]
    is_open: bool = True

    def admits(self, ahead: Container[Sequence]) -> bool:
        return True

    def on_admitted(self, table: BlockTable) -> None:
        self.begin_load()
