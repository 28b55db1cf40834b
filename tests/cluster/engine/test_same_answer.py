"""The answer does not depend on the cluster."""

from contextlib import ExitStack

import pytest

from tests.support.deployment import eventually, frozen
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt

SAMPLING = [
    {"frequency_penalty": 1, "min_p": 0.05},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"temperature": 0},
]
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
REQUESTS = [
    {"prompt": random_prompt(1 + 3 * seed**2), "seed": seed, "max_tokens": 60, **SAMPLING[seed % 3]}
    for seed in range(17)
]


@pytest.fixture(scope="module")
def expected(unified):
    answers = [unified.complete(**request) for request in REQUESTS]
    assert len({tuple(answer.token_ids) for answer in answers}) == len(REQUESTS)
    return answers


def ask_all_at_once(deployment, requests):
    """The nodes that read prompts are held until every request is in, so the streams are sure to overlap."""
    with ExitStack() as holds:
        for node in deployment.nodes("prefill") + deployment.nodes("unified"):
            holds.enter_context(frozen(node["pid"]))
        answers = [deployment.submit(**request, stream=True) for request in requests]
        eventually(lambda: deployment.metric("queued_requests") == len(requests))
    return [answer.result() for answer in answers]


def test_one_node_gives_the_same_answer_among_sixteen_other_streams(unified, expected):
    assert ask_all_at_once(unified, REQUESTS) == expected


@pytest.mark.parametrize(
    ("handoff", "transport", "selector", "prefill_pages", "decode_pages"),
    [
        ("decode-first", "shm", "least-load", [32], [32]),
        pytest.param("decode-first", "tcp", "round-robin", [7, 64], [16, 5], marks=pytest.mark.slow),
        pytest.param("prefill-first", "shm", "random", [16, 1], [48, 32], marks=pytest.mark.slow),
        ("prefill-first", "tcp", "least-load", [64], [3]),
    ],
    ids=str,
)
def test_every_split_gives_the_same_answers_from_transferred_kv(
    handoff, transport, selector, prefill_pages, decode_pages, deployment, expected
):
    deployment.master(f"--handoff={handoff}", f"--selector={selector}")
    for role, page_sizes in (("prefill", prefill_pages), ("decode", decode_pages)):
        for page_size in page_sizes:
            deployment.node(role, f"--page-size={page_size}", f"--kv-transport={transport}", "--kv-tokens=20000")
    deployment.wait_for_nodes(len(prefill_pages + decode_pages))

    assert [deployment.complete(**request) for request in REQUESTS] == expected
    assert ask_all_at_once(deployment, REQUESTS) == expected

    deployment.wait_until_clean()
    metrics, prompt_tokens = deployment.metrics(), 2 * sum(len(request["prompt"]) for request in REQUESTS)
    assert metrics.sum("kv_transfer_bytes_total") == prompt_tokens * KV_BYTES_PER_TOKEN
    assert metrics.sum("kv_transfers_total", transport=transport) == 2 * len(REQUESTS)
    assert metrics.sum("tokens_computed_total", role="prefill") == prompt_tokens
    assert metrics.sum("tokens_computed_total", role="decode") == 2 * len(REQUESTS) * 59
    for node in deployment.nodes():
        assert deployment.processes[0].log.count(node["id"]) > 1, "every node should have served a request"


@pytest.mark.slow
def test_a_burst_with_one_system_prompt_is_spread_over_the_nodes(deployment):
    launcher = deployment.serve("--prefill=2", "--decode=2").processes[0]
    for max_tokens, roles in ((1, ["prefill"]), (40, ["prefill", "decode"])):
        earlier = len(launcher.log)
        prompts = [random_prompt(400) + random_prompt(20, seed) for seed in range(40)]
        ask_all_at_once(deployment, [{"prompt": prompt, "max_tokens": max_tokens} for prompt in prompts])
        log = eventually(lambda at=earlier: (new := launcher.log[at:]).count("request_id=") == 40 and new)
        assert max(log.count(node["id"]) for role in roles for node in deployment.nodes(role)) <= 0.7 * 40


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
def test_prompts_around_the_page_size_can_be_repeated(length, pair, unified):
    prompt, before = random_prompt(length), pair.metric("kv_transfer_bytes_total")
    assert [pair.complete(prompt) for _ in range(3)] == [unified.complete(prompt)] * 3
    assert pair.metric("kv_transfer_bytes_total") - before == 3 * length * KV_BYTES_PER_TOKEN
    pair.wait_until_clean()


@pytest.mark.parametrize("handoff", ["decode-first", pytest.param("prefill-first", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_preemption_on_decode_changes_no_answer(handoff, deployment, unified):
    requests = [{"prompt": random_prompt(20, seed), "seed": seed, "max_tokens": 700, **PENALTIES} for seed in range(8)]
    deployment.serve("--kv-tokens=1024", "--page-size=8", f"--handoff={handoff}")
    assert ask_all_at_once(deployment, requests) == ask_all_at_once(unified, requests)
    assert deployment.metric("preemptions_total") > 0
    assert deployment.metric("kv_transfers_total") == 8
    deployment.wait_until_clean()


@pytest.mark.slow
def test_far_more_requests_than_fit_all_wait_their_turn(deployment, unified):
    deployment.serve("--kv-tokens=256", "--page-size=8", "--max-num-seqs=3")
    requests = [{"prompt": random_prompt(5 * seed + 1), "max_tokens": 50} for seed in range(32)]
    requests.append({"prompt": random_prompt(200), "max_tokens": 56})  # the whole pool, exactly
    assert ask_all_at_once(deployment, requests) == ask_all_at_once(unified, requests)
    assert deployment.metric("local_prefills_total") == 0
    assert len(deployment.complete(random_prompt(200), max_tokens=57).token_ids) == 56
    deployment.wait_until_clean()


@pytest.mark.slow
def test_chats_without_a_limit_use_unequal_nodes_and_are_not_cut_short_by_the_smaller(deployment, unified):
    deployment.master("--selector=round-robin")
    deployment.node("prefill")
    deployment.node("decode", "--kv-tokens=64")
    deployment.node("decode", "--kv-tokens=128")
    deployment.wait_for_nodes(3)
    body = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1, "ignore_eos": True}
    expected = unified.http.post("/v1/chat/completions", json=body | {"max_tokens": 128 - 12}).json()
    for salt in "ab":
        reply = deployment.http.post("/v1/chat/completions", json=body | {"cache_salt": salt}).json()
        assert (reply["choices"], reply["usage"]) == (expected["choices"], expected["usage"])
    assert deployment.metric("kv_transfers_total") > 2, "one of them should have begun on the smaller node"
    deployment.wait_until_clean()


def test_without_a_seed_answers_differ(pair):
    assert pair.complete("Hello", seed=None).token_ids != pair.complete("Hello", seed=None).token_ids


@pytest.mark.slow
def test_reference_and_cpu_nodes_work_together(deployment, unified):
    deployment.master()
    deployment.node("prefill", "--kernels=reference")
    deployment.node("decode", "--kernels=cpu")
    deployment.wait_for_nodes(2)
    assert {node["numerics"].split("/")[0] for node in deployment.nodes()} == {"reference", "cpu"}
    assert deployment.complete(random_prompt(150), max_tokens=8) == unified.complete(random_prompt(150), max_tokens=8)
    assert deployment.metric("kv_transfer_bytes_total") == 150 * KV_BYTES_PER_TOKEN
