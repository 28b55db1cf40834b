"""A prompt that needs nearly a whole pool, behind a long stream. The real master and nodes run on the planner's clock.

The oracle for the prompt's wait is the same cluster without the requests that might be backfilled ahead of it.
"""

import random
from dataclasses import replace

import pytest

from baton.bench.workload import BenchRequest
from baton.plan.case import RoleSplit, SimulationCase
from baton.plan.profile import SpeedProfile
from baton.plan.simulator import simulation
from baton.plan.simulator.clients import SimulatedClient
from baton.plan.simulator.fast_forward import SkippedSimulationSteps
from baton_common.settings import LocalPrefillMode, RoutingSettings

PROFILE = SpeedProfile(version=1, step_s=0.05, prompt_token_s=1e-5, stream_s=1e-6, kv_tokens=16384, chunk_tokens=4096)
TTFT_S, GRACE_S, STEPS_S = 1.0, 0.25, 0.3
STREAM, LARGE = BenchRequest(0, 2000, 400), BenchRequest(1, 16100, 4)  # the stream takes 20 s
SPLITS = pytest.mark.parametrize("split", [RoleSplit(1, 1), RoleSplit(unified=1)], ids=str)


@pytest.fixture
def run(monkeypatch):
    """Returns each request's client, in the order of arrival. The simulation asserts that all are answered."""

    def run(split, requests, profile=PROFILE):
        clients = []
        monkeypatch.setattr(
            simulation, "SimulatedClient", lambda now: clients.append(SimulatedClient(now)) or clients[-1]
        )
        routing = RoutingSettings(ttft_slo=TTFT_S, local_prefill=LocalPrefillMode.NEVER)
        simulation.Simulation(SimulationCase(split, None, requests, profile, routing)).run()
        return clients

    monkeypatch.setattr(SkippedSimulationSteps, "ahead_of", lambda *_: None)
    return run


def flow(request, every_s, begins_s=4.5, ends_s=40):
    """Repeats a request. By `begins_s` the large prompt is overdue, so a node has stopped putting it last."""
    return [replace(request, at_s=begins_s + every_s * n) for n in range(int((ends_s - begins_s) / every_s))]


def waits_s(clients, until):
    return [each.first_at - each.asked_at for each in clients if each.asked_at < until]


@SPLITS
@pytest.mark.parametrize("output_tokens", [8, 600], ids=["brief outputs", "outputs that outlast the stream"])
def test_short_prompts_are_backfilled_past_a_large_one_and_delay_it_by_no_more_than_the_grace(
    run, split, output_tokens
):
    _, alone = run(split, [STREAM, LARGE])
    stream, large, *short = run(split, [STREAM, LARGE, *flow(BenchRequest(0, 20, output_tokens), 1)])
    assert max(waits_s(short, until=stream.last_at)) < STEPS_S
    assert large.first_at < alone.first_at + GRACE_S + STEPS_S


@SPLITS
def test_backfilled_requests_that_end_within_the_grace_are_not_preempted(run, split):
    _, _, *short = run(split, [STREAM, LARGE, *flow(BenchRequest(0, 400, 3), 0.1, ends_s=25)])
    assert max(gap_s for each in short for gap_s in each.gaps_s) < 0.2


@SPLITS
def test_a_long_line_of_large_prompts_hides_no_short_one(run, split):
    requests = [BenchRequest(0, 100, 150), *[BenchRequest(1, 1000, 2)] * 140, BenchRequest(5, 20, 8)]
    *_, short = run(split, requests, PROFILE.model_copy(update={"kv_tokens": 1024}))
    assert short.first_at - short.asked_at < STEPS_S


@SPLITS
def test_requests_are_also_backfilled_past_a_stream_that_waits_for_its_pages(run, split):
    """The two outgrow the pool, and the one that is preempted leaves half of it free."""
    first, second, *short = run(
        split, [BenchRequest(0, 8000, 500)] * 2 + flow(BenchRequest(0, 20, 8), 1, begins_s=13, ends_s=22)
    )
    assert max(first.gaps_s + second.gaps_s) > 10
    assert max(waits_s(short, until=22)) < STEPS_S


@SPLITS
def test_backfilled_requests_with_a_common_prefix_are_preempted_once_the_stream_has_ended_and_no_sooner(run, split):
    """Counted one by one, their pages would seem to be enough for the large prompt all along."""
    _, alone = run(split, [STREAM, LARGE])
    stream, large, *short = run(split, [STREAM, LARGE, *flow(BenchRequest(0, 3010, 400, (1,), 3000), 1, ends_s=25)])
    assert max(waits_s(short, until=stream.last_at)) < STEPS_S
    assert sum(gap_s > STEPS_S for gap_s in short[0].gaps_s) == 1
    assert large.first_at < alone.first_at + GRACE_S + STEPS_S


@SPLITS
def test_more_backfilled_requests_than_the_pool_can_hold_do_not_starve_it(run, split):
    chance, arrivals = random.Random(0), flow(STREAM, 0.25, ends_s=30)
    crowd = [BenchRequest(each.at_s, chance.randint(1, 300), chance.randint(2, 300)) for each in arrivals]
    profile = PROFILE.model_copy(update={"kv_tokens": 2048, "page_size": 16})
    stream, large, *_ = run(split, [BenchRequest(0, 100, 400), BenchRequest(1, 2000, 4), *crowd], profile)
    assert large.first_at < stream.last_at + 2 * TTFT_S
