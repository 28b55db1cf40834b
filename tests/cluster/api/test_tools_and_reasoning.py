import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.deployment import assert_error
from tests.support.recitals import CITY, FLAT_TOOLS, HURRY, RECITALS, TOOLS, TWO_CALLS


def ask(reciting, cue, **options):
    """Returns the content, reasoning, tool calls and finish reason, on which a full reply and a stream must agree."""
    request = {"model": reciting.model, "messages": [{"role": "user", "content": cue}], "seed": 1, "max_tokens": 400}
    state = ChatCompletionStreamState()
    for chunk in reciting.openai.chat.completions.create(**request | options, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices
    (whole,) = reciting.openai.chat.completions.create(**request | options).choices
    views = []
    for choice in (streamed, whole):
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        called = [(call.function.name, call.function.arguments) for call in calls]
        views.append((message.content or "", getattr(message, "reasoning_content", ""), called, choice.finish_reason))
    assert views[0] == views[1]
    assert [call.index for call in streamed.message.tool_calls or []] == list(range(len(views[0][2])))
    return views[0]


def test_two_calls_come_whole_and_streamed_just_as_they_were_written(reciting):
    assert ask(reciting, "1", tools=TOOLS) == ("Let me look.", "", TWO_CALLS, "tool_calls")


def test_a_call_that_max_tokens_cuts_is_content_in_a_whole_reply(reciting):
    request = {"model": reciting.model, "messages": [{"role": "user", "content": "1"}], "tools": TOOLS}
    for max_tokens in range(1, len(RECITALS["1"]) + 1):
        (choice,) = reciting.openai.chat.completions.create(**request, max_tokens=max_tokens).choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert (calls, choice.finish_reason) == (TWO_CALLS[: (max_tokens >= 6) + (max_tokens >= 11)], "length")
        if not calls:
            assert choice.message.content == "".join(RECITALS["1"][:max_tokens])


def test_arguments_are_streamed_as_they_are_written(reciting):
    request = {"model": reciting.model, "tools": TOOLS, "messages": [{"role": "user", "content": "1"}], "max_tokens": 7}
    chunks = reciting.openai.chat.completions.create(**request, stream=True)
    parts = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [(bool(part.id), part.function.name, part.function.arguments) for part in parts] == [
        (True, "weather", '{"city": "Zü'),
        (False, None, 'rich </tool_call>"}'),
        (False, None, ""),
    ]
    request = {"model": reciting.model, "tools": FLAT_TOOLS, "input": "1", "max_output_tokens": 5}
    cut = list(reciting.openai.responses.create(**request, stream=True))[-1].response.output[-1]
    assert (cut.status, cut.arguments) == ("incomplete", '{"city": "Zü')


def test_allowed_tools_keeps_the_model_to_some_of_those_that_it_sees(reciting):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    options = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}, "logit_bias": HURRY}
    content, _, calls, _ = ask(reciting, "1", parallel_tool_calls=False, **options)
    assert (content, [name for name, _ in calls]) == ("Let me look.", ["clock"])


def test_without_parallel_calls_the_first_ends_the_answer(reciting):
    assert ask(reciting, "1", tools=TOOLS, parallel_tool_calls=False) == (
        "Let me look.",
        "",
        TWO_CALLS[:1],
        "tool_calls",
    )


def test_what_is_no_call_to_an_offered_tool_stays_text(reciting):
    assert ask(reciting, "4", tools=TOOLS) == ("".join(RECITALS["4"]), "", [], "stop")
    assert ask(reciting, "1", tools=TOOLS, tool_choice="none")[2:] == ask(reciting, "1")[2:] == ([], "stop")


def test_reasoning_is_set_apart_whether_the_answer_or_the_prompt_opens_it(reciting):
    assert ask(reciting, "2") == ("Yes, it is.", "Is it so?\n", [], "stop")
    assert ask(reciting, "2", max_tokens=4) == ("", "Is it so?\n</th", [], "length")
    opened = {"chat_template_kwargs": {"ending": "<think>", "field": 1, "turns": 2}}
    assert ask(reciting, "x", extra_body=opened) == ask(reciting, "2")
    assert reciting.complete("2", ignore_eos=False).text == "".join(RECITALS["2"][1:])


@pytest.mark.parametrize(("ending", "reasoning"), [("2", "Is it so?\n"), ("<think>", "Is it so?\n"), ("</think>", "")])
def test_a_grammar_leaves_room_for_reasoning_unless_the_prompt_has_closed_it(ending, reasoning, reciting):
    options = {"chat_template_kwargs": {"ending": ending}, "structured_outputs": {"choice": ["no"]}}
    assert ask(reciting, "x", extra_body=options) == ("no", reasoning, [], "stop")


@pytest.mark.parametrize("constraint", [None, {"choice": ["Yes, it is."]}])
def test_a_final_message_that_leaves_its_reasoning_open_goes_on_with_it(constraint, reciting):
    def continued(begun, question="Why?"):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": begun}]
        options = {"continue_final_message": True, "structured_outputs": constraint}
        return ask(reciting, "", messages=messages, extra_body=options)[:2]

    assert continued("<think>\nSee 5") == ("Yes, it is.", "\n\nIs it so?\n")
    assert continued("<think>\nSo.</think>See 5")[1] == continued("See 5", question="<think>")[1] == ""


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("which", ["reciting", "pair"])
def test_required_and_named_calls_are_enforced_on_a_model_that_would_make_none(which, seed, request):
    server, options = request.getfixturevalue(which), {"tools": TOOLS, "seed": seed, "logit_bias": HURRY}
    options["extra_body"] = {"chat_template_kwargs": {"ending": "</think>"}}
    for choice, names in (
        ("required", {"weather", "clock"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
    ):
        content, _, calls, reason = ask(server, "x", tool_choice=choice, **options)
        assert (content, reason) == ("", "tool_calls")
        assert len(calls) == 1 or choice == "required"
        for name, arguments in calls:
            assert name in names
            jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(reciting):
    number = {"type": "object", "properties": {"city": {"enum": [1, 2]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": number}}]
    content, _, ((_, arguments),), _ = ask(reciting, "1", tools=tools, parallel_tool_calls=False)
    assert content == "Let me look."
    jsonschema.validate(json.loads(arguments), number)
    assert ask(reciting, "x", tools=tools, max_tokens=3) == ("...", "", [], "length")


def test_the_official_clients_own_reply_can_be_sent_back_with_the_results(reciting):
    messages = [{"role": "user", "content": "3"}]
    reply = reciting.openai.chat.completions.create(model=reciting.model, messages=messages, tools=TOOLS)
    (call,) = reply.choices[0].message.tool_calls
    messages += [
        reply.choices[0].message.model_dump() | {"content": None},
        {"role": "tool", "tool_call_id": call.id, "content": "noon"},
    ]
    tokens = reciting.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = reciting.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.startswith("<system>")
    for text in ("Today's", '"maxLength": 30', '<assistant><tool_call>\n{"name": "clock", "arguments": {}}', "noon"):
        assert text in prompt
    again = reciting.openai.chat.completions.create(model=reciting.model, messages=messages, tools=TOOLS, max_tokens=1)
    assert again.usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nobody"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "f", "parameters": {"not": {}}, "strict": True}}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "null"}}}], "tool_choice": "required"}, "tools"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"self": 1}}, "chat_template_kwargs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_tools_and_templates_that_cannot_work_get_400(fields, param, reciting):
    body = {"messages": [{"role": "user", "content": "1"}], **fields}
    assert_error(reciting.http.post("/v1/chat/completions", json=body), 400, param)
