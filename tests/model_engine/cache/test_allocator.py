from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from model_engine.cache.allocator import BlockAllocator
from model_engine.cache.block_manager import BlockManager

PAGES, PAGE_SIZE, SLOTS = 12, 4, 5


class Tables(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.blocks = BlockManager(PAGES, PAGE_SIZE, SLOTS)
        self.live = []

    def held(self):
        return {page for table in self.live for page in table.pages}

    @rule(tokens=st.integers(1, 30))
    def allocate(self, tokens):
        pages, slots = self.held(), {table.slot for table in self.live}
        table = self.blocks.allocate(tokens)
        assert (table is not None) == (tokens <= (PAGES - len(pages)) * PAGE_SIZE and len(slots) < SLOTS)
        if table is not None:
            assert tokens <= len(set(table.pages) - pages) * PAGE_SIZE < tokens + PAGE_SIZE
            assert table.slot not in slots
            self.live.append(table)

    @precondition(lambda self: self.live)
    @rule(data=st.data(), tokens=st.integers(1, 50))
    def grow(self, data, tokens):
        table = data.draw(st.sampled_from(self.live))
        before, held = list(table.pages), self.held()
        fits = tokens <= (len(before) + PAGES - len(held)) * PAGE_SIZE
        assert table.grow(tokens) == fits
        assert table.pages[: len(before)] == before
        assert not held & set(table.pages[len(before) :])
        assert len(table.pages) * PAGE_SIZE >= tokens if fits else table.pages == before

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def share(self, data):
        self.live.append(data.draw(st.sampled_from(self.live)).share())

    @precondition(lambda self: self.live)
    @rule(data=st.data(), times=st.integers(1, 3))
    def release(self, data, times):
        table = data.draw(st.sampled_from(self.live))
        self.live.remove(table)
        for _ in range(times):
            table.release()

    @invariant()
    def the_counts_match_the_tables(self):
        assert self.blocks.pages.held == len(self.held())
        assert self.blocks.pages.free == PAGES - len(self.held())
        assert self.blocks.slots.held == len({table.slot for table in self.live})
        assert all(max(Counter(table.pages).values()) == 1 for table in self.live)


TestTables = Tables.TestCase


@pytest.mark.parametrize("misuse", [BlockAllocator.release, BlockAllocator.retain])
def test_a_free_cell_can_be_neither_released_nor_retained(misuse):
    allocator = BlockAllocator(2)
    cells = allocator.take(1)
    allocator.release(cells)
    with pytest.raises(AssertionError, match="is free"):
        misuse(allocator, cells)
