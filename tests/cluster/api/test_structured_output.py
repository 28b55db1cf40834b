"""A model with random weights knows no JSON, so any structure in its output comes from the grammar."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.deployment import assert_error, eventually, strict_json
from tests.support.models import EOS
from tests.support.relay import Relay

HELLO = [{"role": "user", "content": "Hello"}]
HURRY = {ord(","): 3, ord('"'): 6, ord("]"): 6, ord("}"): 7, EOS: 7}  # towards the end of each string, list and object


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "minLength": 2, "maxLength": 6}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": -3, "maximum": 120}),
    record(
        größe={"type": "number", "exclusiveMinimum": 0.5, "maximum": 2}, 名前={"enum": ["太郎", "😀", 'a"\\\n', None]}
    ),
    record(rows={"type": "array", "items": record(id={"type": "integer"}, tags={"items": SHORT}), "minItems": 2}),
    {"$ref": "#/$defs/tree", "$defs": {"tree": record(kids={"type": "array", "items": {"$ref": "#/$defs/tree"}})}},
    {"anyOf": [record(kind={"const": "ü"}, n={"type": "integer", "multipleOf": 7}), {"type": ["boolean", "null"]}]},
    {"type": "array", "prefixItems": [{"type": "string", "pattern": "^[β-ω]{2}-[0-9]+$"}, SHORT], "items": False},
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"type": "object", "properties": {"é": {"type": "integer"}}, "additionalProperties": {"type": "boolean"}},
    {"allOf": [{"type": "object", "properties": {"a": SHORT}, "required": ["a"]}, {"required": ["b"]}]},
    {"oneOf": [record(cat={"type": "null"}), record(dog=record(legs={"const": [4, {"x": 1.5}]}))]},
]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}}


def answers(cluster, **options):
    return cluster.choices("Hello", **{"max_tokens": 400, "ignore_eos": False, "logit_bias": HURRY, **options})[0]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_sampled_replies_validate_unless_they_are_cut(schema, pair, unified):
    choices = answers(pair, n=24, **with_schema(schema))
    finished = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(finished) >= 20
    assert len(set(finished)) > 1
    for text in finished:
        jsonschema.validate(strict_json(text), schema, format_checker=jsonschema.FormatChecker())
    assert choices == answers(unified, n=24, **with_schema(schema))


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"[äö]{3}/\d\d"}, r"[äö]{3}/\d\d"),
        ({"choice": ["yes", "yes, 😀", '"no"\n']}, 'yes|yes, 😀|"no"\n'),
        ({"choice": [f"item {number}" for number in range(5000)]}, r"item \d{1,4}"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: WORD ("," WORD)?\nWORD: /[a-c]{2}/'}, "[a-c]{2}(,[a-c]{2})?"),
        ({"grammar": '?start: "a" | "b"'}, "a|b"),
        ({"choice": ["<s>a</s>b"]}, "<s>a</s>b"),
        ({"json": {"const": "</s>"}}, '"</s>"'),
        ({"json": '{"enum": [1, "a"]}'}, '1|"a"'),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_each_kind_of_structured_output_holds(outputs, pattern, pair):
    for choice in answers(pair, n=8, structured_outputs=outputs, stream=True, max_tokens=5000):
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"


def test_the_official_client_parses_a_typed_answer_and_any_object(pair):
    class Leg(pydantic.BaseModel):
        side: Literal["left", "right"]

    class Pet(pydantic.BaseModel):
        legs: list[Leg] = pydantic.Field(min_length=1, max_length=2)
        asleep: bool | None

    request = {"model": pair.model, "messages": HELLO, "seed": 1, "logit_bias": HURRY}
    assert pair.openai.chat.completions.parse(**request, response_format=Pet).choices[0].message.parsed.legs
    assert pair.openai.responses.parse(model=pair.model, input="Hi", text_format=Pet).output_parsed.legs
    reply = pair.openai.chat.completions.create(**request, response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_finished_grammar_leaves_only_eos_whatever_else_is_asked(pair):
    only = {"structured_outputs": {"choice": ["ab"]}, "max_tokens": 5}
    assert pair.complete("Hi", **only, ignore_eos=True).token_ids == [*b"ab", EOS, EOS, EOS]
    assert pair.complete("Hi", **only, ignore_eos=False, min_tokens=4).token_ids == [*b"ab", EOS]
    assert pair.complete("Hi", **only, ignore_eos=False, logit_bias={97: -100, EOS: 100}).text == "ab"


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}}}
SLOW_GBNF = (
    "\n" * 100_000 + "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}?\n' for i in range(30_000)) + 'r30000 ::= "b"'
)
REFUSED = [
    (with_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
    (with_schema(record(a={"not": {"type": "null"}})), "response_format", "not"),
    (with_schema({"type": "array", "contains": SHORT, "x-guidance": {"lenient": True}}), "response_format", "contains"),
    (with_schema({"type": "string", "format": "colour"}), "response_format", "format"),
    (with_schema({"type": "integer", "minimum": 3, "maximum": 1}), "response_format", "minimum"),
    (with_schema({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), "response_format", "maximum"),
    (with_schema({"$ref": "#/nowhere"}), "response_format", "nowhere"),
    (with_schema({"description": "x" * 2**20}), "response_format", "at most"),
    (with_schema(CHAIN), "response_format", "too deep"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
    ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look-ahead"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "at least 1"),
    ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar", "missing"),
    ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs.grammar", "GBNF"),
    ({"structured_outputs": {"grammar": SLOW_GBNF}}, "structured_outputs.grammar", "too large"),
    ({"structured_outputs": {"json": '{"maximum": 1e999}'}}, "structured_outputs.json", "too large"),
    ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs", "takes one of"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "EOF"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice", "only one"),
]


@pytest.mark.parametrize("stream", [True, False])
def test_what_cannot_be_enforced_gets_400_with_the_reason_and_disturbs_nobody(stream, pair, neighbour):
    for fields, param, reason in REFUSED:
        reply = pair.post("Hi", stream=stream, **fields)
        assert_error(reply, 400, param)
        assert reason in reply.json()["error"]["message"]


def test_a_grammar_that_proves_too_complex_half_way_fails_alone_and_by_its_own_fault(pair, neighbour):
    rules = "".join(f'\nr{i}: "b" "{i}"' for i in range(3000))
    grammar = "start: /a[0-9]/ /[0-9]/ wide\nwide: " + " | ".join(f"r{i}" for i in range(3000)) + rules
    *tokens, last = pair.chunks("Hi", structured_outputs={"grammar": grammar})
    assert tokens
    assert (last["error"]["code"], last["error"]["type"]) == ("unsupported_grammar", "invalid_request_error")


@pytest.mark.slow
def test_choices_in_mid_object_outlive_their_decode_node(deployment, unified):
    schema = {"type": "array", "items": record(n={"type": "integer", "maximum": 9, "minimum": 0}), "minItems": 30}
    options = {"n": 2, "max_tokens": 3000, "presence_penalty": 1, "logprobs": 1, **with_schema(schema)}
    with Relay(deployment.port) as relay:
        deployment.master()
        deployment.node("prefill")
        decode = deployment.node("decode", master=relay.url)
        deployment.wait_for_nodes(2)
        with relay.holding(from_offset=50_000):  # the reports of fewer than 200 tokens
            choices = deployment.background.submit(answers, deployment, **options, stream=True)
            eventually(relay.is_holding.is_set)
            decode.kill()
            relay.cut()
        assert choices.result() == answers(unified, **options)
    assert deployment.metric("failovers_total") == 1
    for choice in choices.result():
        jsonschema.validate(json.loads(choice["text"]), schema)
