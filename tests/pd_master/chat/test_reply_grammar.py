import itertools
import json
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from baton_common.grammars import GrammarError, allowed_tokens, compile_grammar
from pd_master.chat.reply_format import HERMES
from pd_master.chat.reply_grammar import reply_grammar
from pd_master.grammar.constraints import OutputConstraint
from tests.support.chat_formats import SOURCES, assistant, chat_of, function, parse
from tests.support.models import EOS

N, M = {"properties": {"n": {"type": "integer"}}}, {"properties": {"m": {"type": "integer"}}}
COUNT = [function("count", {"type": "object", **N}, strict=True), function("other", {})]
NUMBER = OutputConstraint.of_schema(N | {"type": "object"}, "format")


def matcher_for(kind, tools, *choice, constraint=None):
    chat = chat_of(kind)
    grammar, _ = reply_grammar(chat.output_format(tools, *choice), constraint, chat.tokenizer)
    return compile_grammar(grammar, chat.tokenizer.vocabulary)


def accepts(matcher, kind, text):
    matcher, token_ids = matcher.deep_copy(), chat_of(kind).tokenizer.encode(text, "", add_special_tokens=False)
    return matcher.consume_tokens(list(token_ids)) and matcher.is_accepting()


@pytest.mark.parametrize("kind", [kind for kind in SOURCES if kind != "name in the id"])
def test_the_grammar_allows_what_the_request_does_in_the_models_own_format_and_no_more(kind):
    replies = {
        "text": assistant("Hi"),
        "json": assistant('{"n": 1}', "So."),
        "call": assistant("", "So.", [("count", {"n": 3})]),
        "other": assistant(calls=[("other", {})]),
        "wrong type": assistant(calls=[("count", {"n": "x"})]),
        "wrong key": assistant(calls=[("count", {"m": 3})]),
        "wrong name": assistant(calls=[("nobody", {})]),
    }
    json_as_text = [] if kind == "bare json" else ["json"]  # there, an object must be a call
    for choice, constraint, allowed in [
        (["required"], None, ["call", "other"]),
        (["required", {"other"}], None, ["other"]),
        (["auto"], None, ["text", *json_as_text, "call", "other"]),
        (["auto", {"other"}], None, ["text", *json_as_text, "other"]),
        (["none"], OutputConstraint.of_choices(["Hi"], "format"), ["text"]),
        (["auto"], OutputConstraint.of_choices(["Hi"], "format"), ["text", "call", "other"]),
    ]:
        matcher = matcher_for(kind, COUNT, *choice, constraint=constraint)
        assert [
            name for name, turn in replies.items() if accepts(matcher, kind, chat_of(kind).written(turn))
        ] == allowed


class Inner(pydantic.BaseModel, extra="forbid"):
    side: Literal["left", "right"]


class Arguments(pydantic.BaseModel, extra="forbid"):
    text: str = ""
    unit: Literal["C", "12"] = "C"
    n: int = pydantic.Field(ge=0, le=9)
    short: str = pydantic.Field(default="", pattern="^[0-9]{2}$")
    either: Literal["true"] | bool = True
    inner: Inner | None = None
    counts: dict[Literal["a", "b"], bool] = {}


@pytest.mark.parametrize("kind", SOURCES)
def test_whatever_the_grammar_lets_a_model_write_is_parsed_to_valid_calls(kind):
    chat, schema, random = chat_of(kind), Arguments.model_json_schema(), np.random.default_rng(0)
    tools = [function(name, schema, strict=True) for name in ("f", "f_long")]
    output, start, keys = chat.output_format(tools, "required"), matcher_for(kind, tools, "required"), set()
    pairs = output.reply.calls.pairs
    endings = [output.reply.reasoning.closer, '"', *([pairs.after_value or pairs.quote] if pairs else [])]
    steps = itertools.count()
    for _ in range(25):
        matcher, token_ids = start.deep_copy(), []
        while token_ids[-1:] != [EOS]:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(allowed_tokens(matcher), np.uint8), bitorder="little"))
            step = [int(random.choice(allowed))]
            if len(allowed) > 100:  # free text, which would hardly end by chance
                step = list(chat.tokenizer.encode(random.choice(["1", *endings]), "", add_special_tokens=False))
            token_ids += step if step == [EOS] else step[: matcher.try_consume_tokens(step)]
            assert next(steps) < 50_000, chat.tokenizer.decode(token_ids)[-200:]
        _, content, calls = parse(output, list(chat.tokenizer.decode(token_ids[:-1])))
        assert (content, bool(calls)) == ("", True)
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), schema)
            keys |= json.loads(arguments).keys()
    assert keys == schema["properties"].keys()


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
def test_an_enforced_call_has_only_the_arguments_that_some_part_of_its_schema_lists(parameters, allowed):
    matcher = matcher_for("json in tags", [function("f", parameters)], "required")
    texts = [HERMES.write([("f", arguments)]) for arguments in ARGUMENTS]
    assert [number for number, text in enumerate(texts) if accepts(matcher, "json in tags", text)] == allowed


@pytest.mark.parametrize("tool", [function("f", {"anyOf": [N, M]}), function("a name", N)], ids=["schema", "name"])
def test_a_tool_that_the_models_format_cannot_hold_is_called_in_json(tool):
    text = HERMES.write([(tool["function"]["name"], {"n": 1})])
    assert accepts(matcher_for("tags", [tool], "required"), "tags", text)
    assert len(parse(chat_of("tags").output_format([tool], "required"), [text])[2]) == 1


def test_json_has_no_escaped_keys_and_no_endless_whitespace():
    matcher = matcher_for("tags", [], constraint=NUMBER)
    texts = '{"n": 1}', r'{"\u006e": true}', "{" + " " * 41 + "}"
    assert [accepts(matcher, "tags", text) for text in texts] == [True, False, False]


class Files(pydantic.BaseModel):
    path: Path
    sizes: dict[Literal["a", "b"], int]


class Tagged(Files):
    tags: set[int]


def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced():
    def matcher(model, **options):
        return matcher_for("tags", [], constraint=OutputConstraint.of_schema(model.model_json_schema(), "f", **options))

    good = {"path": "/a", "sizes": {"b": 1}, "tags": [1]}
    for each in (matcher(Files, strict=True), matcher(Tagged)):
        texts = map(json.dumps, [good, good | {"sizes": {"c": 1}}, good | {"path": 1}])
        assert [accepts(each, "tags", text) for text in texts] == [True, False, False]
    with pytest.raises(GrammarError, match="uniqueItems"):
        matcher(Tagged, strict=True)
