import json
import subprocess
import sys
from dataclasses import replace
from operator import attrgetter

import pytest

from baton.bench.workload import BenchRequest, poisson
from baton.plan.case import RoleSplit, SimulationCase
from baton.plan.profile import SpeedProfile, read_profile
from baton.plan.report import advice
from baton.plan.simulator import workers
from baton.plan.simulator.fast_forward import SkippedSimulationSteps
from baton.plan.simulator.simulation import Simulation
from baton.plan.sweep import candidates_for
from baton_common.errors import SetupError
from baton_common.settings import LocalPrefillMode, RoutingPolicyName, RoutingSettings
from tests.support.deployment import run_baton

FIELDS = {"version": 1, "step_s": 0.02, "prompt_token_s": 0.001, "stream_s": 0.002, "kv_tokens": 20000}
PROFILE = SpeedProfile(**FIELDS, chunk_tokens=256)


def simulate(split, requests, profile=PROFILE, **routing):
    return Simulation(SimulationCase(split, None, requests, profile, RoutingSettings(**routing))).run()


@pytest.fixture
def profile_file(tmp_path):
    (path := tmp_path / "profile.json").write_text(json.dumps(FIELDS))
    return path


@pytest.mark.parametrize("split", [RoleSplit(1, 1), RoleSplit(unified=1)], ids=str)
def test_a_lone_request_takes_what_the_profile_says(split):
    outcome = simulate(split, [BenchRequest(0, 512, 101)])
    assert outcome["ttft_s"]["p50"] == pytest.approx(2 * 0.02 + 0.512, abs=0.01)
    assert outcome["latency_s"]["p50"] == pytest.approx(0.552 + 100 * 0.022, abs=0.02)


