"""What the API takes, and how it refuses the rest."""

import json
import threading

import openai
import pytest

from pd_master.api.bodies import MAX_BODY_BYTES
from tests.support.deployment import eventually
from tests.support.models import BOS, CONTEXT, KV_BYTES_PER_TOKEN, VOCAB_SIZE, random_prompt

HELLO = [{"role": "user", "content": "Hello"}]


def chat(cluster, messages, **options):
    body = {"messages": messages, "max_tokens": 8, "seed": 7, "ignore_eos": True, "return_token_ids": True, **options}
    return cluster.http.post("/v1/chat/completions", json=body)


def chat_ids(cluster, messages, **options):
    return chat(cluster, messages, **options).json()["choices"][0]["token_ids"]


def assert_error(reply, status, param):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert error["code"]
    assert (param or "") in error["message"]


@pytest.fixture
def neighbour(pair):
    """A stream that runs throughout the test, and must be none the worse for it."""
    before = pair.metrics()

    def tokens_sent():
        return pair.metric("inter_token_latency_seconds_count")

    def listen():
        """One stream after another, should the test outlast any."""
        while not done.is_set():
            for chunk in pair.chunks("Hello", max_tokens=2000):
                assert "error" not in chunk

    done = threading.Event()
    listener = pair.background.submit(listen)
    try:
        eventually(lambda: tokens_sent() > before.sum("inter_token_latency_seconds_count"))
        yield
    finally:
        done.set()
    listener.result()
    assert pair.metric("failovers_total") == before.sum("failovers_total")
    pair.wait_until_clean()


BAD_FIELDS = [
    ({"prompt": None}, "prompt"),
    *(({"prompt": prompt}, "prompt") for prompt in (5, [], [[]], [1, "a"], [1.5], [True], ["a", [1]], [[1], []], {})),
    *(({"prompt": [1, token_id]}, "prompt") for token_id in (-1, VOCAB_SIZE, 2**70)),
    *(({"stop_token_ids": [token_id]}, "stop_token_ids") for token_id in (-1, VOCAB_SIZE)),
    *(({"logit_bias": {str(token_id): 1}}, "logit_bias") for token_id in (-1, VOCAB_SIZE)),
    ({"prompt": [1] * CONTEXT}, "prompt"),
    ({"prompt": "x" * 2_000_000}, "prompt"),
    *(({"max_tokens": value}, "max_tokens") for value in (0, -1, "5", 1.5, True, CONTEXT, 10**30)),
    ({"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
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
    ({"guided_json": {}}, "guided_json"),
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
        pair.openai.chat.completions.create(model=pair.model, messages=HELLO, max_tokens=CONTEXT, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "max_tokens")


def test_a_prompt_of_the_whole_context_is_served_and_an_oversized_body_gets_413(pair, neighbour):
    before = pair.metric("kv_transfer_bytes_total")
    assert pair.complete(random_prompt(CONTEXT - 2), max_tokens=2).usage["total_tokens"] == CONTEXT
    assert pair.metric("kv_transfer_bytes_total") - before >= (CONTEXT - 2) * KV_BYTES_PER_TOKEN
    assert_error(pair.post("x" * MAX_BODY_BYTES), 413, None)
    assert_error(pair.post("Hi", unknown=[[]] * 200_000), 413, None)
    assert_error(pair.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(17))), 413, None)


def test_text_ids_and_lists_of_one_are_the_same_prompt(pair):
    token_ids = [BOS, *"Grüße".encode()]
    expected = pair.complete("Grüße")
    assert [pair.complete(prompt) for prompt in (["Grüße"], token_ids, [token_ids])] == [expected] * 3


def test_chat_goes_through_the_template_with_one_bos(pair):
    expected = pair.complete([BOS, *b"<system>A<user>B\nC"], max_tokens=8).token_ids
    parts = [{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]
    for role, content in (("system", "B\nC"), ("developer", parts)):
        assert chat_ids(pair, [{"role": role, "content": "A"}, {"role": "user", "content": content}]) == expected


def test_nulls_neutral_values_unknown_fields_and_a_byte_order_mark_change_nothing(pair):
    nulls = dict.fromkeys(["model", "temperature", "top_p", "top_k", "stop", "stream", "stream_options", "n", "tools"])
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "top_k": -1, "stop": [], "user": "me"}
    expected = chat_ids(pair, HELLO)
    assert chat_ids(pair, HELLO, **nulls) == chat_ids(pair, HELLO, **neutral) == expected

    body = {"messages": HELLO, "max_tokens": 8, "seed": 7 - 2**64, "ignore_eos": True, "return_token_ids": True}
    reply = pair.http.post("/v1/chat/completions", content=json.dumps(body).encode("utf-8-sig"))
    assert reply.json()["choices"][0]["token_ids"] == expected


def test_the_length_limit_is_max_completion_tokens_then_max_tokens_then_the_routes_default(pair):
    assert len(chat_ids(pair, HELLO, max_completion_tokens=3)) == 3
    assert len(pair.complete("Hello", max_tokens=None).token_ids) == 16
    unlimited = chat(pair, HELLO, max_tokens=None, ignore_eos=False).json()
    assert unlimited["choices"][0]["finish_reason"] == "stop"
    assert unlimited["usage"]["completion_tokens"] > 16
