"""Anthropic's API, on the wire. `tests/interop` has its own client."""

import json

import pytest

from tests.support.events import parse_events
from tests.support.recitals import CITY, HURRY, RECITALS, TOOLS

OWN_TOOLS = [{"name": "weather", "description": "Today's", "input_schema": CITY}, {"name": "clock"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def says(content, role="user"):
    return {"role": role, "content": content}


def folded(text):
    """Builds the message from its events, as Anthropic's documentation says to."""
    events = [(f"event: {event.name}", event.json) for event in parse_events(text.split("\n"))]
    assert all(name == f"event: {event['type']}" for name, event in events)
    first, *middle, ending, last = (event for _, event in events)
    assert [each["type"] for each in (first, ending, last)] == ["message_start", "message_delta", "message_stop"]
    blocks, is_open = [], False
    for event in middle:
        assert is_open == (event["type"] != "content_block_start")
        blocks += [event["content_block"]] if not is_open else []
        assert event["index"] == len(blocks) - 1
        for name, value in event.get("delta", {}).items() - {("type", event.get("delta", {}).get("type"))}:
            blocks[-1][name] = blocks[-1].get(name, "") + value
        if not (is_open := event["type"] != "content_block_stop") and "partial_json" in blocks[-1]:
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    assert not is_open
    return first["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def ask(reciting, cue, **options):
    body = {"model": reciting.model, "max_tokens": 400, "messages": [says(cue)], "seed": 1} | options
    whole = reciting.http.post("/v1/messages?beta=true", json=body).raise_for_status().json()
    streamed = folded(reciting.http.post("/v1/messages", json=body | {"stream": True}).text)
    for message in (whole, streamed):
        ids = [message.pop("id"), *(block.pop("id") for block in message["content"] if block["type"] == "tool_use")]
        assert len(set(ids)) == len(ids)
        message["usage"]["input_tokens"] += message["usage"].pop("cache_read_input_tokens")
    assert whole == streamed
    return whole


def test_text_and_calls_are_blocks(reciting):
    message = ask(reciting, "1", tools=[*OWN_TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    assert message["content"] == [
        {"type": "text", "text": "Let me look."},
        {"type": "tool_use", "name": "weather", "input": {"city": "Zürich </tool_call>"}},
        {"type": "tool_use", "name": "clock", "input": {"offset": 1.5}},
    ]
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("tool_use", len(RECITALS["1"]) + 1)
    choice = {"type": "tool", "name": "weather"}
    forced = ask(
        reciting,
        "x",
        tools=OWN_TOOLS,
        tool_choice=choice,
        logit_bias=HURRY,
        chat_template_kwargs={"ending": "</think>"},
    )
    assert [block["name"] for block in forced["content"]] == ["weather"]


def test_thinking_is_shown_only_to_a_client_that_asks_for_it(reciting):
    thought, answer = ask(reciting, "2", thinking=THINKING)["content"]
    assert (thought["thinking"], bool(thought["signature"]), answer["text"]) == ("Is it so?\n", True, "Yes, it is.")
    assert ask(reciting, "2")["content"] == [answer]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, ("end_turn", None)),
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"stop_sequences": ["is.", ", it"]}, ("stop_sequence", ", it")),
    ],
)
def test_the_stop_reason_says_what_ended_the_answer(options, ending, reciting):
    message = ask(reciting, "2", **options)
    assert (message["stop_reason"], message["stop_sequence"]) == ending


def test_a_last_message_of_the_assistants_is_continued(reciting):
    message = ask(reciting, "", messages=[says("Why?"), says("See 3", "assistant")], max_tokens=1)
    assert message["content"] == [{"type": "text", "text": "Hm."}]


def test_a_conversation_is_the_same_prompt_as_in_chat_whatever_its_billing_line(reciting):
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "Cold"}]}
    result["is_error"] = True
    said = [{"type": "thinking", "thinking": "So.", "signature": "x"}, {"type": "text", "text": "See."}, call]
    messages = [says("Q"), says(said, "assistant"), says([result, {"type": "text", "text": "And?"}])]
    chat = [
        *(says("Be brief.", "system"), says("Q")),
        says("See.", "assistant") | {"tool_calls": [{"function": {"name": "weather", "arguments": call["input"]}}]},
        *(says("Error:\nCold", "tool"), says("And?")),
    ]
    count = reciting.openai.chat.completions.create(
        model=reciting.model, messages=chat, tools=TOOLS[:1], max_tokens=1
    ).usage.prompt_tokens
    for number in range(2):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={number};"}
        system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        body = {"system": system, "messages": messages, "tools": OWN_TOOLS[:1], "max_tokens": 1}
        usage = reciting.http.post("/v1/messages", json=body).json()["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
        assert usage["input_tokens"] <= 32  # a page
        assert reciting.http.post("/v1/messages/count_tokens", json=body).json() == {"input_tokens": count}


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "claude"}, 404, "not_found_error", "model"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": [says("a", "tool")]}, 400, "invalid_request_error", "messages[0]"),
        ({"messages": [says([PDF])]}, 400, "invalid_request_error", "PDF"),
        ({"messages": [says([PICTURE])]}, 400, "invalid_request_error", "messages[0].content"),
        ({"system": [PICTURE]}, 400, "invalid_request_error", "system"),
        ({"tool_choice": {"type": "any"}}, 400, "invalid_request_error", "tool_choice"),
        ({"messages": [says("x" * 2_000_000)]}, 400, "invalid_request_error", "prompt is too long"),
    ],
    ids=range(8),
)
def test_an_error_has_anthropics_shape(path, fields, status, kind, words, reciting):
    reply = reciting.http.post(path, json={"messages": [says("a")], "max_tokens": 1} | fields)
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)
    assert words in reply.json()["error"]["message"]


def test_a_failure_half_way_is_the_streams_last_event(reciting):
    text = reciting.http.post("/v1/messages", json={"messages": [says("~")], "stream": True}).text
    name, data = text.strip().split("\n")[-2:]
    assert (name, json.loads(data[6:])["error"]["type"]) == ("event: error", "api_error")
