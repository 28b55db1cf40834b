"""What the API takes, and how it refuses the rest."""

import json
import re

import openai
import pytest

from pd_master.api.bodies import MAX_BODY_BYTES
from tests.support.deployment import assert_error
from tests.support.models import BOS, CONTEXT, KV_BYTES_PER_TOKEN, VOCAB_SIZE, random_prompt

HELLO = [{"role": "user", "content": "Hello"}]


def chat(cluster, messages, **options):
    body = {"messages": messages, "max_tokens": 8, "seed": 7, "ignore_eos": True, "return_token_ids": True, **options}
    return cluster.http.post("/v1/chat/completions", json=body)


def chat_ids(cluster, messages, **options):
    return chat(cluster, messages, **options).json()["choices"][0]["token_ids"]


BAD_FIELDS = [
    ({"prompt": None}, "prompt"),
    *(({"prompt": prompt}, "prompt") for prompt in (5, [], [[]], [1, "a"], [1.5], [True], ["a", [1]], [[1], []], {})),
    *(({"prompt": [1, token_id]}, "prompt") for token_id in (-1, VOCAB_SIZE, 2**70)),
    *(({"stop_token_ids": [token_id]}, "stop_token_ids") for token_id in (-1, VOCAB_SIZE)),
    *(({"logit_bias": {str(token_id): 1}}, "logit_bias") for token_id in (-1, VOCAB_SIZE)),
    ({"prompt": [1] * CONTEXT}, "prompt"),
    ({"prompt": "x" * 2_000_000}, "prompt"),
    *(({"max_tokens": value}, "max_tokens") for value in (0, -1, "5", 1.5, True)),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    *(({"temperature": value}, "temperature") for value in (-0.1, "hot", 1e300)),
    ({"top_p": 1.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"seed": "x"}, "seed"),
    ({"stop": ["a", 1]}, "stop[1]"),
    ({"stop": ""}, "stop[0]"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    *(({"n": value}, "n") for value in (0, 129)),
    ({"n": 3, "best_of": 2}, "best_of"),
    ({"prompt": ["a"] * 2049}, "prompt"),
    ({"prompt": ["a"] * 1025, "n": 2}, "n"),
    ({"prompt": [1] * 30_000, "echo": True, "logprobs": 20, "n": 7}, "echo"),
    ({"prompt": ["a"] * 100, "structured_outputs": {"choice": ["a" * 200_000]}}, "prompt"),
    *(({"logprobs": value}, "logprobs") for value in (-1, 21, True)),
    *(({"logit_bias": value}, "logit_bias") for value in ({"a": 1}, {"1": 101}, {"1": "1"}, {"9" * 5000: 1}, [])),
    ({"presence_penalty": 2.5}, "presence_penalty"),
    ({"frequency_penalty": -(10**400)}, "frequency_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"min_p": 2}, "min_p"),
    ({"min_tokens": 25}, "min_tokens"),
    ({"suffix": "!"}, "suffix"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ({"guided_json": {}, "regex": "a"}, "regex"),
    ({"n_predict": -2}, "n_predict"),
    ({"use_beam_search": True}, "use_beam_search"),
]


@pytest.mark.parametrize("stream", [True, False])
def test_a_bad_field_gets_400_with_its_name_and_disturbs_nobody(stream, pair, neighbour):
    for fields, param in BAD_FIELDS:
        assert_error(pair.post(**{"prompt": "Hi", "stream": stream, **fields}), 400, param)
    assert_error(pair.post("Hi", model="another", stream=stream), 404, "model")


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ("Hello", "messages"),
        ([None], "messages[0]"),
        ([{"role": "wizard", "content": "Hi"}], "messages[0].role"),
        ([*HELLO, {"role": "user"}], "messages[1].content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], "messages[0].content"),
        ([{"role": "user", "content": "x" * CONTEXT}], "messages"),
        ([{"role": "assistant", "tool_calls": [None]}], "messages[0].tool_calls[0]"),
        (HELLO * 10_001, "messages"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_message_gets_400_with_its_place(messages, param, pair):
    assert_error(chat(pair, messages), 400, param)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"temperature": NaN}', b"[" * 10000], ids=len
)
def test_a_body_that_is_no_json_object_gets_400(body, pair):
    assert_error(pair.http.post("/v1/completions", content=body), 400, None)


def test_unknown_routes_and_methods_get_errors_in_the_same_shape(pair):
    assert_error(pair.http.get("/v1/nothing"), 404, None)
    assert_error(pair.http.get("/v1/completions"), 405, None)


def test_the_official_client_sees_the_model_and_typed_errors(pair):
    assert [model.id for model in pair.openai.models.list()] == [pair.model]
    assert pair.openai.models.retrieve(pair.model).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError):
        pair.openai.chat.completions.create(model="another", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        pair.openai.completions.create(model=pair.model, prompt=[1] * CONTEXT, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_an_output_limit_beyond_the_context_means_as_much_as_fits(scripted):
    room = 3
    prompt = [ord("x")] * (scripted.openai.models.retrieve(scripted.model).max_model_len - room)
    (choice,), usage = scripted.choices(prompt, max_tokens=10**30)
    assert (choice["finish_reason"], usage["completion_tokens"]) == ("length", room)


@pytest.mark.slow
def test_a_prompt_of_the_whole_context_is_served_and_an_oversized_body_gets_413(pair, neighbour):
    before = pair.metric("kv_transfer_bytes_total")
    (choice,), usage = pair.choices(random_prompt(CONTEXT - 2), max_tokens=2, echo=True, logprobs=20)
    assert usage["total_tokens"] == len(choice["logprobs"]["top_logprobs"]) == CONTEXT
    assert pair.metric("kv_transfer_bytes_total") - before >= (CONTEXT - 2) * KV_BYTES_PER_TOKEN
    assert_error(pair.post("x" * MAX_BODY_BYTES), 413, None)
    assert_error(pair.post("Hi", unknown=[[]] * 200_000), 413, None)
    assert_error(pair.post([1] * 1_100_000), 413, None)
    assert_error(pair.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(17))), 413, None)


def test_texts_ids_and_lists_of_either_are_the_same_prompts_in_order(pair):
    texts = ["Grüße", "a longer one\r\n\x00\u2028😀", ""]
    id_lists = [[BOS, *text.encode()] for text in texts]
    expected = [pair.complete(text).token_ids for text in texts]
    assert [pair.complete(token_ids).token_ids for token_ids in id_lists] == expected
    for prompts in (texts, id_lists):
        reply = pair.openai.completions.create(
            model=pair.model,
            prompt=prompts,
            seed=7,
            max_tokens=24,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(expected))
    assert pair.complete("Grüße", add_special_tokens=False) == pair.complete(id_lists[0][1:])


def test_for_every_role_one_part_is_the_same_as_a_text(pair):
    for role in ("system", "developer", "user", "assistant", "tool"):
        replies = [
            pair.http.post("/tokenize", json={"messages": [{"role": role, "content": content}]}).json()["tokens"]
            for content in ("Hi", [{"type": "text", "text": "Hi"}])
        ]
        assert replies[0] == replies[1]
        assert b"Hi" in bytes(replies[0][1:])


def test_chat_goes_through_the_template_with_one_bos(pair):
    expected = pair.complete([BOS, *b"<system>A<user>B\nC"], max_tokens=8).token_ids
    parts = [{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]
    for role, content in (("system", "B\nC"), ("developer", parts)):
        assert chat_ids(pair, [{"role": role, "content": "A"}, {"role": "user", "content": content}]) == expected


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/responses", {"input": "Hello"}),
        ("/llm_generate", {"prompt": "Hello"}),
    ],
)
def test_a_null_in_any_field_is_the_same_as_leaving_it_out(path, body, pair):
    def answer(**fields):
        reply = pair.http.post(path, json={**fields, **body, "seed": 7, "stop_token_ids": list(range(0, 256, 8))})
        assert reply.status_code == 200, reply.text
        return re.sub(r'"(id|created|created_at)":[^,]+', "", reply.text)

    described = pair.http.get("/openapi.json").json()["paths"][path]["post"]["requestBody"]
    fields = described["content"]["application/json"]["schema"]["properties"]
    assert len(fields) > 15
    assert {answer(**{name: None}) for name in [*fields, "suffix", "user"]} == {answer()}


def test_neutral_values_unknown_fields_and_whole_floats_change_nothing(pair):
    neutral = {"n": 1.0, "presence_penalty": 0.0, "logprobs": False, "top_k": -1, "stop": [], "user": "me", "x": [{}]}
    neutral |= {"tools": [], "tool_choice": "auto", "logit_bias": {}, "echo": False, "max_tokens": 8.0}
    assert chat_ids(pair, HELLO, **neutral, seed=7 - 2**64) == chat_ids(pair, HELLO)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_a_body_as_an_editor_saves_it_and_curl_sends_it(encoding, content_type, pair):
    messages = [{"role": "user", "content": "Grüße 😀"}]
    body = {"messages": messages, "max_tokens": 8, "seed": 7, "ignore_eos": True, "return_token_ids": True}
    data = (json.dumps(body, ensure_ascii=False, indent=2) + "\n").replace("\n", "\r\n").encode(encoding)
    reply = pair.http.post(
        "/v1/chat/completions", content=data, headers=content_type and {"content-type": content_type}
    )
    assert reply.json()["choices"][0]["token_ids"] == chat_ids(pair, messages)


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 5e-324},
        {"temperature": 1e6, "top_p": 5e-324},
        {"top_k": 10**30, "seed": -(10**40), "min_p": 1},
        {"repetition_penalty": 1.7e308, "temperature": 1e-5},
        {"repetition_penalty": 5e-324, "temperature": 1e-5, "top_p": 0.5},
        {"logit_bias": dict.fromkeys(map(str, range(VOCAB_SIZE)), -100)},
        {"stop_token_ids": list(range(VOCAB_SIZE)), "min_tokens": 8},
    ],
    ids=lambda fields: repr(fields)[:50],
)
def test_extreme_but_legal_numbers_get_an_answer(extreme, pair):
    assert chat_ids(pair, HELLO, logprobs=True, top_logprobs=20, **extreme)


def test_the_names_that_transformers_uses_work_too(pair):
    theirs = {"do_sample": False, "max_tokens": None, "max_new_tokens": 5}
    assert pair.complete("Hello", **theirs) == pair.complete("Hello", temperature=0, max_tokens=5)


def test_the_length_limit_is_max_completion_tokens_then_max_tokens_then_the_routes_default(pair):
    assert len(chat_ids(pair, HELLO, max_completion_tokens=3)) == 3
    assert len(pair.complete("Hello", max_tokens=None).token_ids) == 16
    unlimited = chat(pair, HELLO, max_tokens=None, ignore_eos=False).json()
    assert unlimited["choices"][0]["finish_reason"] == "stop"
    assert unlimited["usage"]["completion_tokens"] > 16
