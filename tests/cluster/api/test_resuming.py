"""`Last-Event-ID` and background responses, on a master that lives. `faults/test_lost_masters.py` has one that dies."""

import secrets

import httpx
import openai
import pytest

from tests.support.deployment import assert_error, eventually
from tests.support.events import events_of
from tests.support.recitals import FLAT_TOOLS, TOOLS

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
ASKED = [{"role": "user", "content": "1"}]
ANTHROPIC_TOOLS = [{"name": tool["name"], "input_schema": {"type": "object"}} for tool in FLAT_TOOLS]
SCRIPTED = {
    "chat": ("/v1/chat/completions", {"messages": ASKED, "tools": TOOLS, **USAGE}),
    "messages": ("/v1/messages", {"messages": ASKED, "tools": ANTHROPIC_TOOLS, "max_tokens": 99, "stream": True}),
    "responses": ("/v1/responses", {"input": "1", "tools": FLAT_TOOLS, "stream": True}),
    "responses with logprobs": ("/v1/responses", {"input": "2", "top_logprobs": 1, "stream": True}),
    "background": ("/v1/responses", {"input": "1", "tools": FLAT_TOOLS, "stream": True, "background": True}),
}
UNSEEDED = {"max_tokens": 6, "ignore_eos": True, "temperature": 1.5, **USAGE}
SAMPLED = {
    "plain": ("/v1/completions", {"prompt": "A long prompt. " * 4, **UNSEEDED}),
    "choices": ("/v1/completions", {"prompt": ["a", "bc"], "n": 2, "echo": True, "stop": list("aeiou01"), **UNSEEDED}),
    "logprobs": ("/v1/chat/completions", {"messages": ASKED, "n": 2, "logprobs": True, **UNSEEDED}),
    "prompt logprobs": ("/v1/completions", {"prompt": "abc", "echo": True, "logprobs": 1, **UNSEEDED}),
    "LightLLM": ("/generate_stream", {"inputs": "a", "parameters": {"do_sample": True, "max_new_tokens": 4}}),
}


def by_choice(events):
    """The order among choices is not fixed."""

    def index(event):
        return choices[0]["index"] if event.data != "[DONE]" and (choices := event.json.get("choices")) else 999

    return [(event.name, event.data) for event in sorted(events, key=index)]


def assert_resumes_after_every_event(cluster, path, body):
    """Before the first token, nobody knows how much was cached. With a new salt, the first answer counts none."""
    body = body | {"cache_salt": secrets.token_hex(8)} if "inputs" not in body else body
    whole = list(events_of(cluster.http, path, body))
    assert len({event.id for event in whole} - {None}) == len(whole) > 3
    for seen, event in enumerate(whole, 1):
        rest = list(events_of(cluster.http, path, body, event.id))
        assert by_choice(rest) == by_choice(whole[seen:])
        if rest:  # and a second time
            assert by_choice(events_of(cluster.http, path, body, rest[0].id)) == by_choice(rest[1:])


@pytest.mark.parametrize("kind", SCRIPTED)
def test_a_stream_with_calls_resumes_after_any_event_with_the_same_ids_and_numbers(kind, reciting):
    assert_resumes_after_every_event(reciting, *SCRIPTED[kind])


@pytest.mark.parametrize("kind", SAMPLED)
def test_a_stream_without_a_seed_resumes_after_any_event(kind, pair):
    assert_resumes_after_every_event(pair, *SAMPLED[kind])


def test_a_resume_samples_nothing_again_that_a_node_holds(pair):
    path, body = "/v1/completions", {"prompt": "a", **UNSEEDED, "max_tokens": 200}
    whole, generated = list(events_of(pair.http, path, body)), pair.metric("tokens_generated_total")
    assert list(events_of(pair.http, path, body, whole[100].id)) == whole[101:]
    assert pair.metric("tokens_generated_total") == generated


def test_an_id_passes_for_no_other_request_and_for_no_other_tokens(pair):
    path, body = SAMPLED["plain"]
    event_id = list(events_of(pair.http, path, body))[2].id
    prefix, counts, digest, rest = event_id.split(":", 3)
    for other_body, other_id in [
        (body | {"max_tokens": 7}, event_id),
        (body | {"stream": False, "stream_options": None}, event_id),
        (body, f"{prefix}:{counts}.0:{digest}:{rest}"),
        (body, "0" + event_id[1:]),
        (body, "17"),
    ]:
        assert_error(pair.http.post(path, json=other_body, headers={"Last-Event-ID": other_id}), 400, "Last-Event-ID")
    for other_id in (f"{prefix}:{counts}:0:{rest}", f"{prefix}:99:{digest}:{rest}"):
        error, _ = events_of(pair.http, path, body, other_id)
        assert error.json["error"]["code"] == "stream_diverged"


def test_a_background_response_is_polled_streamed_again_continued_and_deleted(reciting):
    responses, request = reciting.openai.responses, {"model": reciting.model, "input": "2"}
    created = responses.create(**request, background=True)
    assert (created.status, created.background) == ("in_progress", True)
    done = eventually(lambda: (response := responses.retrieve(created.id)).status == "completed" and response)
    assert done.output_text == responses.create(**request).output_text == "Yes, it is."
    events = list(responses.retrieve(created.id, stream=True, starting_after=3))
    assert [event.sequence_number for event in events] == list(range(4, 4 + len(events)))
    assert events[-1].response == done == responses.cancel(created.id)
    assert responses.create(**request, previous_response_id=done.id).usage.input_tokens > done.usage.total_tokens
    responses.delete(done.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(done.id, stream=True)


def test_a_background_response_outlives_its_client_until_it_is_cancelled(pair):
    body = {"input": "a", "background": True, "stream": True, "ignore_eos": True}
    with httpx.Client(base_url=pair.url, trust_env=False) as client:
        response_id = next(events_of(client, "/v1/responses", body)).json["response"]["id"]
    with pair.openai.responses.retrieve(response_id, stream=True, starting_after=200) as events:
        assert next(events).sequence_number == 201
    assert_error(
        pair.http.post("/v1/responses", json={"previous_response_id": response_id}), 400, "previous_response_id"
    )
    cancelled = pair.openai.responses.cancel(response_id)
    assert (cancelled.status, bool(cancelled.output_text)) == ("cancelled", True)
    assert pair.openai.responses.retrieve(response_id) == cancelled
    pair.wait_until_clean()


def test_what_cannot_run_in_the_background_is_refused(reciting):
    assert_error(
        reciting.http.post("/v1/responses", json={"input": "2", "background": True, "store": False}), 400, "background"
    )
    endless = '{"input": "2", "background": true, "reasoning": {"x": 1e999}}'
    assert_error(reciting.http.post("/v1/responses", content=endless), 400, None)
    url = "/v1/responses/" + reciting.http.post("/v1/responses", json={"input": "2"}).json()["id"]
    assert_error(reciting.http.post(f"{url}/cancel"), 400, None)
    assert_error(reciting.http.get(f"{url}?stream=true"), 400, "stream")
    assert_error(reciting.http.get(f"{url}?stream=true&starting_after=x"), 400, "starting_after")


def test_a_background_response_that_fails_says_so(reciting):
    created = reciting.openai.responses.create(model=reciting.model, input="~", background=True)
    failed = eventually(lambda: (each := reciting.openai.responses.retrieve(created.id)).status == "failed" and each)
    assert "not finite" in failed.error.message
