"""What a template writes for a reply is parsed back to that reply, in each kind of format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pd_master.chat.output_format import ReasoningState, reasoning_state_after
from pd_master.chat.reply_format import THINK
from pd_master.chat.reply_parser import ReplyParser
from tests.support.chat_formats import SOURCES, Chat, assistant, chat_of, function, parse, template_source

TEXT = {"type": "string"}
PROPERTIES = {"city": TEXT, "code": TEXT, "n": {"type": "integer"}, "note": {"anyOf": [TEXT, {"type": "null"}]}}
TOOLS = [function(name, {"type": "object", "properties": PROPERTIES}) for name in ("weather", "get-time")]
HARD = {
    "city": ' Zürich 東京 "x", it\'s\n\\n <b> {c}\n',
    "code": "12",
    "n": -3,
    "note": None,
    "unlisted": {"a": [1.5, "é, )", True, {"b": None}], "c": []},
}
CALLS = [("weather", HARD), ("get-time", {})]


def written(kind, turn):
    for number, call in enumerate(turn.get("tool_calls", [])):
        call["id"] = f"functions.{call['function']['name']}:{number}" if kind == "name in the id" else call["id"]
    return chat_of(kind).written(turn)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_reply_is_read_back_wherever_it_is_cut(kind):
    output = chat_of(kind).output_format(TOOLS)
    calls, is_alone = CALLS[: 1 + output.allows_parallel_calls], kind in ("bare json", "channels")
    assert output.allows_parallel_calls != is_alone
    for expected in [
        ("", "", calls),
        ("So é.", "" if is_alone else "See.", calls),
        ("So.", "Yes.", []),
        ("", "No", []),
    ]:
        text = written(kind, assistant(expected[1], expected[0], expected[2]))
        reasoning, content, found = whole = parse(output, [text], streamed=False)
        assert (reasoning, content, [(name, json.loads(arguments)) for name, arguments in found]) == expected
        assert parse(output, list(text)) == whole
        assert all(parse(output, [text[:at], text[at:]]) == whole for at in range(len(text)))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_string_is_streamed_as_it_is_written(kind):
    text = written(kind, assistant(calls=[("weather", {"city": "Lisbon"})]))
    parser = ReplyParser(chat_of(kind).output_format(TOOLS), streamed=True)
    (part,) = parser.add(text[: text.index("bon")], last=False).tool_calls
    assert (part.name, part.arguments, part.begins, part.ends) == ("weather", '{"city": "Lis', True, False)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_call_that_is_cut_short_never_passes_for_a_whole_one(kind):
    output, arguments = chat_of(kind).output_format(TOOLS), {"city": "Lisbon", "n": 12}
    text = written(kind, assistant(calls=[("weather", arguments)]))
    for end in range(len(text)):
        assert [json.loads(given) for _, given in parse(output, [text[:end]], streamed=False)[2]] in ([], [arguments])
        for part in ReplyParser(output, streamed=True).add(text[:end], last=True).tool_calls:
            assert not part.ends or json.loads(part.arguments) == arguments


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if "open think" not in kind])
def test_a_call_to_a_function_that_was_not_offered_is_content(kind):
    text = written(kind, assistant(calls=[("nobody", {"city": "Lisbon"})]))
    assert parse(chat_of(kind).output_format(TOOLS), list(text)) == ("", text, [])


@settings(max_examples=300)
@given(st.sampled_from(list(SOURCES)), st.data())
def test_how_any_jumble_of_markup_is_cut_into_tokens_changes_nothing(kind, data):
    output, text = chat_of(kind).output_format(TOOLS), written(kind, assistant("A", "B", CALLS))
    ends = st.integers(0, len(text))
    text = "".join(text[min(span) : max(span)] for span in data.draw(st.lists(st.tuples(ends, ends), max_size=4)))
    for streamed in (True, False):
        assert parse(output, [*text, ""], streamed=streamed) == parse(output, [text], streamed=streamed)


@given(
    st.lists(
        st.sampled_from(["</think>", "<tool_call>", "</tool_call>", "<", "\n", " ", "a", "{", "}", '"']), min_size=1
    )
)
def test_text_with_no_reasoning_and_no_call_comes_out_unchanged(fragments):
    for kind in ("json in tags", "bare json", "tags"):
        assert parse(chat_of(kind).output_format(TOOLS), fragments) == ("", "".join(fragments), [])


def test_gpt_oss_may_name_its_recipient_after_the_channel_and_speak_before_a_call():
    text = (
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>See.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"n": 1}'
    )
    assert parse(chat_of("channels").output_format(TOOLS), list(text)) == ("So.", "See.", [("weather", '{"n": 1}')])


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"parameters": {"n": 1.50}, "name": "weather"}', '{"n": 1.50}'),
        ('{"type": "function", "name": "weather"}', "{}"),
        ('{"name": "weather", "arguments": {"n": 1e999}}', '{"n": 1e999}'),
        ('{"name": "weather", "parameters": {"n": ' + "9" * 5000 + "}}", '{"n": ' + "9" * 5000 + "}"),
        (r'{"name": "weather", "parameters": {"\"}": "\\\", \"name\": \"x"}}', r'{"\"}": "\\\", \"name\": \"x"}'),
    ],
    ids=range(5),
)
def test_json_arguments_come_back_just_as_they_were_written(text, arguments):
    for streamed in (True, False):
        assert parse(chat_of("bare json").output_format(TOOLS), [text], streamed=streamed)[2] == [
            ("weather", arguments)
        ]


@pytest.mark.parametrize("arguments", ['{"n": NaN}', "[]", '{"n": ' + "[" * 10**4 + "]" * 10**4 + "}"], ids=len)
def test_arguments_that_a_client_could_not_read_make_no_call_in_a_whole_reply(arguments):
    text = f'{{"name": "weather", "parameters": {arguments}}}'
    assert parse(chat_of("bare json").output_format(TOOLS), [text], streamed=False) == ("", text, [])


def test_a_checkpoints_response_template_gives_a_format_that_its_chat_template_never_writes():
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "<|hmm|>", "close": "<|aha|>"},
        "content": {},
        "tool_calls": {"open_pattern": r"<\|do\|>(?P<name>\w+)\n", "close": "<|done|>", "repeats": True}
        | {"content": "kv-lines", "transform": call},
    }
    declared = {"start_anchor": "<|assistant|>", "fields": fields}
    chat = Chat(template_source(), ["<|hmm|>", "<|do|>"], response_template=declared)
    output, text = chat.output_format(TOOLS), "<|hmm|>So.<|aha|>See.<|do|>weather\ncity: Oslo\nn: 2<|done|>"
    assert parse(output, list(text)) == ("So.", "See.", [("weather", '{"city": "Oslo", "n": 2}')])
    assert len(chat.tokenizer.special_ids_in(output.markup)) == 2
    assert parse(output, [text.replace("weather", "nobody")])[2] == []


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
    assert reasoning_state_after(prompt, prefix, THINK) is reasoning_state
