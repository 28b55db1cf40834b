"""The fields that ask for structured output, in each spelling that clients use."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pd_master.api.bodies import JsonBody, parse_json
from pd_master.api.fields.unsupported import RejectsUnsupported
from pd_master.errors import invalid
from pd_master.grammar.constraints import MAX_GRAMMAR_CHARACTERS, OutputConstraint

ANY_OBJECT = {"type": "object"}


def _parse_schema(schema: Any) -> Any:
    if isinstance(schema, str) and len(schema) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"a schema may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    return parse_json(schema) if isinstance(schema, str) else schema


def _require_finite(schema: dict[str, Any]) -> dict[str, Any]:
    """`1e999` is legal JSON, but it is parsed as infinity, which cannot be written as JSON again."""
    try:
        json.dumps(schema, allow_nan=False)
    except ValueError:
        raise ValueError("a number in it is too large") from None
    return schema


# An object, or its text.
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_parse_schema), AfterValidator(_require_finite)]
OptionalSchema = Annotated[JsonSchema | None, BeforeValidator(lambda schema: None if schema == "" else schema)]


class NamedJsonSchema(JsonBody):
    name: str | None = None
    strict: bool | None = None
    definition: JsonSchema = Field(alias="schema")


class ResponseFormat(JsonBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedJsonSchema | None = None
    name: str | None = None
    strict: bool | None = None
    definition: JsonSchema | None = Field(default=None, alias="schema")  # where `/v1/responses` and llama.cpp have it

    def as_given(self) -> dict[str, Any]:
        return self.model_dump(include={"type", "name", "strict", "definition"}, by_alias=True, exclude_none=True)

    def constraint(self, field: str) -> OutputConstraint | None:
        if self.type == "text":
            return None
        schema = self.json_schema.definition if self.json_schema else self.definition
        if schema is None and self.type == "json_schema":
            raise invalid(field, "the type json_schema needs a schema")
        strict = bool((self.json_schema or self).strict)
        return OutputConstraint.of_schema(ANY_OBJECT if schema is None else schema, field, strict=strict)


class StructuredOutputs(RejectsUnsupported):
    definition: JsonSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None

    def constraints(self) -> list[OutputConstraint | None]:
        field = "structured_outputs"
        if self.model_extra and not self.model_fields_set - self.model_extra.keys():
            raise invalid(field, "it takes one of json, json_object, regex, choice and grammar")
        return [
            None if self.definition is None else OutputConstraint.of_schema(self.definition, f"{field}.json"),
            OutputConstraint.of_schema(ANY_OBJECT, f"{field}.json_object") if self.json_object else None,
            None if self.regex is None else OutputConstraint.of_regex(self.regex, f"{field}.regex"),
            None if self.choice is None else OutputConstraint.of_choices(self.choice, f"{field}.choice"),
            None if self.grammar is None else OutputConstraint.of_grammar(self.grammar, f"{field}.grammar"),
        ]


class GuidedFields(JsonBody):
    """The constraints as top-level fields, as SGLang, llama.cpp and older versions of vLLM spell them."""

    json_schema: OptionalSchema = None
    guided_json: OptionalSchema = None
    regex: str = ""
    guided_regex: str = ""
    ebnf: str = ""
    grammar: str = ""
    guided_grammar: str = ""
    guided_choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)

    def guided_constraints(self) -> list[OutputConstraint]:
        factories: dict[str, Callable[[Any, str], OutputConstraint]] = {
            **dict.fromkeys(["json_schema", "guided_json"], OutputConstraint.of_schema),
            **dict.fromkeys(["regex", "guided_regex"], OutputConstraint.of_regex),
            **dict.fromkeys(["ebnf", "grammar", "guided_grammar"], OutputConstraint.of_grammar),
            "guided_choice": OutputConstraint.of_choices,
        }
        return [
            make(value, name) for name, make in factories.items() if (value := getattr(self, name)) not in (None, "")
        ]


def single_constraint(*constraints: OutputConstraint | None) -> OutputConstraint | None:
    """Returns the one constraint that was given. A client of several servers may repeat it under several names."""
    given = [each for each in constraints if each is not None]
    if other := next((each for each in given if each.definition != given[0].definition), None):
        raise invalid(other.field, f"only one output format is allowed, and {given[0].field} gives a different one")
    return given[0] if given else None
