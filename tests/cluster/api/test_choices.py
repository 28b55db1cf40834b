"""Several choices for one request: `n` and `best_of`."""

from statistics import fmean

import pytest

from tests.support.deployment import assert_error, eventually
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt

both_modes = pytest.mark.parametrize("stream", [True, False])


@both_modes
@pytest.mark.parametrize(("lengths", "n"), [([37], 3), ([32, 5], 2), ([1], 20)])
def test_choices_differ_and_share_one_prefill_and_one_transfer(lengths, n, stream, pair, unified):
    prompts, before = list(map(random_prompt, lengths)), pair.metrics()
    choices, usage = pair.choices(prompts, n=n, stream=stream)

    assert [(choice["index"], choice["finish_reason"]) for choice in choices] == list(
        enumerate(["length"] * len(prompts) * n)
    )
    assert len({tuple(choice["token_ids"]) for choice in choices}) == len(choices)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (sum(lengths), 24 * len(choices))
    assert usage["prompt_tokens_details"] == {"cached_tokens": 0}
    assert (choices, usage) == unified.choices(prompts, n=n)
    assert [choice["token_ids"] for choice in choices[::n]] == [unified.complete(p).token_ids for p in prompts]

    pair.wait_until_clean()
    for name, labels, rise in (
        ("tokens_computed_total", {"role": "prefill"}, sum(lengths)),
        ("tokens_computed_total", {"role": "decode"}, 23 * len(choices)),
        ("kv_transfer_bytes_total", {}, sum(lengths) * KV_BYTES_PER_TOKEN),
    ):
        assert pair.metric(name, **labels) - before.sum(name, **labels) == rise


def test_the_official_client_puts_streamed_chat_choices_together(pair):
    request = {
        "model": pair.model,
        "messages": [{"role": "user", "content": "Hi"}],
        "n": 3,
        "seed": 1,
        "logprobs": True,
    }
    request["extra_body"] = {"stop_token_ids": list(range(0, 256, 8))}
    with pair.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices
    whole = pair.openai.chat.completions.create(**request).choices
    assert len({choice.message.content for choice in whole}) == 3
    for mine, theirs in zip(streamed, whole, strict=True):
        assert (mine.message.role, mine.message.content) == ("assistant", theirs.message.content)
        assert mine.logprobs.content == theirs.logprobs.content


def test_many_choices_do_not_wait_for_an_empty_node(pair):
    with pair.connect("Hello", max_tokens=30000):
        eventually(lambda: pair.nodes("decode")[0]["running"])
        assert len(pair.choices("Hi", n=128, max_tokens=3)[0]) == 128
        assert pair.nodes("decode")[0]["running"], "the long stream should not have had to end first"
    pair.wait_until_clean()


def test_greedy_choices_are_equal_and_unseeded_prompts_are_not(pair):
    choices, _ = pair.choices("Hello", n=3, temperature=0)
    assert [choice["token_ids"] for choice in choices] == [pair.complete("Hello", temperature=0).token_ids] * 3
    (first, second), _ = pair.choices(["Hello"] * 2, seed=None)
    assert first["token_ids"] != second["token_ids"]


@both_modes
def test_each_choice_ends_by_itself(stream, pair, unified):
    options = {"n": 16, "max_tokens": 40, "stop": list("abcdef"), "stop_token_ids": list(b"ghijkl")}
    choices, usage = pair.choices("Hello", stream=stream, **options)
    assert {choice["finish_reason"] for choice in choices} == {"stop", "length"}
    assert usage["completion_tokens"] == sum(len(choice["token_ids"]) for choice in choices)
    assert (choices, usage) == unified.choices("Hello", **options)
    pair.wait_until_clean()


def test_a_choice_that_meets_its_stop_string_frees_its_sequence_while_the_other_goes_on(pair):
    only = {"n": 2, "structured_outputs": {"regex": "a+|b+"}, "min_tokens": 3, "ignore_eos": False}
    seed = next(s for s in range(99) if len({c["text"][0] for c in pair.choices("Hi", seed=s, **only)[0]}) == 2)
    chunks = pair.chunks(
        "Hi", seed=seed, stop="aaaa", **only | {"min_tokens": 1, "max_tokens": 30000, "logit_bias": {"257": -100}}
    )
    assert next(chunk for chunk in chunks if chunk["choices"][0]["finish_reason"])
    eventually(lambda: pair.nodes("decode")[0]["running"] == 1)
    chunks.close()
    pair.wait_until_clean()


@pytest.mark.slow
def test_more_choices_than_a_node_holds_are_decoded_in_turns(deployment, unified):
    deployment.serve("--max-num-seqs=4", "--kv-tokens=128", "--page-size=8")
    options = {"prompt": [random_prompt(21), random_prompt(40)], "n": 11, "max_tokens": 60, "frequency_penalty": 1}
    assert deployment.choices(**options) == unified.choices(**options)
    assert deployment.metric("preemptions_total") > 0
    assert deployment.metric("kv_transfers_total") == 2
    deployment.wait_until_clean()


def test_best_of_keeps_the_likeliest_and_counts_them_all(pair):
    candidates, _ = pair.choices(["Hello", "Hi"], n=5, logprobs=0)
    kept, usage = pair.choices(["Hello", "Hi"], n=2, best_of=5)
    ranked = [
        sorted(own, key=lambda c: -fmean(c["logprobs"]["token_logprobs"])) for own in (candidates[:5], candidates[5:])
    ]
    assert [choice["token_ids"] for choice in kept] == [choice["token_ids"] for own in ranked for choice in own[:2]]
    assert [(choice["index"], choice["logprobs"]) for choice in kept] == [(index, None) for index in range(4)]
    assert usage["completion_tokens"] == 10 * 24
    assert_error(pair.post("Hello", n=2, best_of=5, stream=True), 400, "best_of")


@both_modes
def test_a_client_that_leaves_frees_every_choice(stream, pair):
    with pair.connect(["Hello", "Hi"], n=3, max_tokens=30000, stream=stream):
        eventually(lambda: pair.nodes("decode")[0]["running"] == 6)
    pair.wait_until_clean()
