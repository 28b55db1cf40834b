"""The order of prompts, and the size of chunks, on a clock that the steps move."""

import random
from types import SimpleNamespace

import pytest

from baton_common.protocol.messages import SchedulingParams
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import StepCosts, StepWork
from model_engine import loader
from model_engine.cache.block_manager import BlockManager
from model_engine.scheduling.scheduled_chunk import work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from tests.support.toy_model import ToyModel, sequence

SPEED = StepCosts(step_s=0.05, prompt_token_s=0.01, stream_s=0.01)  # a chunk of 40 takes 0.45 s


@pytest.fixture
def model():
    return ToyModel(Scheduler(BlockManager(1000, 4, 16), chunk_tokens=40), SPEED)


def ask(model, number, tokens, new_tokens=1, priority=0, ttft_s=3.0):
    scheduling = SchedulingParams(SloLimits(ttft_s, 0.3), priority)
    model.scheduler.add(sequence(number, tokens, new_tokens, now=model.now, scheduling=scheduling))


def first_tokens(model):
    times = {}
    while model.scheduler.sequences:
        times |= {token.attempt.log_id: model.now for token in model.step()[1] if token.attempt.log_id not in times}
    return times


def test_prompts_go_in_order_of_arrival_while_all_can_be_in_time(model):
    for number, tokens in enumerate([120, 40, 40]):
        ask(model, number, tokens)
    assert list(first_tokens(model)) == [0, 1, 2]


def test_a_long_prompt_steps_aside_even_once_begun_if_that_saves_several(model):
    ask(model, 0, 240)
    model.step()
    for number in range(1, 6):
        ask(model, number, 40)
    times = first_tokens(model)
    assert list(times) == [1, 2, 3, 4, 5, 0]
    assert times[5] <= 0.45 + 3


def test_the_lowest_priority_value_goes_first_even_if_it_is_late_anyway(model):
    for number, (tokens, priority) in enumerate([(40, 1), (40, 0), (400, -1)]):
        ask(model, number, tokens, priority=priority)
    assert list(first_tokens(model)) == [2, 1, 0]


def test_an_overdue_backlog_takes_neither_steps_nor_much_of_a_step_from_an_urgent_prompt(model):
    for number in range(1, 15):
        ask(model, number, 200, priority=1)
    while model.now < 10:
        model.step()
    asked_at = model.now
    ask(model, 0, 170)
    assert first_tokens(model)[0] - asked_at == pytest.approx(5 * SPEED.step_s + (170 + 5) * SPEED.prompt_token_s)


@pytest.mark.parametrize(("streams", "priority", "every_step"), [(15, 1, False), (15, 0, True), (2, 1, True)])
def test_only_a_crowd_of_less_urgent_streams_sits_out_steps_of_a_prompt(streams, priority, every_step):
    model = ToyModel(Scheduler(BlockManager(1000, 4, 16), chunk_tokens=20), SPEED)
    for number in range(1, streams + 1):
        ask(model, number, 2, new_tokens=100, priority=priority)
    for _ in range(10):
        model.step()
    ask(model, 0, 120)
    steps = []
    while not steps or 0 not in steps[-1]:
        steps.append({token.attempt.log_id for token in model.step()[1]})
    assert [1 in each for each in steps] == ([True] * len(steps) if every_step else [False, True] * 3)


@pytest.mark.parametrize("priority", [0, 5])
def test_an_endless_supply_of_better_prompts_starves_nobody_and_most_stay_in_time(model, priority):
    ask(model, 0, 400, priority=priority)
    arrived_at, answered_at = {}, {}
    for number in range(1, 100):
        arrived_at[number] = model.now
        ask(model, number, 40)
        answered_at |= dict.fromkeys([token.attempt.log_id for token in model.step()[1]], model.now)
    assert 9 < answered_at.pop(0) < 9 + 4 * 4.5 + 1
    assert sum(at - arrived_at[number] <= 3 for number, at in answered_at.items()) > 70


