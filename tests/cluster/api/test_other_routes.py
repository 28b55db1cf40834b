"""The other routes give the same output as OpenAI's completions and chat routes."""

import pytest

from tests.support.deployment import assert_error
from tests.support.events import parse_events
from tests.support.models import BOS, CONTEXT, VOCAB_SIZE

SAMPLED = {"do_sample": True, "seed": 7, "max_new_tokens": 24, "ignore_eos": True}


def generate(cluster, **parameters):
    reply = cluster.http.post("/generate", json={"inputs": "Hello", "parameters": parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_generate_is_greedy_and_sixteen_tokens_long_unless_told_otherwise(pair):
    greedy = pair.complete("Hello", temperature=0, max_tokens=16, ignore_eos=False)
    expected = {
        "generated_text": [greedy.text],
        "count_output_tokens": 16,
        "finish_reason": "length",
        "prompt_tokens": 6,
    }
    assert generate(pair) == generate(pair, temperature=0.7) == expected
    assert generate(pair, **SAMPLED, top_k=9)["generated_text"] == [pair.complete("Hello", top_k=9).text]


def test_generate_takes_lightllms_names_for_choices_stops_and_constraints(pair):
    several = generate(pair, **SAMPLED, n=2, best_of=2, return_details=True)
    ids = [[token["id"] for token in tokens] for tokens in several["tokens"]]
    assert ids == [choice["token_ids"] for choice in pair.choices("Hello", n=2)[0]]
    assert (several["count_output_tokens"], several["finish_reason"]) == ([24, 24], ["length", "length"])

    stopped = generate(pair, regular_constraint="abcabc", stop_sequences=["c"], min_new_tokens=3)
    assert (stopped["generated_text"], stopped["finish_reason"]) == (["abcab"], "stop")
    for stops, text in (([[99]], "ab"), ([[120], [99, 97]], "ab")):
        assert generate(pair, regular_constraint="abcabc", guided_json="", stop_sequences=stops)["generated_text"] == [
            text
        ]
    assert generate(pair, guided_json='{"const": 5}')["generated_text"] == ["5"]


def test_generate_stream_has_an_event_for_each_token_and_nothing_after_them(pair):
    reply = pair.http.post("/generate_stream", json={"inputs": "Hello", "parameters": SAMPLED})
    events = [event.json for event in parse_events(reply.text.split("\n"))]
    (choice,), _ = pair.choices("Hello", logprobs=0)
    assert [event["token"] for event in events] == generate(pair, **SAMPLED, return_details=True)["tokens"]
    assert "".join(event["token"]["text"] for event in events) == choice["text"]
    assert [event["token"]["logprob"] for event in events] == choice["logprobs"]["token_logprobs"]
    assert [event["token"]["count_output_tokens"] for event in events] == list(range(1, 25))
    assert [(e["finished"], e["finish_reason"]) for e in events] == [(False, None)] * 23 + [(True, "length")]


@pytest.mark.parametrize("options", [{}, {"temperature": -1}, {"temperature": 0, "max_new_tokens": 20}])
def test_llm_generate_is_greedy_and_names_its_devices(options, pair):
    greedy = pair.complete("Hello", temperature=0, max_tokens=20, ignore_eos=False)
    assert pair.http.post("/llm_generate", json={"prompt": "Hello", **options}).json() == {
        "prompt": "Hello",
        "prompt_tokens": 6,
        "generated_token_ids": greedy.token_ids,
        "text": greedy.text,
        "decode_tokens": len(greedy.token_ids),
        "pipeline": [["cpu"]],
    }


def test_a_response_is_the_chat_answer_with_its_logprobs(pair):
    options = {"model": pair.model, "extra_body": {"seed": 3, "structured_outputs": {"regex": "[a-z]{20}"}}}
    (choice,) = pair.openai.chat.completions.create(
        messages=[{"role": "user", "content": "Hi"}], max_tokens=9, logprobs=True, top_logprobs=2, **options
    ).choices
    response = pair.openai.responses.create(input="Hi", max_output_tokens=9, top_logprobs=2, **options)
    assert response.output_text == choice.message.content
    assert response.output[0].content[0].to_dict()["logprobs"] == choice.logprobs.to_dict()["content"]


def test_tokens_are_counted_listed_and_turned_back_into_text(pair):
    text = "Grüße\r\n😀" * CONTEXT
    tokens = [BOS, *text.encode()]
    listed = pair.http.post("/tokenize", json={"prompt": text}).json()
    assert listed == {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens, "token_strs": None}
    assert pair.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<s>" + text}
    for method in ("GET", "POST"):
        assert pair.http.request(method, "/tokens", json={"text": "Grüße"}).json() == {"ntokens": 8}
    bare = pair.http.post(
        "/tokenize", json={"prompt": "a", "add_special_tokens": False, "return_token_strs": True, "n": 2}
    )
    assert (bare.json()["tokens"], bare.json()["token_strs"]) == ([97], ["a"])


def test_readiness_needs_nodes_and_tokenizing_does_not(pair, deployment):
    assert [pair.http.request(method, "/readiness").json() for method in ("GET", "POST")] == [{"status": "ok"}] * 2
    deployment.master()
    deployment.wait_for_nodes(0)
    assert deployment.http.get("/readiness").status_code == 503
    assert deployment.http.post("/tokens", json={"text": ""}).json() == {"ntokens": 1}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/generate", {"parameters": {}}, "inputs"),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": -1}}, "parameters.max_new_tokens"),
        ("/generate", {"inputs": "a", "parameters": {"input_penalty": True}}, "input_penalty"),
        ("/generate", {"inputs": "a", "max_new_tokens": 5}, "max_new_tokens"),
        ("/generate", {"inputs": "a", "parameters": {"stop_sequences": [[-1, 5]]}}, "parameters.stop_sequences"),
        (
            "/generate",
            {"inputs": "a", "multimodal_params": {"images": [{"type": "base64", "data": ""}]}},
            "multimodal_params",
        ),
        ("/generate_stream", {"inputs": "a", "parameters": {"n": 2}}, "parameters.n"),
        ("/llm_generate", {"prompt": "a", "max_new_tokens": 0}, "max_new_tokens"),
        ("/llm_generate", {"prompt": "a", "n": 2}, "n"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "custom"}]}, "tools[0].name"),
        ("/v1/responses", {"input": "a", "reasoning": {"effort": "some"}}, "reasoning.effort"),
        ("/v1/responses", {"input": [{"type": "function_call"}]}, "input[0].name"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ("/v1/responses", {"input": "a" * CONTEXT}, "input"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_each_refuses_what_it_cannot_do_by_name(path, body, param, pair):
    reply = pair.http.post(path, json=body)
    assert_error(reply, 400, param)
    assert ("message" in reply.json()) == path.startswith("/generate")
