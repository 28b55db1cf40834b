"""The prefix cache, local prefill and role switches, on real processes."""

import secrets
from collections import Counter

import pytest

from tests.support.deployment import Answer, Deployment, assert_error, eventually
from tests.support.models import random_prompt

PAGE = 16


@pytest.fixture(scope="module")
def four(tiny_model, tmp_path_factory):
    """2+2 with the default routing. Tests leave the roles as they found them."""
    with Deployment(tiny_model, tmp_path_factory.mktemp("four")) as cluster:
        cluster.master("--local-prefill=auto")
        for role in ("prefill", "prefill", "decode", "decode"):
            cluster.node(role, f"--page-size={PAGE}", unhurried=True)
        cluster.wait_for_nodes(4)
        yield cluster


@pytest.fixture
def salt():
    return secrets.token_hex(8)


def cached(answer):
    return answer.usage["prompt_tokens_details"]["cached_tokens"]


def work(cluster):
    """Tokens computed, and bytes sent."""
    cluster.wait_until_clean()
    metrics = cluster.metrics()
    return metrics.sum("tokens_computed_total"), metrics.sum("kv_transfer_bytes_total")


def work_since(cluster, before):
    return tuple(now - then for now, then in zip(work(cluster), before, strict=True))


def position_bytes(pair):
    before = work(pair)
    pair.complete([1], max_tokens=2)
    return work_since(pair, before)[1]


