import gc
import threading
from types import SimpleNamespace

import pytest

from model_engine.backends.core_share import CoreShare
from tests.support.deployment import eventually
from tests.support.engines import Probe
from tests.support.models import random_prompt


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    time = SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda s: setattr(clock, "now", clock.now + s))
    monkeypatch.setattr("model_engine.backends.core_share.time", time)
    return clock


def shares(nodes):
    """Each node's threads, once it has seen the others' claims."""
    return [node.claim() for node in nodes * 2][len(nodes) :]


@pytest.mark.parametrize(
    ("total", "threads", "expected"),
    [(8, [None] * 3, [3, 3, 2]), (2, [None] * 3, [1, 1, 1]), (8, [None, 5, None], [2, 5, 1]), (2, [5, None], [5, 1])],
)
def test_busy_nodes_divide_the_cores(total, threads, expected, clock, tmp_path):
    assert shares([CoreShare(total, count, tmp_path) for count in threads]) == expected


def test_a_node_borrows_an_idle_neighbours_cores_and_gives_them_back_at_its_next_claim(clock, tmp_path):
    one, other = CoreShare(4, None, tmp_path), CoreShare(4, None, tmp_path)
    assert one.claim() == 4
    with other.in_use():
        assert (other.claim(), one.claim()) == (2, 2)
    assert one.claim() == 2, "the neighbour may only be between two steps"
    clock.now += 0.1
    assert one.claim() == 4


@pytest.mark.parametrize(
    ("priority", "threads", "waited_s"), [(-1, None, 0.2), (0, None, 0), (-1, 1, 0)], ids=["urgent", "equal", "pinned"]
)
def test_a_node_gives_way_to_a_more_urgent_prompt_within_its_patience(priority, threads, waited_s, clock, tmp_path):
    prefiller, decoder = CoreShare(2, threads, tmp_path), CoreShare(2, None, tmp_path)
    prefiller.prompt_priority = priority
    with prefiller.in_use():
        prefiller.claim()
        assert decoder.give_way(0, 0.2) == pytest.approx(waited_s, abs=0.006)
    assert decoder.give_way(0, 0.2) < 0.02


@pytest.mark.parametrize("later_s", [2, -500], ids=["it froze or died", "the host restarted"])
def test_a_claim_that_is_not_renewed_keeps_nothing(later_s, clock, tmp_path):
    one, other = CoreShare(4, None, tmp_path), CoreShare(4, None, tmp_path)
    assert shares([one, other]) == [2, 2]
    clock.now += later_s
    assert one.claim() == 4


def test_cores_that_come_and_go_within_a_step_change_no_bit(tiny_model, cache_dir, monkeypatch):
    prompts = [random_prompt(length) for length in (3, 50, 400)]
    expected = Probe(tiny_model, cache_dir).generate(prompts, 20)
    probe, claims = Probe(tiny_model, cache_dir, threads=4), iter(random_prompt(100_000))
    monkeypatch.setattr("model_engine.backends.cpu.thread_pool._SLICE_NS", 0)
    monkeypatch.setattr(CoreShare, "claim", lambda _: 1 + next(claims) % 4)
    assert [each.tobytes() for _, each in probe.generate(prompts, 20)] == [each.tobytes() for _, each in expected]


def test_an_engines_threads_end_with_it(tiny_model, cache_dir):
    before = set(threading.enumerate())
    probe = Probe(tiny_model, cache_dir, threads=3)
    workers = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("kernels")]
    assert len(workers) == 2
    del probe
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in workers))
