"""Nodes of several processes."""

import os
import signal

import numpy as np
import psutil
import pytest

from tests.support.deployment import Deployment, eventually, free_port, frozen, has_ended, run_baton
from tests.support.equivalence import assert_cluster_follows_transformers, near, scored_answer
from tests.support.models import random_prompt
from tests.support.streams import Stream

slow = pytest.mark.slow
PROMPT = random_prompt(150)
TEXT = "The keeper of the lighthouse climbed the stairs each evening, and wrote down the weather. " * 7 + "One night"


def layouts(cluster):
    return {node["role"]: node for node in cluster.http.get("/model").json()["nodes"]}


def processes_of(node):
    return [psutil.Process(rank["pid"]) for rank in node["ranks"]]


def assert_follows(cluster, alone, prompt, exactly=False, **options):
    """The one process scores the cluster's own answer, so a near tie cannot part the two."""
    token_ids, logprobs, usage = scored_answer(cluster, prompt, **options)
    (scored,), _ = alone.choices([*prompt, *token_ids], echo=True, logprobs=0, max_tokens=0)
    expected = scored["logprobs"]["token_logprobs"][usage["prompt_tokens"] :]
    assert np.std(expected) > 0.1
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=0 if exactly else near(0.05))


def assert_halves(node, alone):
    (whole,) = layouts(alone)["unified"]["ranks"]
    assert [rank["weight_bytes"] < 0.65 * whole["weight_bytes"] for rank in node["ranks"]] == [True, True]


@pytest.fixture(scope="module")
def hybrid(family):
    return family("qwen3.5-even")


@pytest.fixture(scope="module")
def alone(hybrid, tmp_path_factory):
    with Deployment(hybrid, tmp_path_factory.mktemp("alone")) as deployment:
        yield deployment.serve("--unified=1")


@pytest.fixture(scope="module")
def mixed(hybrid, tmp_path_factory):
    """Prefill is divided by heads, and decode by layers. Tests leave it as they found it."""
    with Deployment(hybrid, tmp_path_factory.mktemp("mixed")) as cluster:
        cluster.master("--node-timeout=3")
        cluster.node("prefill", "--tp=2", "--chunk-tokens=37", "--page-size=16")
        cluster.node("decode", "--pp=2", "--chunk-tokens=37", unhurried=True)
        cluster.wait_for_nodes(2)
        yield cluster


def switch_roles(cluster):
    for role, node in layouts(cluster).items():
        other = {"prefill": "decode", "decode": "prefill"}[role]
        assert cluster.command("role", node["id"], other).returncode == 0


@slow
def test_the_model_route_lists_the_ranks_and_each_has_about_half_the_weights(mixed, alone):
    nodes = layouts(mixed)
    places = {
        role: [(each["rank"], each["device"], each["stage"], each["tp_rank"], each["layers"]) for each in node["ranks"]]
        for role, node in nodes.items()
    }
    assert places["prefill"] == [(0, "cpu", 0, 0, [0, 4]), (1, "cpu", 0, 1, [0, 4])]
    assert places["decode"] == [(0, "cpu", 0, 0, [0, 2]), (1, "cpu", 1, 0, [2, 4])]
    assert len({rank["pid"] for node in nodes.values() for rank in node["ranks"]}) == 4
    for node in nodes.values():
        assert_halves(node, alone)


@slow
def test_kv_is_resharded_from_heads_to_layers_and_back(mixed, alone):
    for _ in range(2):
        before = mixed.metrics()
        assert_follows(mixed, alone, PROMPT)
        mixed.wait_until_clean()
        assert mixed.metric("kv_transfers_total") == before.sum("kv_transfers_total") + 1
        assert mixed.metric("tokens_computed_total") == before.sum("tokens_computed_total") + len(PROMPT) + 23
        switch_roles(mixed)


@slow
def test_choices_prompt_logprobs_and_cached_prefixes_work_across_ranks(mixed, alone):
    options = {"n": 3, "echo": True, "logprobs": 0, "max_tokens": 6}
    for ours, theirs in zip(*(each.choices(PROMPT, **options)[0] for each in (mixed, alone)), strict=True):
        assert ours["token_ids"] == theirs["token_ids"]
        scores = (choice["logprobs"]["token_logprobs"][1:] for choice in (ours, theirs))
        np.testing.assert_allclose(*scores, atol=near(0.05))
    cold, warm = (mixed.complete(PROMPT, cache_salt="shared") for _ in range(2))
    assert (warm.token_ids, warm.usage["prompt_tokens_details"]["cached_tokens"] > 100) == (cold.token_ids, True)
    mixed.wait_until_clean()


@slow
def test_metrics_split_each_ranks_step(mixed, alone):
    for cluster in (mixed, alone):
        cluster.complete(PROMPT)
    for labels in ({"role": role, "rank": rank} for role in ("prefill", "decode") for rank in "01"):
        for part in ("compute", "communication"):
            assert mixed.metric("rank_step_seconds_total", part=part, **labels) > 0
    assert alone.metric("rank_step_seconds_total", part="communication") == 0


@pytest.mark.slow
def test_a_frozen_rank_silences_its_node_and_a_dead_one_ends_it_and_the_stream_goes_on(mixed):
    first, leader = processes_of(layouts(mixed)["decode"])
    for loss in ("frozen", "killed"):
        mixed.wait_for_nodes(2)
        failovers = mixed.metric("failovers_total")
        with Stream(mixed, PROMPT) as stream:
            eventually(lambda: len(stream) > 5)
            with frozen(first.pid):
                if loss == "killed":
                    first.kill()
                eventually(lambda: mixed.metric("failovers_total") > failovers)  # noqa: B023
                stream.goes_on()
    eventually(lambda: has_ended(leader))
    mixed.node("decode", "--pp=2", "--chunk-tokens=37", unhurried=True)
    mixed.wait_for_nodes(2)


