"""A conversation reaches the prompt whole, whatever its template refuses or drops."""

import pytest

from pd_master.chat.conversation import Conversation
from pd_master.chat.reply_format import HERMES
from pd_master.chat.tools import ToolSet
from tests.support.chat_formats import (
    JSON,
    NAME,
    QUESTION,
    SOURCES,
    TAGS,
    Chat,
    assistant,
    each_call,
    function,
    parse,
    template_source,
)

TOOLS = [function("count", {"type": "object"})]
CALLS = [("count", {"n": 3})] * 2


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def render(source, turns, tools=TOOLS, more_tokens=(), **options):
    conversation = Conversation(turns, ToolSet(tools), add_generation_prompt=False, **options)
    return conversation.render(Chat(source, more_tokens).template)


RESULTS = [says("tool", f"R{n}", tool_call_id=f"call{n:05}") for n in range(2)]
DESCRIBED = ToolSet(TOOLS).describe(HERMES)
AS_JSON = '<tool_call>\n{"name": "count", "arguments": {"n": 3}}\n</tool_call>'
AS_TEXT = f"<|assistant|>{AS_JSON}\n{AS_JSON}</s>"
RESULTS_AS_TEXT = "<|user|><tool_response>\nR0\n</tool_response>\n<tool_response>\nR1\n</tool_response>"
NO_TOOL_ROLE, NO_SYSTEM_ROLE = refusing("m.role == 'tool'"), refusing("m.role == 'system'")
BEFORE = "messages[loop.index0 - 1].role"


@pytest.mark.parametrize(
    ("source", "tokens", "prompt"),
    [
        (
            template_source(listing="", guard=NO_TOOL_ROLE),
            [],
            f"<|system|>{DESCRIBED}<|user|>Q{AS_TEXT}{RESULTS_AS_TEXT}",
        ),
        (
            template_source(listing="", guard=NO_TOOL_ROLE + NO_SYSTEM_ROLE),
            [],
            f"<|user|>{DESCRIBED}\n\nQ{AS_TEXT}{RESULTS_AS_TEXT}",
        ),
        (template_source(), [], f"[has count]<|user|>Q{AS_TEXT}<|tool|>R0<|tool|>R1"),
        (
            template_source(),
            ["<|tool_call_start|>"],
            "[has count]<|user|>Q<|assistant|><|tool_call_start|>[count(n=3), count(n=3)]<|tool_call_end|></s>"
            "<|tool|>R0<|tool|>R1",
        ),
        (
            template_source("{{ m.content }}" + each_call(NAME + "!{{ c.function.arguments | list }}")),
            [],
            f"<|system|>{DESCRIBED}<|user|>Q{AS_TEXT}{RESULTS_AS_TEXT}",
        ),
        (
            SOURCES["name in the id"],
            [],
            "[has count]<|user|>Q<|assistant|><|calls|>"
            + "".join(f'<|call|>functions.count:{n}<|args|>{{"n": 3}}<|done|>' for n in range(2))
            + "</s><|tool|>R0<|tool|>R1",
        ),
        (
            SOURCES["bare json"],
            [],
            "[has count]<|user|>Q"
            + "".join(f'<|assistant|>{{"name": "count", "parameters": {{"n": 3}}}}</s><|tool|>R{n}' for n in range(2)),
        ),
        (
            template_source("{{ m.content }}" + each_call("<do>" + NAME + "{{ ' ' + c.function.arguments }}")),
            [],
            "[has count]<|user|>Q<|assistant|>" + '<do>count {"n": 3}' * 2 + "</s><|tool|>R0<|tool|>R1",
        ),
    ],
    ids=[
        *("ignores tools", "has no system turn", "only lists tools", "has a token for calls", "cannot be read back"),
        *("writes only ids", "writes one call", "takes arguments as text"),
    ],
)
def test_tools_calls_and_results_reach_the_prompt_in_one_format(source, tokens, prompt):
    assert render(source, [QUESTION, assistant(calls=CALLS), *RESULTS], more_tokens=tokens) == prompt


def test_a_template_that_writes_calls_but_lists_no_tools_is_told_of_them_in_its_own_format():
    prompt = render(
        template_source("{{ m.content }}" + each_call(f"<do>{NAME} {JSON}"), listing=""), [says("system", "S")]
    )
    assert prompt.startswith("<|system|>S\n\nYou can call")
    assert prompt.endswith('<do>the function\'s name {"an argument": "its value"}')


