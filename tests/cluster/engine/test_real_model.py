"""The default model, by its hub name, through the official client."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.deployment import Deployment
from tests.support.equivalence import near
from tests.support.real_models import saved_tokenizer

pytestmark = pytest.mark.slow
LICENCE = (Path(__file__).parents[3] / "LICENSE").read_text()
KV_BYTES_PER_TOKEN = 32 * 2 * 5 * 64 * 2


@pytest.fixture(scope="module")
def cluster(default_model, tmp_path_factory):
    with Deployment(default_model, tmp_path_factory.mktemp("real")) as deployment:
        yield deployment.serve()


@pytest.fixture(scope="module")
def oracle(default_model):
    return AutoModelForCausalLM.from_pretrained(default_model, dtype=torch.float32)


@pytest.mark.parametrize(
    ("question", "at_least_tokens", "word"),
    [
        ("Answer briefly.\n\n1. What is the capital of France?\n\n2. What is 12 + 30?", 1, "Paris"),
        ("Write a Python function that reverses a string.", 1, "def "),
        (f"{LICENCE[:6000]}\n\nWhich licence is this, and what does it allow?", 1001, "Apache"),
    ],
    ids=["numbered list", "code", "long"],
)
def test_a_greedy_chat_follows_transformers_and_decode_computes_only_the_answer(
    question, at_least_tokens, word, default_model, cluster, oracle
):
    messages, before = [{"role": "user", "content": question}], cluster.metrics()
    *chunks, last = cluster.openai.chat.completions.create(
        model=default_model,
        messages=messages,
        temperature=0,
        max_tokens=48,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"return_token_ids": True},
    )
    answer_ids = [token_id for chunk in chunks for token_id in chunk.choices[0].token_ids]
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)

    tokenizer, template = saved_tokenizer(default_model), AutoTokenizer.from_pretrained(default_model)
    prompt_ids = tokenizer.encode(
        template.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ).ids
    assert cluster.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == prompt_ids
    assert last.usage.prompt_tokens == len(prompt_ids) >= at_least_tokens
    assert text == tokenizer.decode(answer_ids, skip_special_tokens=True)
    assert word in text
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt_ids + answer_ids[:-1]]), logits_to_keep=len(answer_ids)).logits[0]
    logprobs = logits.log_softmax(-1)
    assert (logprobs.max(-1).values - logprobs[range(len(answer_ids)), answer_ids]).max() <= 0.05

    def rise(name, **labels):
        return cluster.metric(name, **labels) - before.sum(name, **labels)

    assert rise("tokens_computed_total", role="prefill") == len(prompt_ids)
    assert rise("tokens_computed_total", role="decode") == len(answer_ids) - 1
    assert rise("kv_transfer_bytes_total") == len(prompt_ids) * KV_BYTES_PER_TOKEN
    cluster.wait_until_clean()


def test_an_echo_has_the_logprobs_of_transformers(cluster, oracle):
    token_ids = saved_tokenizer(cluster.model).encode(LICENCE[:900] + " Grüße 😀").ids
    request = {"model": cluster.model, "prompt": token_ids, "echo": True, "logprobs": 1, "max_tokens": 0}
    scores = cluster.openai.completions.create(**request).choices[0].logprobs.token_logprobs
    with torch.no_grad():
        logprobs = oracle(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    assert scores[1:] == pytest.approx(logprobs[range(len(token_ids) - 1), token_ids[1:]].tolist(), abs=near(0.02))


def test_a_required_call_is_made_though_the_template_knows_no_tools_and_its_result_is_used(default_model, cluster):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_temperature", "parameters": city}}]
    messages = [{"role": "user", "content": "How warm is it in Lisbon?"}]
    request = {"model": default_model, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
    (choice,) = cluster.openai.chat.completions.create(**request, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Lisbon"})

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees."}]
    sentence = {"structured_outputs": {"regex": "It is [0-9]+ degrees"}, "tool_choice": "none"}
    (choice,) = cluster.openai.chat.completions.create(**request, extra_body=sentence).choices
    assert choice.message.content == "It is 23 degrees"


def test_a_seeded_answer_is_the_same_on_one_node_among_sixteen_other_streams(cluster, tmp_path):
    alone = cluster.complete("Once upon a time", top_p=0.95)
    with Deployment(cluster.model, tmp_path) as unified:
        unified.serve("--unified=1", "--page-size=16", "--threads=2")
        answers = [unified.submit("Once upon a time", top_p=0.95, seed=seed) for seed in range(17)]
        assert answers[7].result() == alone
        assert len({answer.result().text for answer in answers}) == 17
