"""Log-probabilities, against a forward pass of `transformers`."""

import numpy as np
import pytest
import torch

from tests.support.deployment import assert_error, strict_json
from tests.support.equivalence import near
from tests.support.models import BOS, random_prompt

HELLO = [{"role": "user", "content": "Hello"}]
TOLERANCE = near(0.02)
both_modes = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
def oracle(tiny_logits):
    return lambda token_ids: torch.from_numpy(tiny_logits(token_ids)).log_softmax(-1).numpy()


@both_modes
@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (1, 4), (2, 0), (97, 0), (97, 1), (193, 4), (300, 4)])
def test_an_echo_has_logprobs_for_the_prompt_and_the_output(length, max_tokens, stream, pair, unified, oracle):
    options = {"prompt": random_prompt(length), "echo": True, "logprobs": 3, "max_tokens": max_tokens}
    (choice,), usage = pair.choices(**options, stream=stream)
    assert ([choice], usage) == unified.choices(**options) == pair.choices(**options)
    assert (usage["completion_tokens"], choice["finish_reason"]) == (max_tokens, "length")

    token_ids, scores = options["prompt"] + choice["token_ids"], choice["logprobs"]
    assert list(map(len, scores.values())) == [length + max_tokens] * 4
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    for at, expected in enumerate(oracle(token_ids), 1):
        top = scores["top_logprobs"][at]
        assert (
            scores["token_logprobs"][at]
            == top[scores["tokens"][at]]
            == pytest.approx(expected[token_ids[at]], abs=TOLERANCE)
        )
        assert list(top.values())[:3] == pytest.approx(np.sort(expected)[:-4:-1], abs=TOLERANCE)
    pair.wait_until_clean()


def test_prompt_logprobs_alone_cost_decode_nothing_and_a_list_keeps_its_order(pair):
    prompts, before = [random_prompt(length) for length in (50, 1, 7)], pair.metric("kv_transfer_bytes_total")
    choices, _ = pair.choices(prompts, echo=True, logprobs=1, max_tokens=0, n=2)
    alone = [pair.choices(prompt, echo=True, logprobs=1, max_tokens=0)[0][0]["logprobs"] for prompt in prompts]
    assert [choice["logprobs"] for choice in choices] == [scores for scores in alone for _ in range(2)]
    assert pair.metric("kv_transfer_bytes_total") == before


@pytest.mark.parametrize(("prompt", "start"), [("é!", ""), ([BOS, *"é!".encode()], "<s>")])
def test_the_official_client_gets_the_prompt_back_with_offsets_into_the_text(prompt, start, pair):
    request = {"model": pair.model, "prompt": prompt, "echo": True, "max_tokens": 2, "logit_bias": {ord("x"): 100}}
    (choice,) = pair.openai.completions.create(**request, logprobs=0).choices
    assert choice.text == f"{start}é!xx" == pair.openai.completions.create(**request).choices[0].text
    assert choice.logprobs.tokens == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "!", "x", "x"]
    assert [choice.text[at:] for at in choice.logprobs.text_offset[3:]] == ["!xx", "xx", "x"]
    assert choice.logprobs.top_logprobs[-1] == {"x": choice.logprobs.token_logprobs[-1]}


def test_chat_logprobs_are_the_models_own_whatever_the_sampling_parameters(pair, oracle):
    request = {"model": pair.model, "messages": HELLO, "max_tokens": 6, "seed": 1, "logprobs": True, "top_logprobs": 5}
    request |= {"temperature": 0.3, "presence_penalty": 2, "logit_bias": dict.fromkeys(range(128, 200), 100)}
    (choice,) = pair.openai.chat.completions.create(**request, extra_body={"return_token_ids": True}).choices
    chunks = pair.openai.chat.completions.create(**request, stream=True)
    assert [
        entry for chunk in chunks for entry in getattr(chunk.choices[0].logprobs, "content", [])
    ] == choice.logprobs.content

    rows = oracle([BOS, *b"<user>Hello", *choice.token_ids])[-6:]
    for entry, token_id, expected in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert (entry.bytes, entry.logprob) == ([token_id], pytest.approx(expected[token_id], abs=TOLERANCE))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(expected)[:-6:-1], abs=TOLERANCE)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"structured_outputs": {"json": {"const": "only"}}}])
def test_tokens_that_cannot_be_sampled_leave_the_reply_strict_json(options, pair):
    body = {"messages": HELLO, "max_tokens": 6, "logprobs": True, "top_logprobs": 5, **options}
    (choice,) = strict_json(pair.http.post("/v1/chat/completions", json=body).text)["choices"]
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {5}


def test_top_logprobs_need_logprobs_and_no_tokens_needs_echo(pair):
    assert_error(
        pair.http.post("/v1/chat/completions", json={"messages": HELLO, "top_logprobs": 1}), 400, "top_logprobs"
    )
    assert_error(pair.post("Hi", max_tokens=0, logprobs=1), 400, "max_tokens")
    assert pair.complete("Hi", max_tokens=0, echo=True).text == "Hi"
