"""How long a node lets its steps be."""

import random

import pytest

from baton_common.scheduling.slo import SloLimits, tail_gap_s
from baton_common.scheduling.step_costs import PrefillBudget, StepCosts, StepWork
from model_engine.cache.block_manager import BlockManager
from model_engine.scheduling.scheduled_chunk import work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from tests.support.toy_model import ToyModel, sequence

COSTS, LIMITS = StepCosts(0.02, 0.002, 0, 0.002), SloLimits(itl_s=0.3)


@pytest.mark.parametrize(("slowdown", "least_share"), [(1, 0.9), (1.3, 0.7), (1.8, 0.5)])
def test_steps_are_as_long_as_the_slo_allows_on_a_host_that_slows_now_and_then(slowdown, least_share):
    rng, estimator, steps_s = random.Random(0), StepTimeEstimator(COSTS), []
    for _ in range(600):
        budget = PrefillBudget(estimator.costs, 512, estimator.costs.decode_s(4, 0), LIMITS.step_s(estimator.spread))
        work = StepWork(1, budget.chunk_tokens(0), 0, 4)
        steps_s.append(COSTS.seconds(work) * (slowdown if rng.random() < 0.15 else 1))
        estimator.record(work, steps_s[-1])
    assert tail_gap_s(steps_s[100:]) <= LIMITS.itl_s
    assert sum(steps_s[100:]) / 500 > least_share * LIMITS.itl_s


def test_what_a_short_prompt_leaves_of_a_step_buys_fewer_tokens_deep_in_a_long_one():
    model, costs = ToyModel(Scheduler(BlockManager(400, 16, 8), 512)), COSTS._replace(prompt_pair_s=2e-6)
    model.run(sequence(1, 4000, 1))
    model.scheduler.add(sequence(0, 1, 100))
    model.step()
    model.scheduler.add(sequence(2, 10, 1))
    model.scheduler.add(sequence(1, 4300, 1))
    chunks = model.scheduler.schedule(costs=costs)
    assert [chunk.start for chunk in chunks] == [1, 0, 4000]
    assert costs.seconds(work_of(chunks)) == pytest.approx(LIMITS.step_s(), rel=0.05)
