"""Tracks the sequences that a node admitted ahead of a blocked one. `baton_common.scheduling.backfill` has the rule."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from baton_common.scheduling.backfill import backfill_reserve, choices_to_reserve, grace_s
from model_engine.cache.block_manager import BlockManager, BlockTable
from model_engine.scheduling.sequence import Sequence


class NodeBackfill:
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._loans = 0
        # Loans are numbered, so that a sequence recalls only those that were made while it waited.
        self._lent: WeakKeyDictionary[BlockTable, int] = WeakKeyDictionary()
        self._waits_since: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._lost: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # the loans of passers that wait again
        self._claim: tuple[Sequence, float] | None = None  # with the end of its grace
        self.waiter: Sequence | None = None  # as of the last plan, like the next two
        self.claimed = False
        self.grace_is_over = False

    def kept(self, total: int) -> int:
        """The pages or slots that newcomers must leave."""
        return 0 if self.waiter is None else backfill_reserve(total)

    def note_wait(self, sequence: Sequence, lost: BlockTable | None) -> None:
        """A passer that has `lost` its table for want of room stays behind those that it had passed."""
        self._waits_since[sequence] = self._loans
        self._lost[sequence] = -1 if lost is None else self._lent.get(lost, -1)

    def note_table(self, table: BlockTable) -> None:
        if self.waiter is not None:
            self._lent[table] = self._loans
            self._loans += 1

    def note_branch(self, trunk: BlockTable, branch: BlockTable) -> None:
        if trunk in self._lent:
            self._lent[branch] = self._lent[trunk]

    def begin_plan(self) -> None:
        if not self.claimed:
            self._claim = None
        self.waiter, self.claimed, self.grace_is_over = None, False, False

    def block(self, waiter: Sequence, shared: list[int], running: list[Sequence], now: float) -> None:
        """It is the first in this plan that finds no room. `shared` are its pages that are in the cache."""
        self.waiter = waiter
        holders = [each for each in running if not self.has_passed(each, waiter)]
        self.claimed = not holders or self._fits_beside(holders, waiter, shared)
        if self.claimed:
            if self._claim is None or self._claim[0] is not waiter:
                self._claim = waiter, now + grace_s(waiter.limits)
            self.grace_is_over = now >= self._claim[1] and len(holders) < len(running)

    def has_passed(self, sequence: Sequence, waiter: Sequence) -> bool:
        loan = self._lost[sequence] if sequence.table is None else self._lent.get(sequence.table, -1)
        return loan >= self._waits_since[waiter]

    def fits_without(
        self, passers: list[Sequence], waiter: Sequence, shared: list[int], running: list[Sequence]
    ) -> bool:
        """At this moment, and so with what transfers hold."""
        blocks, others = self._blocks, set(running).difference(passers)
        if blocks.slots.held == len(passers):
            return True
        freed = _pages_of(passers).difference(_pages_of(others), shared)
        growing, width = sum(each.width for each in others), choices_to_reserve(waiter.width, blocks.slots.total)
        pages = blocks.pages_taken_by(len(waiter.token_ids), shared) + width - 1 + growing
        slots = width + growing - len(others)
        return pages <= blocks.pages.available + len(freed) and slots <= blocks.slots.available + len(passers)

    def _fits_beside(self, holders: list[Sequence], waiter: Sequence, shared: list[int]) -> bool:
        """Transfers are left out, since a steady flow of them must not keep it from its claim."""
        blocks, growing = self._blocks, sum(each.width for each in holders)
        width = choices_to_reserve(waiter.width, blocks.slots.total)
        if growing + width > blocks.slots.total:
            return False
        own = blocks.pages_for(len(waiter.token_ids)) - len(shared) + width - 1
        return own + len(_pages_of(holders).union(shared)) + growing <= blocks.pages.total


def _pages_of(sequences: Iterable[Sequence]) -> set[int]:
    return set[int]().union(*(each.table.pages for each in sequences if each.table is not None))
