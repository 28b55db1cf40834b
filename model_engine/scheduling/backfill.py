"""Tracks the sequences that a node admitted ahead of a blocked one. `baton_common.scheduling.backfill` has the rule."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from baton_common.scheduling.backfill import backfill_reserve, choices_to_reserve, grace_s
from model_engine.cache.block_manager import BlockManager, BlockTable
from model_engine.scheduling.sequence import Sequence


class SchedulerBackfill:
    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._backfills = 0
        # Backfills are numbered, so that a sequence preempts only those that overtook it while it waited.
        self._backfill_number: WeakKeyDictionary[BlockTable, int] = WeakKeyDictionary()
        self._waits_since: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._lost: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # the numbers of preempted backfills
        self._reservation: tuple[Sequence, float] | None = None  # the blocked sequence, and the end of the grace
        self.blocked: Sequence | None = None  # as of the last scheduling pass, like the next two
        self.reserved = False
        self.grace_is_over = False

    def kept(self, total: int) -> int:
        """How many of the pool's pages or slots a backfilled sequence must leave free."""
        return 0 if self.blocked is None else backfill_reserve(total)

    def note_wait(self, sequence: Sequence, previous_table: BlockTable | None) -> None:
        """A backfilled sequence that was preempted for lack of pages stays behind the ones that it had overtaken."""
        self._waits_since[sequence] = self._backfills
        self._lost[sequence] = -1 if previous_table is None else self._backfill_number.get(previous_table, -1)

    def note_table(self, table: BlockTable) -> None:
        if self.blocked is not None:
            self._backfill_number[table] = self._backfills
            self._backfills += 1

    def note_fork(self, parent: BlockTable, branch: BlockTable) -> None:
        if parent in self._backfill_number:
            self._backfill_number[branch] = self._backfill_number[parent]

    def begin_schedule(self) -> None:
        if not self.reserved:
            self._reservation = None
        self.blocked, self.reserved, self.grace_is_over = None, False, False

    def block(self, blocked: Sequence, shared: list[int], running: list[Sequence], now: float) -> None:
        """Notes the first sequence of this step that finds no room. `shared` are its pages in the prefix cache."""
        self.blocked = blocked
        holders = [each for each in running if not self.was_backfilled(each, blocked)]
        self.reserved = not holders or self._fits_beside(holders, blocked, shared)
        if self.reserved:
            if self._reservation is None or self._reservation[0] is not blocked:
                self._reservation = blocked, now + grace_s(blocked.limits)
            self.grace_is_over = now >= self._reservation[1] and len(holders) < len(running)

    def was_backfilled(self, sequence: Sequence, blocked: Sequence) -> bool:
        number = self._lost[sequence] if sequence.table is None else self._backfill_number.get(sequence.table, -1)
        return number >= self._waits_since[blocked]

    def fits_without(
        self, backfilled: list[Sequence], blocked: Sequence, shared: list[int], running: list[Sequence]
    ) -> bool:
        """Whether the blocked sequence would fit right now, transfers included, if those were preempted."""
        blocks, others = self._blocks, set(running).difference(backfilled)
        if blocks.slots.held == len(backfilled):
            return True
        freed = _pages_of(backfilled).difference(_pages_of(others), shared)
        growing, width = sum(each.width for each in others), choices_to_reserve(blocked.width, blocks.slots.total)
        pages = blocks.pages_taken_by(len(blocked.token_ids), shared) + width - 1 + growing
        slots = width + growing - len(others)
        return pages <= blocks.pages.available + len(freed) and slots <= blocks.slots.available + len(backfilled)

    def _fits_beside(self, holders: list[Sequence], blocked: Sequence, shared: list[int]) -> bool:
        """Whether it would fit beside only those. Transfers do not count, or a steady flow of them would starve it."""
        blocks, growing = self._blocks, sum(each.width for each in holders)
        width = choices_to_reserve(blocked.width, blocks.slots.total)
        if growing + width > blocks.slots.total:
            return False
        own = blocks.pages_for(len(blocked.token_ids)) - len(shared) + width - 1
        return own + len(_pages_of(holders).union(shared)) + growing <= blocks.pages.total


def _pages_of(sequences: Iterable[Sequence]) -> set[int]:
    return set[int]().union(*(each.table.pages for each in sequences if each.table is not None))