AGENT = [
    *(says("system", "S1"), says("system", "S2"), says("user", "U1"), says("user", "U2")),
    *(assistant("A1", calls=CALLS[:1]), RESULTS[0], says("user", "U3"), assistant("A2"), says("system", "S3")),
    says("user", "U4"),
]
CALLING = "{{ m.content }}" + each_call(f"<do>{NAME} {JSON}")


@pytest.mark.parametrize(
    ("guard", "turns"),
    [
        ("", "system S1|system S2|user U1|user U2|@|user U3|assistant A2|system S3|user U4"),
        (
            refusing("m.role == 'system' and not loop.first"),
            "system S1\n\nS2|user U1\n\nU2|@|user U3|assistant A2|user S3\n\nU4",
        ),
        (NO_SYSTEM_ROLE, "user S1\n\nS2\n\nU1\n\nU2|@|user U3|assistant A2|user S3\n\nU4"),
        (
            refusing(f"m.role == 'user' and not loop.first and {BEFORE} in ('user', 'tool')"),
            "system S1|system S2|user U1\n\nU2|@|assistant ...|user U3|assistant A2|system S3|user U4",
        ),
    ],
    ids=["takes all", "one system turn", "no system turn", "roles alternate"],
)
def test_an_agents_conversation_is_changed_only_as_far_as_its_template_needs(guard, turns):
    turns = turns.replace("@", 'assistant A1<do>count {"n": 3}|tool R0').split("|")
    expected = "".join(
        f"<|{role}|>{text}" + "</s>" * (role == "assistant") for role, text in (t.split(" ", 1) for t in turns)
    )
    assert render(template_source(CALLING, guard=guard), AGENT) == "[has count]" + expected


def test_long_ids_are_shortened_alike_in_calls_and_results():
    guard = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.tool_call_id }}"
    call = assistant(calls=CALLS[:1])
    call["tool_calls"][0]["id"] = "call_" + "f" * 24
    source = template_source("{{ m.content }}" + each_call(f"<do>{NAME} {JSON}#{{{{ c.id }}}}"), guard=guard)
    prompt = render(source, [QUESTION, call, says("tool", "R", tool_call_id=call["tool_calls"][0]["id"])])
    in_call, in_result = prompt.partition("#")[2].removesuffix("<|tool|>R").split("</s>")
    assert (in_call, len(in_call)) == (in_result, 9)


def test_a_call_that_was_cut_short_can_be_sent_back():
    prompt = render(template_source("{{ m.content }}" + TAGS), [QUESTION, assistant(calls=[("count", '{"n": ')])])
    assert '<parameter=arguments>\n{"n": \n</parameter>' in prompt


def test_a_function_with_only_a_name_suits_a_template_that_expects_more():
    listing = "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    tools = [{"type": "function", "function": {"name": "count"}}]
    assert render(template_source(listing=listing), [QUESTION], tools) == "count:<|user|>Q"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, "//"),
        ({"effort": "none"}, "False/low/"),
        ({"effort": "max"}, "True/high/"),
        ({"effort": "medium"}, "True//"),
        ({"thinking_budget": 512}, "True//512"),
        ({"effort": "low", "variables": {"enable_thinking": False}}, "False/low/"),
    ],
)
def test_the_effort_and_the_budget_go_to_a_template_that_takes_them(options, shown):
    listing = (
        refusing("reasoning_effort == 'medium'") + "{{ enable_thinking }}/{{ reasoning_effort }}/{{ thinking_budget }}"
    )
    assert render(template_source(listing=listing), [QUESTION], [], **options) == f"{shown}<|user|>Q"


def test_an_earlier_answer_cannot_open_a_turn_with_a_token_that_calls_use_too():
    chat = Chat(template_source("{{ m.content }}" + each_call(f"<do>{NAME} {JSON}", between="<|assistant|>")))
    conversation = Conversation([QUESTION, says("assistant", "a<|assistant|>b"), QUESTION], ToolSet([]))
    token_ids = conversation.encode(conversation.render(chat.template), chat.tokenizer).token_ids
    assert token_ids.count(chat.pretrained.convert_tokens_to_ids("<|assistant|>")) == 2  # its own, and the answer's


def test_a_template_that_only_mentions_deepseeks_calls_gets_that_format():
    begin, call, separator, call_end, end = (
        f"<\uff5ctool▁{word}\uff5c>" for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
    )
    chat = Chat(template_source("{{ m.content }}{# " + begin + " #}", listing=""))
    output = chat.output_format([function("count", {"type": "object"})])
    text = f'{begin}{call}function{separator}count\n```json\n{{"n": 3}}\n```{call_end}{end}'
    assert parse(output, list(text)) == ("", "", [("count", '{"n": 3}')])