def test_chunks_shrink_to_what_the_streams_can_bear_and_grow_again_without_them(model):
    ask(model, 0, 1, new_tokens=6)
    model.step()
    ask(model, 1, 200)
    works = [work_of(model.step()[0]) for _ in range(6)]
    assert [work.prompt_tokens for work in works] == pytest.approx([18] * 5 + [40], abs=1)
    assert max(map(SPEED.seconds, works[:5])) < 0.3


def test_a_stream_of_low_priority_is_preempted_before_a_younger_one():
    model = ToyModel(scheduler := Scheduler(BlockManager(5, 4, 4), chunk_tokens=10), SPEED)
    ask(model, 0, 4, new_tokens=16, priority=1)
    model.step()
    ask(model, 1, 4, new_tokens=16)
    while not scheduler.preemptions:
        model.step()
    assert [each.attempt.log_id for each in scheduler.running] == [1]


@pytest.mark.parametrize(
    ("one_token_s", "tokens_s", "paused_step", "steps"),
    [(0.08, 0.3, 300, 600), (0.035, 0.09, 0, 40), (30, 0.09, None, 200), (0.035, 30, None, 2000)],
    ids=["a later step", "the first step", "one trial", "the other trial"],
)
def test_the_estimator_learns_each_cost_from_noisy_steps_and_shrugs_off_a_pause_in(
    one_token_s, tokens_s, paused_step, steps
):
    truth, chance = StepCosts(0.03, 0.005, 1e-6, 0.008, 4e-6), random.Random(0)
    step_times = StepTimeEstimator.from_warm_up(one_token_s, 12, tokens_s)
    for step in range(steps):
        tokens, decodes = chance.choice([0, 0, 20, 96]), chance.randint(1, 12)
        work = StepWork(1, tokens, tokens * chance.randrange(2000), decodes, decodes * chance.randrange(2000))
        step_times.record(work, truth.seconds(work) * chance.uniform(0.9, 1.1) + 100 * (step == paused_step))
    for work in (
        StepWork(1, 96, 9600),
        StepWork(1, 96, 192_000),
        StepWork(1, 0, 0, 1, 50),
        StepWork(1, 0, 0, 12, 20_000),
    ):
        assert step_times.costs.seconds(work) == pytest.approx(truth.seconds(work), rel=0.1)


@pytest.mark.parametrize("paused_step", range(5))
def test_a_pause_in_the_warm_up_does_not_spoil_the_prior(paused_step, monkeypatch):
    durations_s = []

    def run(chunks):
        durations_s.append(0.03 + 0.005 * chunks[0].stop + 30 * (len(durations_s) == paused_step))

    monkeypatch.setattr(loader, "perf_counter", lambda: sum(durations_s))
    costs = loader._warm_up(SimpleNamespace(run=run), BlockManager(8, 16, 2), 12).costs
    assert (costs.step_s, costs.prompt_token_s) == pytest.approx((0.03, 0.005))


def test_a_step_weighs_few_of_a_long_queue_which_keeps_its_order_and_its_backlog(model, monkeypatch):
    for number in range(600):
        ask(model, number, 20, ttft_s=1000)
    lookups, find = [], model.scheduler.prefix_cache.find
    monkeypatch.setattr(model.scheduler.prefix_cache, "find", lambda each: lookups.append(each) or find(each))
    model.step()
    assert (len(lookups) < 200, model.scheduler.waiting.backlog_s > 128 * 0.25 + 400 * 0.03) == (True, True)
    assert list(first_tokens(model)) == list(range(2, 600))


def test_a_stream_that_lost_its_kv_goes_before_an_overdue_prompt_that_waits_for_room():
    model = ToyModel(scheduler := Scheduler(BlockManager(100, 4, 4), chunk_tokens=40), SPEED)
    ask(model, 0, 80, new_tokens=300)
    model.step()
    ask(model, 1, 360)
    while model.now < 10:
        model.step()
    scheduler.add(sequence(2, 10, 5, answers=[(1, 2)], now=model.now))
    assert [token.attempt.log_id for token in model.step()[1]] == [0, 2]
