import random

import pytest

from baton_common.settings import NodeSettings
from model_engine.backends.interface import DeviceMemory
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.sliding_window import WindowPool, most_window_pages
from model_engine.cache.state import LayerCacheSpec
from model_engine.execution.pool_sizing import pool_size
from model_engine.scheduling.scheduler import Scheduler
from tests.support.toy_model import ToyModel, next_token, sequence

SYSTEM = range(1, 61)


def node(pages=200, window_pages=100, window=10, page_size=4, chunk_tokens=10):
    pool = WindowPool(window_pages, page_size, window, chunk_tokens)
    return ToyModel(Scheduler(BlockManager(pages, page_size, 8, window=pool), chunk_tokens))


@pytest.mark.parametrize("seed", range(60))
def test_every_sequence_finds_its_window_and_nothing_stays_held_however_tight_the_pools(seed):
    choose = random.Random(seed).choice
    window, page_size, chunk_tokens = choose([1, 2, 9, 16, 33]), choose([1, 4, 7]), choose([3, 10, 40])
    least = most_window_pages(window, page_size, chunk_tokens)
    model = node(
        choose([150, 400]) // page_size, choose([least, least + 3, 4 * least]), window, page_size, chunk_tokens
    )
    blocks, sequences, pins = model.scheduler.blocks, [], []
    for number in range(25):
        length, answers = choose([1, 8, 30, 70]), choose([[()], [()], [(), ()], [(1,), (2, 3)]])
        first = sequence(
            number, length, choose([3, 20, 60]), answers, begins=SYSTEM[: min(length, choose([0, 28, 60]))]
        )
        sequences += [first, *first.siblings]
        model.scheduler.add(first)
        for _ in range(choose([0, 1, 15])):
            model.step()
        if running := [each for each in model.scheduler.running if each.computed and choose([0, 0, 1])]:  # a migration
            pins.append((running[0].table.share(running[0].computed), running[0].token_ids[: running[0].computed]))
        if pins and (choose([0, 1]) or len(pins) > 1):
            table, token_ids = pins.pop(0)
            for at in range(max(0, len(token_ids) + 1 - window), len(token_ids)):
                assert model.window[model.window_cell(table, at)] == (token_ids[0], at, token_ids[at])
            table.release()
    for table, _ in pins:
        table.release()
    model.run()
    for each in sequences:
        assert len(each.token_ids) == each.max_length
        assert each.token_ids[-1] == next_token(each.token_ids[:-1], each.choice)
    assert (blocks.pages.held, blocks.window.pages.held, blocks.slots.held) == (0, 0, 0)


def test_a_long_sequence_holds_little_more_than_its_window():
    model, held = node(), []
    model.scheduler.add(sequence(0, 200, 200))
    while model.step()[0]:
        held.append(model.scheduler.blocks.window.pages.held)
    assert (max(held), held[-2]) == (8, 4)


def test_a_hit_needs_the_window_that_ends_there():
    model = node(window_pages=12)
    model.run(first := sequence(0, 100, 1))
    assert model.run(sequence(0, 100, 1)) == 4
    assert model.run(sequence(1, 95, 1, begins=first.token_ids[:90])) == 95 - 88
    assert model.run(sequence(2, 45, 1, begins=first.token_ids[:40])) == 45  # those pages have been used again


def test_prompts_that_arrive_together_compute_their_prefix_once():
    model = node()
    assert model.run(*(sequence(number, 63, 1, begins=SYSTEM) for number in range(6))) == 60 + 6 * 3


@pytest.mark.parametrize("full_layers", [0, 10])
def test_a_pool_too_small_for_a_context_in_all_layers_holds_it_if_most_of_them_slide(full_layers):
    layer = LayerCacheSpec.attention("", 16, 128)
    state, free_bytes, context = [layer] * full_layers + [layer._replace(window=1024)] * 50, 24 * 10**9, 131_072
    size = pool_size(NodeSettings(kv_memory_fraction=1), state, context, 0, DeviceMemory(free_bytes), 96)
    assert size.pages * 32 >= context > free_bytes / (len(state) * layer.size_bytes)
    assert size.window_pages * 32 > 16 * 1024
    assert (full_layers * size.pages + 50 * size.window_pages) * 32 * layer.size_bytes <= free_bytes
