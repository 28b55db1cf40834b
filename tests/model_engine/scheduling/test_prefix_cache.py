import pytest

from model_engine.cache.block_manager import BlockManager
from model_engine.scheduling.scheduler import Scheduler
from tests.support.toy_model import ToyModel, sequence

SYSTEM = range(1, 41)


def node(pages=100, **options):
    return ToyModel(Scheduler(BlockManager(pages, 4, 16, **options), chunk_tokens=10))


@pytest.mark.parametrize(("length", "again"), [(1, 1), (3, 3), (4, 4), (5, 1), (8, 4), (23, 3)])
def test_a_repeat_computes_only_what_follows_its_last_whole_page_and_always_its_last_token(length, again):
    model = node()
    assert [model.run(sequence(0, length, 1)) for _ in range(3)] == [length, again, again]
    assert (model.scheduler.blocks.pages.cached, model.scheduler.blocks.pages.held) == (length // 4, 0)


def test_an_answer_is_cached_too():
    model = node()
    model.run(first := sequence(0, 10, 15))
    assert model.run(sequence(1, 30, 1, begins=first.token_ids)) == 30 - 24


def test_prompts_that_arrive_together_compute_and_hold_their_prefix_once():
    model = node(pages=10 + 8 * 2)
    assert model.run(*(sequence(number, 43, 3, begins=SYSTEM) for number in range(8))) == 40 + 8 * (3 + 2)
    assert model.scheduler.preemptions == 0


@pytest.mark.parametrize(("options", "salt"), [({}, "other"), ({"caching": False}, "")], ids=str)
def test_nothing_is_reused_across_salts_or_without_a_cache(options, salt):
    model = node(**options)
    model.run(sequence(0, 20, 1))
    assert model.run(sequence(0, 20, 1, cache_salt=salt)) == 20


def test_with_a_slot_a_hit_ends_at_a_snapshot_and_a_fork_leaves_one():
    model = node(recurrent=True)
    model.run(sequence(0, 43, 1, begins=SYSTEM))  # which leaves them after 32 and 40 tokens
    computed = [model.run(sequence(number, 43, 1, begins=SYSTEM[:kept])) for number, kept in enumerate((40, 13, 13), 1)]
    assert computed == [3, 43, 43 - 12]


def test_an_answer_leaves_one_snapshot_at_its_last_full_page():
    model = node(recurrent=True)
    model.run(first := sequence(0, 3, 40))
    assert model.scheduler.blocks.slots.cached == 1
    assert model.run(sequence(0, 50, 1, begins=first.token_ids)) == 50 - 40


def test_the_only_slot_may_be_the_snapshot_itself():
    model = ToyModel(Scheduler(BlockManager(50, 4, 2, recurrent=True), chunk_tokens=10))
    model.run(sequence(0, 7, 1))
    assert model.scheduler.blocks.allocate(1)
    assert model.run(sequence(0, 7, 1)) == 3


def test_a_prompt_that_needs_logprobs_is_computed_from_the_row_before_the_first():
    model = node()
    model.run(sequence(0, 20, 1))
    model.scheduler.add(sequence(0, 20, 1, logprobs_from=12))
    assert [chunk.start for chunk in model.scheduler.schedule()] == [8]


def test_the_longest_unused_goes_first_and_from_its_end():
    model = node(pages=12)
    for number in (0, 1, 0):
        model.run(sequence(number, 17, 1))
    model.run(sequence(2, 24, 1))  # four pages are free, so it takes two that are cached
    found = [len(model.scheduler.prefix_cache.find(sequence(number, 17, 1)).pages) for number in (0, 1)]
    assert found == [4, 2]


def test_a_full_cache_gives_way_to_a_log_that_needs_the_whole_pool():
    model = node(pages=10)
    model.run(sequence(0, 39, 1))
    assert (model.run(sequence(1, 20, 21)), model.scheduler.preemptions) == (40, 0)


def test_the_index_tells_each_change_once():
    model = node(pages=3)
    index = model.scheduler.blocks.pages.index
    model.run(sequence(0, 9, 1))
    first = index.take_changes()
    model.run(sequence(1, 5, 1))
    assert (list(first.values()), sorted(index.take_changes().values())) == ([True, True], [False, True])
    assert index.take_changes() == {}
