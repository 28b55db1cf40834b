"""What is sent and who waits, when prompts share a prefix. The nodes are real, on the planner's clock."""

from itertools import count, islice

import pytest

from baton.bench.workload import BenchRequest
from baton.plan.case import RoleSplit, SimulationCase
from baton.plan.profile import SpeedProfile
from baton.plan.simulator.clients import SimulatedLatencyTally, SimulatedPrompts
from baton.plan.simulator.simulation import Simulation
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import HandoffMode, LocalPrefillMode, RoutingSettings
from kv_transfer.receive.rank_receiver import RankKvReceiver
from pd_master.scheduling.token_log import TokenLog

PROFILE = SpeedProfile(version=1, step_s=0.04, prompt_token_s=0.004, stream_s=0.004, kv_tokens=65536)
TOKEN_IDS = count(10)


def fresh(tokens):
    return tuple(islice(TOKEN_IDS, tokens))


@pytest.fixture(params=HandoffMode)
def play(request, monkeypatch):
    """Takes (time, prompt, new tokens, priority). Gives the first tokens' waits as they ended, and the tokens sent."""

    def run(*asks, caching=True):
        waits_s, sent = [], []
        logs = (
            TokenLog(prompt, len(prompt) + new, SamplingParams(), priority=priority)
            for _, prompt, new, priority in asks
        )
        monkeypatch.setattr(SimulatedPrompts, "log_for", lambda *_: next(logs))
        monkeypatch.setattr(
            SimulatedLatencyTally, "add", lambda _, client, *__: waits_s.append(client.first_at - client.asked_at)
        )
        write = RankKvReceiver.write
        monkeypatch.setattr(RankKvReceiver, "write", lambda *given: sent.append(len(given[3])) or write(*given))
        routing = RoutingSettings(handoff=request.param, local_prefill=LocalPrefillMode.NEVER)
        requests = [BenchRequest(at_s, len(prompt), new) for at_s, prompt, new, _ in asks]
        Simulation(SimulationCase(RoleSplit(1, 1), None, requests, PROFILE, routing, caching)).run()
        return waits_s, sum(sent)

    return run


def test_a_prefix_that_only_prefill_has_is_sent_once(play):
    document = fresh(2048)
    _, sent = play((0, document + fresh(300), 1, 0), *[(30, document + fresh(40), 4, 0) for _ in range(8)])
    assert sent == 2048 + 8 * 40


def test_a_shared_page_does_not_keep_a_prompt_behind_one_that_is_read_later(play):
    template = fresh(32)
    (urgent_s, long_s), _ = play((0, template + fresh(8000), 4, 1), (1, template + fresh(168), 4, 0))
    assert urgent_s < 3 < 30 < long_s


@pytest.mark.parametrize("tokens", [256, 257])
def test_equal_prompts_wait_for_the_first_and_not_for_each_other(play, tokens):
    waits_s, sent = play(*[(0, fresh(tokens), 200, 0)] * 40)
    assert (max(waits_s) < 8, sent <= tokens + 39 * 32) == (True, True)


@pytest.mark.parametrize("caching", [True, False])
def test_nobody_waits_for_a_prefix_that_decode_has_or_would_not_keep(play, caching):
    template = fresh(32)
    shared, _ = play(
        (0, template + fresh(1), 2, 0), *[(9, template + fresh(4), 50, 0) for _ in range(20)], caching=caching
    )
    assert max(shared) < (1 if caching else 4)