@pytest.mark.parametrize("length", [1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE])
def test_a_repeat_sends_only_its_last_page_or_nothing_and_is_answered_alike(length, pair, unified, salt):
    prompt, size_bytes = random_prompt(length), position_bytes(pair)
    expected = unified.complete(prompt).token_ids
    for held in (0, length // PAGE * PAGE, length // PAGE * PAGE):
        before = work(pair)
        assert pair.complete(prompt, cache_salt=salt).token_ids == expected
        assert work_since(pair, before)[1] == (length - held) * size_bytes


def test_usage_and_the_metric_tell_what_was_cached_and_a_salt_keeps_tenants_apart(pair, salt):
    prompt, before = random_prompt(100), pair.metric("cached_tokens_total")
    answers = [pair.complete(prompt, stream, cache_salt=salt) for stream in (False, False, True)]
    answers.append(pair.complete(prompt, cache_salt=salt + "2"))
    assert list(map(cached, answers)) == [0, 96, 96, 0]
    eventually(lambda: pair.metric("cached_tokens_total") == before + 2 * 96)
    minute = pair.http.get("/cluster/activity").json()["last_minute"]
    assert 2 * 96 <= minute["cached_tokens"] <= minute["prompt_tokens"] - 2 * 100


@pytest.mark.parametrize("options", [{"logprobs": 3}, {"logprobs": 3, "echo": True}, {"n": 3, "logprobs": 1}], ids=str)
def test_a_warm_answer_has_the_very_logprobs_of_a_cold_one(options, pair, unified, salt):
    prompt = random_prompt(70)
    cold, _ = unified.choices(prompt, **options)
    for cluster in (pair, unified):
        assert [cluster.choices(prompt, cache_salt=salt, **options)[0] for _ in range(2)] == [cold, cold]


def test_prompts_that_arrive_together_compute_and_send_their_prefix_once(pair, salt):
    system, size_bytes, before = random_prompt(20 * PAGE), position_bytes(pair), work(pair)
    prompts = [[*system, number, 5, 6] for number in range(8)]
    pair.choices(prompts, max_tokens=2, cache_salt=salt)
    assert work_since(pair, before) == (len(system) + 8 * (3 + 1), (len(system) + 8 * 3) * size_bytes)


@pytest.mark.slow
def test_a_conversation_stays_on_its_decode_node_which_computes_only_each_new_message(four, unified, salt):
    log, local = random_prompt(300), four.metric("local_prefills_total")
    before = work(four)
    log += four.complete(log, max_tokens=40, cache_salt=salt).token_ids
    assert work_since(four, before)[1] > 0, "a cold prompt goes through prefill"
    for turn in range(3):
        log, before = log + random_prompt(25, turn), work(four)
        answer = four.complete(log, max_tokens=40, cache_salt=salt)
        computed, sent_bytes = work_since(four, before)
        assert (computed - 39 <= 25 + PAGE, sent_bytes, cached(answer)) == (True, 0, len(log) - (computed - 39))
        assert answer.token_ids == unified.complete(log, max_tokens=40).token_ids
        log += answer.token_ids
    assert four.metric("local_prefills_total") == local + 3


@pytest.mark.slow
def test_a_burst_with_one_system_prompt_is_shared_among_the_nodes(four, salt):
    system = random_prompt(200)
    for max_tokens, place in ((1, 0), (30, -1)):
        prompts = [system + random_prompt(250, seed=max_tokens * 100 + number) for number in range(40)]
        options = {"max_tokens": max_tokens, "cache_salt": salt, "return_node_ids": True}
        choices, _ = four.choices(prompts, **options)
        assert max(Counter(choice["node_ids"][place] for choice in choices).values()) <= 28
    assert cached(four.complete([*prompts[0], 1, 2, 3], cache_salt=salt)) == 448


@pytest.mark.slow
def test_roles_change_under_running_streams_which_move_and_stay_the_same(four, unified):
    prompts, before = [random_prompt(100, seed) for seed in range(4)], four.metrics()
    expected = [unified.complete(prompt, max_tokens=400).token_ids for prompt in prompts]
    streams = [four.chunks(prompt, max_tokens=400) for prompt in prompts]
    begun = [[next(stream) for _ in range(3)] for stream in streams]
    decoder, prefiller = max(four.nodes("decode"), key=lambda node: node["running"]), four.nodes("prefill")[0]
    for node, role in ((decoder, "prefill"), (prefiller, "unified")):
        assert four.http.post("/cluster/role", json={"node": node["id"], "role": role}).status_code == 200
    assert decoder["pid"] in [node["pid"] for node in four.nodes("prefill")]
    for start, stream, token_ids in zip(begun, streams, expected, strict=True):
        assert Answer.of_chunks([*start, *stream]).token_ids == token_ids
    assert four.complete(prompts[0]).token_ids == expected[0][:24]

    for node in (decoder, prefiller):
        result = four.command("role", node["id"], node["role"])
        assert (result.returncode, result.stdout) == (0, f"{node['id']} is a {node['role']} node.\n"), result.stderr
    rises = [four.metric(f"{name}_total") - before.sum(f"{name}_total") for name in ("failovers", "role_switches")]
    assert (rises, four.metric("moves_total") > before.sum("moves_total")) == ([0, 4], True)
    four.wait_until_clean()


def test_a_wrong_node_role_or_priority_is_refused(four):
    assert_error(four.http.post("/cluster/role", json={"node": "x", "role": "decode"}), 404, "node")
    assert_error(four.http.post("/cluster/role", json={"node": four.nodes()[0]["id"], "role": "x"}), 400, "role")
    assert_error(four.post("Hi", priority="high"), 400, "priority")


@pytest.mark.slow
def test_auto_balance_gives_prefill_a_node_when_prompts_pile_up_and_the_flag_turns_the_cache_off(deployment):
    deployment.master("--auto-balance", "--ttft-slo=1")
    for role in ("prefill", "decode", "decode"):
        deployment.node(role, "--no-prefix-cache", "--chunk-tokens=8", unhurried=True)
    deployment.wait_for_nodes(3)

    def switched():
        _, usage = deployment.choices([random_prompt(400)] * 4, max_tokens=2, cache_salt="")
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        return len(deployment.nodes("prefill")) == 2

    eventually(switched)
    assert deployment.metric("nodes_wanted", role="prefill") >= 2
    assert [node["pages"]["cached"] for node in deployment.nodes()] == [0, 0, 0]