@pytest.mark.parametrize(
    ("split", "kv_tokens", "prompt_tokens"),
    [
        (RoleSplit(1, 2), 20000, 300),
        (RoleSplit(1, 2), 1500, 300),
        (RoleSplit(3, 2), 20000, 1200),
        (RoleSplit(unified=4), 20000, 1200),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("mode", "tolerance"),
    [(LocalPrefillMode.NEVER, 0.05), pytest.param(LocalPrefillMode.AUTO, 0.15, marks=pytest.mark.slow)],
)
def test_leaping_over_steps_hardly_changes_a_figure(split, kv_tokens, prompt_tokens, mode, tolerance, monkeypatch):
    """A leap leaves the master's view stale, and the default decides more by that view than a strict split does."""
    requests = poisson([BenchRequest(0, prompt_tokens, 200)] * 100, 2, 0)
    profile = SpeedProfile(**FIELDS | {"kv_tokens": kv_tokens}, transfer_token_s=0.0003)
    leaping = simulate(split, requests, profile, local_prefill=mode)
    monkeypatch.setattr(SkippedSimulationSteps, "ahead_of", lambda *_: None)
    stepping = simulate(split, requests, profile, local_prefill=mode)
    for name in ("ttft_s", "itl_s", "latency_s"):
        assert leaping[name]["p50"] == pytest.approx(stepping[name]["p50"], rel=tolerance)


def test_cache_aware_routing_finds_conversations_again_and_round_robin_pulls_most_of_them():
    turns = [
        BenchRequest(0, 256 * (turn + 1), 20, tuple(range(100 * user, 100 * user + turn + 1)), 256)
        for turn in range(5)
        for user in range(21)
    ]
    aware, blind = (
        simulate(RoleSplit(4, 2), poisson(turns, 3, 0), selector=selector)
        for selector in (RoutingPolicyName.CACHE_AWARE, RoutingPolicyName.ROUND_ROBIN)
    )
    assert aware["cached_share"] > 0.9 * 10 / 15 > blind["cached_share"] > 0.5 * 10 / 15
    assert aware["busiest_node"] < 1.5


@pytest.mark.slow
def test_auto_balance_beats_every_fixed_split_on_a_load_that_swings():
    prompts, answers = poisson([BenchRequest(0, 1500, 4)] * 120, 2, 0), poisson([BenchRequest(0, 40, 400)] * 300, 3, 0)
    requests = prompts + [replace(request, at_s=request.at_s + 60) for request in answers]
    limits = {"ttft_slo": 4, "itl_slo": 0.05, "local_prefill": LocalPrefillMode.NEVER}
    fixed = [simulate(split, requests, **limits)["good_share"] for split in RoleSplit.all_of(6)[1:]]
    balanced = simulate(RoleSplit(3, 3, balanced=True), requests, **limits)
    assert (balanced["good_share"] >= max(fixed), balanced["role_switches"] >= 3) == (True, True)


@pytest.mark.parametrize("request_", [BenchRequest(0, 1100, 10), BenchRequest(0, 40, 150)], ids=["prompts", "streams"])
def test_the_default_serves_a_load_that_leaves_half_of_a_strict_split_idle(request_):
    requests = poisson([request_] * 150, 1.2 if request_.prompt_tokens > 100 else 3, 0)
    shares = [
        simulate(RoleSplit(1, 1), requests, ttft_slo=8, itl_slo=0.1, local_prefill=mode)["good_share"]
        for mode in (LocalPrefillMode.AUTO, LocalPrefillMode.NEVER)
    ]
    assert shares[0] > 0.95 > 0.85 > shares[1]


def test_a_handoff_makes_no_gap_longer_than_the_decoders_steps():
    """The long streams keep the decoder's steps near the limit, and a short answer's tail ITL is its first gap."""
    requests = [BenchRequest(0, 10, 1000)] * 30 + poisson([BenchRequest(0, 300, 5)] * 71, 1, 0)
    profile = SpeedProfile(**FIELDS | {"kv_tokens": 50000}, spread=1)
    outcome = simulate(RoleSplit(1, 1), requests, profile, itl_slo=0.1, local_prefill=LocalPrefillMode.NEVER)
    assert outcome["tail_gap_s"]["p90"] < 0.1


@pytest.mark.parametrize("split", [RoleSplit(1, 1), RoleSplit(unified=2)], ids=str)
def test_goodput_levels_off_in_an_overload(split):
    def goodput(rate):
        requests = poisson([BenchRequest(0, 200, 60)] * round(60 * rate), rate, 0)
        return rate * simulate(split, requests, ttft_slo=5, itl_slo=0.08)["good_share"]

    assert goodput(8) > 0.8 * goodput(4) > 0.8 * 3.6


@pytest.mark.parametrize(("nodes_per_host", "factor"), [(1, 1), (2, 1.8), (4, 1.8**2)])
def test_nodes_that_share_cores_slow_each_other_only_while_they_are_busy(nodes_per_host, factor):
    profile, stream = (
        SpeedProfile(**FIELDS, nodes_per_host=nodes_per_host, shared_slowdown=1.8),
        BenchRequest(0, 2, 200),
    )
    alone, together = (
        simulate(RoleSplit(unified=4), [stream] * count, profile)["latency_s"]["p50"] for count in (1, 4)
    )
    assert (alone, together) == pytest.approx((200 * 0.022, 200 * 0.022 * factor), rel=0.02)


def test_drafts_speed_up_a_lone_stream_as_their_acceptance_says_and_not_a_crowd():
    def gain(streams, **fields):
        requests, profiles = (
            [BenchRequest(0, 2, 2000 // streams)] * streams,
            (PROFILE, PROFILE.model_copy(update=fields)),
        )
        plain, drafting = (simulate(RoleSplit(unified=1), requests, each)["latency_s"]["p50"] for each in profiles)
        return plain / drafting

    best = max((1 - 0.7 ** (count + 1)) / 0.3 * 0.022 / (0.022 + count * 0.005) for count in range(16))
    assert gain(1, draft_acceptance=0.7, draft_token_s=0.003) == pytest.approx(best, rel=0.05)
    assert gain(40, draft_acceptance=0.7, draft_token_s=0.003) == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_without_a_number_of_nodes_it_finds_the_fewest_and_what_the_split_saves():
    """Prompts alone keep two nodes busy. The ITL SLO leaves a unified node chunks of about eight tokens."""
    requests, routing = poisson([BenchRequest(0, 600, 60)] * 150, 3, 0), RoutingSettings(4, 0.04)
    case = SimulationCase(RoleSplit(), 3, requests, PROFILE, routing)
    splits = sorted(candidates_for(case), key=attrgetter("nodes"))
    outcomes = [Simulation(replace(case, split=split)).run() | {"stretch": False} for split in splits]
    fewest, unified = splits[0].nodes, splits[-1].unified
    assert 2 < fewest < unified
    assert not any(
        Simulation(replace(case, split=each)).attains(0.9)
        for each in (RoleSplit.even(fewest - 1), RoleSplit(unified=unified - 1))
    )
    lines = list(advice(outcomes, routing.limits))
    assert ("use --prefill" in lines[0], lines[-1]) == (True, f"A unified cluster would need {unified} nodes.")


def test_the_search_for_nodes_gives_up_on_an_slo_that_no_number_can_meet():
    requests = poisson([BenchRequest(0, 1000, 2)] * 100, 1, 0)
    assert (
        max(
            each.nodes
            for each in candidates_for(SimulationCase(RoleSplit(), 1, requests, PROFILE, RoutingSettings(0.5)))
        )
        < 8
    )


def test_idle_years_take_no_time_to_balance():
    assert (
        simulate(RoleSplit(1, 2, balanced=True), [BenchRequest(0, 100, 5), BenchRequest(1e9, 100, 5)])["good_share"]
        == 1
    )


def test_a_request_that_no_node_can_hold_fails_alone():
    outcome = simulate(RoleSplit(1, 1), [BenchRequest(0, 30000, 5), BenchRequest(1, 100, 5)])
    assert (outcome["failed"], outcome["good_share"]) == (1, 0.5)


@pytest.mark.slow
def test_the_command_names_the_fewest_nodes_and_writes_json_and_a_picture(profile_file, tmp_path):
    load = "--rate=2", "--requests=400", "--prompt-tokens=600", "--output-tokens=20"
    files = f"--output={tmp_path}/plan.json", f"--plot={tmp_path}/plan.png"
    result = run_baton("plan", f"--profile={profile_file}", "--nodes=1,3", "--split=2", "--auto-balance", *load, *files)
    assert (result.returncode, "At 2 requests a second, use --unified 2" in result.stdout) == (0, True), result
    document = json.loads((tmp_path / "plan.json").read_text())
    names = [outcome["name"] for outcome in document["results"]]
    assert (document["version"], names) == (1, ["1 unified", "2 unified", "3 unified", "1+2", "2+1", "3 auto-balanced"])
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_profile_is_measured_on_live_nodes(pair, tmp_path):
    result = pair.command("profile", f"--output={tmp_path}/profile.json")
    assert result.returncode == 0, result.stderr
    profile, (decode,) = read_profile(tmp_path / "profile.json"), pair.nodes("decode")
    assert (profile.page_size, profile.pages) == (16, decode["pages"]["total"])
    assert profile.stream_s == pytest.approx(decode["speed"]["stream_s"], rel=0.001)
    assert (profile.nodes_per_host, profile.shared_slowdown, profile.draft_acceptance) == (1, 1, 0)


@pytest.mark.slow
def test_a_profile_notes_shared_cores_and_what_drafts_gave_in_past_traffic(deployment):
    deployment.run("serve", deployment.model, f"--port={deployment.port}")
    deployment.wait_for_nodes(2)
    profile = SpeedProfile.model_validate_json(deployment.command("profile").stdout)
    assert (profile.nodes_per_host, "shared_slowdown" in profile.model_fields_set) == (2, True)
    deployment.complete("Say:", max_tokens=2000, structured_outputs={"regex": "(the same old line, ){200}"})
    profile = SpeedProfile.model_validate_json(deployment.command("profile", "--no-load").stdout)
    share = deployment.metric("tokens_accepted_total") / deployment.metric("request_completion_tokens_sum")
    assert (profile.draft_acceptance, profile.shared_slowdown) == (pytest.approx(share, rel=0.05), 1)
    assert share > 0.05


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "needs a newer Baton"),
        ({"step_s": 0}, "step_s: Input should be greater than 0"),
        ({"steps_s": 1}, "steps_s: Extra inputs"),
        ({"kv_tokens": None}, "kv_tokens"),
        ({"kv_tokens": 10**12}, "raise page_size"),
    ],
)
def test_a_wrong_profile_is_refused_with_the_field(change, complaint, profile_file):
    profile_file.write_text(json.dumps(FIELDS | change), encoding="utf-16")
    with pytest.raises(SetupError, match=complaint):
        read_profile(profile_file)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--nodes=2"], "Give a load"),
        (["--rate=1", "--nodes=0"], "--nodes takes"),
        (["--rate=1", "--split=1+0"], "1+0"),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, complaint, profile_file):
    result = run_baton("plan", f"--profile={profile_file}", *arguments)
    assert (result.returncode, len(result.stderr.splitlines()), complaint in result.stderr) == (1, 1, True)


def test_a_worker_ends_in_the_middle_of_a_simulation_when_its_planner_has_gone():
    endless = SimulationCase(RoleSplit(1, 1), None, [BenchRequest(0, 10, 19000)] * 4000, PROFILE, RoutingSettings())
    command = sys.executable, "-m", workers.__name__
    result = subprocess.run(command, input=workers._CASE.encode(endless) + b"\n", capture_output=True, check=True)
    assert (result.stdout, result.stderr) == (b"", b"")