@slow
def test_ranks_that_are_started_one_by_one_drain_as_one_and_their_streams_move_with_their_kv(hybrid, alone, tmp_path):
    with Deployment(hybrid, tmp_path) as cluster:
        cluster.master()
        flags = "--pp=3", f"--tp-master-addr=127.0.0.1:{free_port()}"
        ranks = [cluster.node("unified", *flags, f"--rank={rank}", unhurried=True) for rank in (2, 1, 0)]
        cluster.wait_for_nodes(1)
        with Stream(cluster, PROMPT, n=3) as stream:
            eventually(lambda: len(stream) > 15)
            cluster.node("unified", "--pp=2", unhurried=True)
            cluster.wait_for_nodes(2)
            ranks[1].terminate()
            assert [rank.wait() for rank in ranks] == [0, 0, 0]
            stream.goes_on()
            stream.assert_same_as_on(alone)
        assert (cluster.metric("moves_total"), cluster.metric("failovers_total")) == (1, 0)
        cluster.wait_until_clean()


@slow
@pytest.mark.parametrize("victim", range(4))
def test_whichever_rank_dies_all_go(victim, deployment):
    deployment.master()
    flags = "--tp=2", "--pp=2", f"--tp-master-addr=127.0.0.1:{free_port()}"
    ranks = [deployment.node("unified", *flags, f"--rank={rank}", unhurried=True) for rank in range(4)]
    deployment.wait_for_nodes(1)
    with Stream(deployment, PROMPT) as stream:
        eventually(lambda: len(stream) > 5)
        deployment.node("unified", "--tp=2", unhurried=True)
        deployment.wait_for_nodes(2)
        os.kill(ranks[victim].pid, signal.SIGKILL)
        assert sorted(rank.wait() for rank in ranks) == [-signal.SIGKILL, 1, 1, 1]
        stream.goes_on()
        stream.assert_same_as_on(deployment)


@slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen2-audio", "llama2"])
def test_pictures_sounds_and_shared_keys_pass_between_any_layouts(name, family, tmp_path):
    with Deployment(family(name), tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", "--tp=2", "--pp=2", "--kv-transport=tcp", "--chunk-tokens=37")
        cluster.node("decode", "--tp=3", "--kernels=reference")
        cluster.wait_for_nodes(2)
        assert_cluster_follows_transformers(cluster, name)


@slow
def test_stages_may_differ_in_kind(deployment, unified):
    deployment.master()
    flags = "--pp=2", f"--tp-master-addr=127.0.0.1:{free_port()}"
    deployment.node("unified", *flags, "--rank=0", "--kernels=reference")
    deployment.node("unified", *flags, "--rank=1", "--devices=meta,cpu")
    deployment.wait_for_nodes(1)
    assert_follows(deployment, unified, PROMPT)
    assert [kind.partition("/")[0] for kind in deployment.nodes()[0]["numerics"].split(",")] == ["reference", "cpu"]


@slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--page-size=8"], "differ in --page-size"), (["--dtype=float32"], "different models"), (["--device=x"], "on x")],
)
def test_ranks_that_do_not_fit_together_all_say_why(flags, complaint, deployment):
    common = "--tp=2", "--kernels=cpu", f"--tp-master-addr=127.0.0.1:{free_port()}"
    for rank in [
        deployment.node("decode", *common, "--rank=0"),
        deployment.node("decode", *common, "--rank=1", *flags),
    ]:
        assert (rank.wait(), complaint in rank.log) == (1, True), rank.log


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--tp=2", "--rank=2"], "only ranks 0 to 1"),
        (["--tp=2", "--rank=1"], "--tp-master-addr HOST:PORT"),
        pytest.param(["--tp=2", "--devices=cpu,"], "--devices takes", marks=slow),
        pytest.param(["--pp=4"], "only 3 layers", marks=slow),
    ],
)
def test_an_impossible_layout_is_refused_in_one_sentence(flags, complaint, tiny_model):
    ended = run_baton("unified", tiny_model, "--log-level=error", *flags)
    assert (ended.returncode, complaint in ended.stderr, ended.stderr.count("\n")) == (1, True, 1), ended.stderr


@slow
@pytest.mark.parametrize("model", ["hybrid", "default_model"])
def test_every_layout_follows_one_process_and_a_pipeline_exactly(model, request, tmp_path_factory):
    def serving(*flags):
        return Deployment(request.getfixturevalue(model), tmp_path_factory.mktemp("layout")).serve(*flags)

    with serving("--unified=1", "--kv-tokens=1024") as alone:
        prompt = alone.http.post("/tokenize", json={"prompt": TEXT}).json()["tokens"]
        for tp, pp in (2, 1), (1, 2), (2, 2):
            with serving("--unified=1", "--kv-tokens=1024", f"--tp={tp}", f"--pp={pp}") as cluster:
                assert_follows(cluster, alone, prompt, exactly=tp == 1)
                if tp * pp == 2:
                    assert_halves(layouts(cluster)["unified"], alone)
        for flags in ("--prefill-tp=2", "--decode-pp=2"), ("--prefill-pp=2", "--decode-tp=2"):
            with serving("--kv-tokens=1024", *flags) as cluster:
                assert_follows(cluster, alone, prompt)
                assert cluster.metric("kv_transfers_total") == 1
