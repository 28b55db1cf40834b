import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from baton_common.checkpoint import Checkpoint
from baton_common.grammars import compile_grammar
from baton_common.settings import ModelSettings
from pd_master.chat.conversation import Conversation
from pd_master.chat.output_format import ReasoningAndToolFormat
from pd_master.chat.reasoning_parser import ReasoningParser, ReasoningState, reasoning_state_after
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tool_call_parser import ToolCallParser
from pd_master.chat.tools import HERMES, LLAMA_3, ToolSet
from pd_master.grammar.constraints import OutputConstraint
from pd_master.text.tokenizer import Tokenizer
from tests.support.models import byte_tokenizer

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": PARAMETERS, "strict": True}}]
CALL = {"id": "1", "type": "function", "function": {"name": "count", "arguments": {"n": 3}}}
TURNS = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    *[{"role": "tool", "content": "R"}] * 2,
]
CALL_TEXT = HERMES.render("count", {"n": 3})
AS_TEXT = f"[assistant]{CALL_TEXT}\n{CALL_TEXT}[user]" + "\n".join(["<tool_response>\nR\n</tool_response>"] * 2)
DESCRIBED = ToolSet(TOOLS).describe()


def template(*, listing="", call="", guard=""):
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    source = listing + "{% for m in messages %}" + guard + "[{{ m.role }}]{{ m.content }}" + calls + "{% endfor %}"
    return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()), source)


LISTING = "{% for t in tools or [] %}[has {{ t.function.name }}]{% endfor %}"
NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
HERMES_CALL = '<tool_call>{"name":"{{ c.function.name }}","arguments":{{ c.function.arguments | tojson }}}</tool_call>'
LLAMA_CALL = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'


@pytest.mark.parametrize(
    ("parts", "call_format", "prompt"),
    [
        ({}, HERMES, f"[system]{DESCRIBED}[user]Q{AS_TEXT}"),
        ({"guard": NO_SYSTEM}, HERMES, f"[user]{DESCRIBED}\n\nQ{AS_TEXT}"),
        ({"listing": LISTING}, HERMES, f"[has count][user]Q{AS_TEXT}"),
        ({"listing": LISTING, "call": "<fn={{ c.function.name }}>"}, HERMES, f"[system]{DESCRIBED}[user]Q{AS_TEXT}"),
        (
            {"listing": LISTING, "call": HERMES_CALL},
            HERMES,
            "[has count][user]Q[assistant]"
            + '<tool_call>{"name":"count","arguments":{"n": 3}}</tool_call>' * 2
            + "[tool]R" * 2,
        ),
        (
            {"listing": LISTING, "call": LLAMA_CALL},
            LLAMA_3,
            "[has count][user]Q[assistant]" + '{"name": "count", "parameters": {"n": 3}}' * 2 + "[tool]R" * 2,
        ),
    ],
    ids=["ignores tools", "has no system turn", "only lists tools", "has an unknown format", "hermes", "llama 3"],
)
def test_tools_calls_and_results_reach_the_prompt_whatever_the_template_does(parts, call_format, prompt):
    conversation = Conversation(TURNS, ToolSet(TOOLS))
    assert (conversation.call_format(template(**parts)), conversation.render(template(**parts))) == (
        call_format,
        prompt,
    )


def test_the_clients_system_message_is_kept_before_the_tools():
    conversation = Conversation([{"role": "system", "content": "S"}], ToolSet(TOOLS))
    assert conversation.render(template()) == f"[system]S\n\n{DESCRIBED}"


BARE = LLAMA_3.render("count", {"n": 3})
NUMBER = OutputConstraint.of_schema(PARAMETERS, "format")


@pytest.mark.parametrize(
    ("call_format", "choice", "constraint", "allowed", "refused"),
    [
        (HERMES, "required", None, [CALL_TEXT, f"{CALL_TEXT}\n{CALL_TEXT}"], ["Hi", CALL_TEXT.replace('"n"', '"m"')]),
        (HERMES, "auto", None, ["Hi", f"Hi {CALL_TEXT}"], [CALL_TEXT.replace("3", "true")]),
        (HERMES, "auto", NUMBER, ['{"n": 1}', CALL_TEXT], ["Hi", r'{"\u006e": true}', "{" + " " * 41 + "}"]),
        (HERMES, "none", NUMBER, ['{"n": 1}'], [CALL_TEXT]),
        (LLAMA_3, "required", None, [BARE], ["Hi", BARE * 2]),
        (LLAMA_3, "auto", None, ["Hi {}", BARE], [" " + BARE.replace("3", "true")]),
    ],
)
def test_the_grammar_allows_what_the_request_does_and_no_more(
    call_format, choice, constraint, allowed, refused, tiny_model
):
    checkpoint = Checkpoint(ModelSettings(str(tiny_model)))
    tokenizer = Tokenizer(checkpoint, checkpoint.load_tokenizer())
    grammar, _ = ReasoningAndToolFormat(ReasoningState.UNDECIDED, False, ToolSet(TOOLS, choice), call_format).grammar(
        constraint, tokenizer
    )
    for text in allowed + refused:
        matcher = compile_grammar(grammar, tokenizer.vocabulary)
        assert (matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()) == (text in allowed), text


