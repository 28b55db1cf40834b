import stat

import openai
import pytest

from tests.support.deployment import Deployment, assert_error
from tests.support.recitals import FLAT_TOOLS, RECITALS, TOOLS, TWO_CALLS


def respond(reciting, **request):
    with reciting.openai.responses.stream(model=reciting.model, **request) as stream:
        events = list(stream)
    streamed, whole = events[-1].response, reciting.openai.responses.create(model=reciting.model, **request)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert streamed.usage.input_tokens_details.cached_tokens <= whole.usage.input_tokens_details.cached_tokens
    streamed.usage.input_tokens_details = whole.usage.input_tokens_details
    assert (streamed.status, streamed.usage) == (whole.status, whole.usage)
    assert [item.type for item in streamed.output] == [item.type for item in whole.output]
    openai.types.responses.Response.model_validate(whole.to_dict())
    return whole


def test_a_response_has_an_item_for_its_reasoning_its_text_and_each_call(reciting):
    reasoning, message = (response := respond(reciting, input="2")).output
    assert (reasoning.content[0].text, message.content[0].text) == ("Is it so?\n", "Yes, it is.")
    assert (response.status, response.usage.output_tokens) == ("completed", len(RECITALS["2"]) + 1)

    message, *calls = respond(reciting, input="1", tools=FLAT_TOOLS).output
    assert (message.content[0].text, [(call.name, call.arguments) for call in calls]) == ("Let me look.", TWO_CALLS)

    cut = respond(reciting, input="x", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "..")


def test_a_responses_output_sent_back_is_the_same_prompt_as_in_chat(reciting):
    first = respond(reciting, input="1", tools=FLAT_TOOLS)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[1:]]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "1"}]}, *first.output, *results]
    second = respond(reciting, instructions="Be brief.", input=items, tools=FLAT_TOOLS, max_output_tokens=1)

    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in TWO_CALLS]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "1"},
        {"role": "assistant", "content": "Let me look.", "tool_calls": calls},
        *[{"role": "tool", "content": "ok"}] * 2,
    ]
    counted = reciting.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["count"]
    assert second.usage.input_tokens == counted


def test_a_response_that_fails_half_way_makes_the_official_client_raise(reciting):
    with pytest.raises(openai.APIError, match="not finite"):
        list(reciting.openai.responses.create(model=reciting.model, input="~", stream=True))


def prompt_tokens(reciting, **request):
    return reciting.openai.responses.create(model=reciting.model, max_output_tokens=1, **request).usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_stands_for_its_conversation_until_it_is_deleted(stream, reciting):
    responses, model = reciting.openai.responses, reciting.model
    first = responses.create(model=model, input="1", tools=FLAT_TOOLS, instructions="Not inherited.", stream=stream)
    first = list(first)[-1].response if stream else first
    assert responses.retrieve(first.id).to_dict() == first.to_dict()
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "2"} for call in first.output[1:]]
    second = responses.create(model=model, previous_response_id=first.id, input=results, max_output_tokens=2)
    spelled = [{"role": "user", "content": "1"}, *first.output, *results]
    referred = [spelled[0], *({"type": "item_reference", "id": item.id} for item in first.output), *results]
    assert (
        second.usage.input_tokens == prompt_tokens(reciting, input=spelled) == prompt_tokens(reciting, input=referred)
    )
    listed = responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.type for item in listed] == ["message"] * 2 + ["function_call"] * 2 + ["function_call_output"] * 2

    responses.delete(first.id)
    for gone in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)
    for body, param in ({"previous_response_id": first.id}, "previous_response_id"), ({"input": referred}, "input"):
        assert_error(reciting.http.post("/v1/responses", json={"input": "a", **body}), 400, param)
    whole = [*spelled, *second.output, {"role": "user", "content": "x"}]
    assert prompt_tokens(reciting, previous_response_id=second.id, input="x") == prompt_tokens(reciting, input=whole)


def test_a_response_is_not_stored_if_the_client_says_so(reciting):
    response = reciting.openai.responses.create(model=reciting.model, input="2", store=False)
    assert reciting.http.get(f"/v1/responses/{response.id}").status_code == 404


def test_a_custom_tool_in_a_namespace_is_called_with_free_text_and_hosted_tools_are_left_out(reciting):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [{"type": "namespace", "name": "files", "description": "Files", "tools": [patch]}]
    (call,) = (first := respond(reciting, input="6", tools=[*tools, {"type": "web_search"}])).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "a\nb")
    assert first.usage.input_tokens == prompt_tokens(reciting, input="6", tools=tools)

    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    items = [searched, call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}]
    as_function = {"function": {"name": "files__patch", "arguments": {"input": "a\nb"}}}
    messages = [{"role": "assistant", "tool_calls": [as_function]}, {"role": "tool", "content": "ok"}]
    assert (
        prompt_tokens(reciting, input=items)
        == reciting.http.post("/tokenize", json={"messages": messages}).json()["count"]
    )


@pytest.mark.slow
def test_responses_in_a_folder_outlive_their_master(tiny_model, tmp_path):
    flag = f"--response-store={tmp_path / 'store'}"
    with Deployment(tiny_model, tmp_path) as cluster:
        master = cluster.master(flag)
        cluster.node("unified")
        cluster.wait_for_nodes(1)
        response = cluster.openai.responses.create(model=cluster.model, input="Hi", max_output_tokens=3)
        master.kill()
        master.wait()
        cluster.master(flag)
        cluster.wait_for_nodes(1)
        assert cluster.openai.responses.retrieve(response.id) == response
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "store").iterdir()] == [0o600]


def test_a_stored_conversation_is_held_to_the_limits_of_a_body(reciting):
    def post(given, **fields):
        return reciting.http.post("/v1/responses", json={"input": given, "max_output_tokens": 1, **fields})

    unread = [{"type": "web_search_call", "found": "x" * (9 << 20)}, {"role": "user", "content": "2"}]
    first = post(unread).json()["id"]
    assert post("", previous_response_id=first).status_code == 200
    assert post(unread, previous_response_id=first).status_code == 413
    endless = reciting.http.post("/v1/responses", content='{"input": [{"role": "user", "content": "2", "z": 1e999}]}')
    assert_error(endless, 400, None)
