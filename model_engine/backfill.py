"""A node's books on the tables that were given out past a sequence which waits for room. See `common.backfill`."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from common.backfill import grace_s, kept_from_passers
from common.choices import awaited_width
from model_engine.cache.block_table import BlockTable, CacheSpace
from model_engine.sequence import Sequence


class Backfill:
    def __init__(self, space: CacheSpace) -> None:
        self._space = space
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
        return 0 if self.waiter is None else kept_from_passers(total)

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
        space, others = self._space, set(running).difference(passers)
        if space.slots.held == len(passers):
            return True
        freed = _pages_of(passers).difference(_pages_of(others), shared)
        growing, width = sum(each.width for each in others), awaited_width(waiter.width, space.slots.total)
        pages = space.pages_taken_by(len(waiter.token_ids), shared) + width - 1 + growing
        slots = width + growing - len(others)
        return pages <= space.pages.available + len(freed) and slots <= space.slots.available + len(passers)

    def _fits_beside(self, holders: list[Sequence], waiter: Sequence, shared: list[int]) -> bool:
        """Transfers are left out, since a steady flow of them must not keep it from its claim."""
        space, growing = self._space, sum(each.width for each in holders)
        width = awaited_width(waiter.width, space.slots.total)
        if growing + width > space.slots.total:
            return False
        own = space.pages_for(len(waiter.token_ids)) - len(shared) + width - 1
        return own + len(_pages_of(holders).union(shared)) + growing <= space.pages.total


def _pages_of(sequences: Iterable[Sequence]) -> set[int]:
    return set[int]().union(*(each.table.pages for each in sequences if each.table is not None))