N, M = {"properties": {"n": {"type": "integer"}}}, {"properties": {"m": {"type": "integer"}}}
ARGUMENTS = [{"n": 1}, {"n": 1, "m": 2}, {"n": 1, "other": 2}, {"n": "text"}]


@pytest.mark.parametrize(
    ("parameters", "allowed"),
    [
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": N}}, [0]),
        ({"$ref": "#/$defs/A/allOf/1", "$defs": {"A": {"allOf": [M, N]}}}, [0]),
        ({"allOf": [{"$ref": "#/definitions/A"}, M], "definitions": {"A": N}}, [0, 1]),
        ({**N, "anyOf": [{"required": ["n"]}, {**M, "required": ["m"]}]}, [0, 1]),
        ({**N, "required": ["n", "m"]}, [1]),
        ({**N, "minProperties": 0, "examples": [], "x-order": 1}, [0]),
        ({"allOf": [N, {"patternProperties": {"^m$": {"type": "integer"}}}]}, [0, 1]),
        ({"$ref": "#/$defs/A", "$defs": {"A": {**N, "additionalProperties": True}}}, [0, 1, 2]),
        ({**N, "additionalProperties": {"type": "integer"}}, [0, 1, 2]),
        ({"enum": ARGUMENTS[1:3]}, [1, 2]),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_enforced_call_has_only_the_arguments_that_some_part_of_its_schema_lists(parameters, allowed, tiny_model):
    checkpoint = Checkpoint(ModelSettings(str(tiny_model)))
    tokenizer = Tokenizer(checkpoint, checkpoint.load_tokenizer())
    tool_set = ToolSet([{"type": "function", "function": {"name": "f", "parameters": parameters}}], "required")
    grammar, _ = ReasoningAndToolFormat(tool_set=tool_set).grammar(None, tokenizer)

    def accepts(arguments):
        matcher = compile_grammar(grammar, tokenizer.vocabulary)
        return matcher.consume_tokens(list(HERMES.render("f", arguments).encode())) and matcher.is_accepting()

    assert [number for number, arguments in enumerate(ARGUMENTS) if accepts(arguments)] == allowed


@pytest.mark.parametrize(
    ("prompt", "prefix", "reasoning_state"),
    [
        ("[user]Q[assistant]<think>\n", "", ReasoningState.OPENED),
        ("[user]Q[assistant]", "", ReasoningState.UNDECIDED),
        ("[user]Q[assistant]<think>\nSo", "So", ReasoningState.REASONING),
        ("[user]Q[assistant]<think>\n\n</think>\n\n<think>\nSo", " <think>\nSo ", ReasoningState.REASONING),
        ("[user]Q[assistant]<think>\n\n</think>\n\nSo", "So", ReasoningState.ANSWERING),
        ("[user]<think>[assistant]So", "So", ReasoningState.ANSWERING),
        ("[user]Q[assistant]Write <think> so", "Write <think> so", ReasoningState.ANSWERING),
    ],
)
def test_only_an_opener_at_the_start_of_the_answer_leaves_reasoning_open(prompt, prefix, reasoning_state):
    assert reasoning_state_after(prompt, prefix) is reasoning_state


def parse(fragments, call_format=HERMES):
    reasoning_parser = ReasoningParser(ReasoningState.UNDECIDED)
    parser = ToolCallParser(call_format, {"count"}, parallel=True)
    reasoning = content = ""
    for number, fragment in enumerate(fragments, 1):
        new_reasoning, text = reasoning_parser.add(fragment, last=number == len(fragments))
        reasoning, content = reasoning + new_reasoning, content + parser.add(text, last=number == len(fragments))[0]
    return reasoning, content, [call.arguments for call in parser.calls]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "\n", " ", "a", "{", "}", '"', BARE, CALL_TEXT]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1), st.integers(1, 30), st.sampled_from([HERMES, LLAMA_3]))
def test_how_the_text_is_cut_into_tokens_changes_nothing(fragments, size, call_format):
    text = "".join(fragments)
    assert parse([text[at : at + size] for at in range(0, len(text), size)], call_format) == parse([text], call_format)


@given(st.lists(st.sampled_from([f for f in FRAGMENTS if f not in ("<think>", BARE, CALL_TEXT)]), min_size=1))
def test_text_with_no_reasoning_and_no_call_comes_out_unchanged(fragments):
    assert parse(fragments) == parse(fragments, LLAMA_3) == ("", "".join(fragments), [])


@pytest.mark.parametrize(
    "arguments", ['{"n": 1e999}', '{"n": ' + "9" * 5000 + "}", json.dumps({'"}': '\\", "name": "x'})], ids=len
)
def test_arguments_come_back_just_as_they_were_written(arguments):
    assert parse([f'{{"name": "count", "parameters": {arguments}}}'], LLAMA_3) == ("", "", [arguments])


@pytest.mark.parametrize("arguments", ['{"n": NaN}', "[]", '{"n": ' + "[" * 10**5 + "]" * 10**5 + "}"], ids=len)
def test_arguments_that_a_client_could_not_read_make_no_call(arguments):
    text = f'{{"name": "count", "parameters": {arguments}}}'
    assert parse([text], LLAMA_3) == ("", text, [])
