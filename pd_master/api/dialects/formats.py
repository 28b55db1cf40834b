"""The fields that give an answer its form."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from pd_master.api.bodies import Schema
from pd_master.api.dialects.unsupported import Options
from pd_master.errors import invalid
from pd_master.grammar.forms import MAX_GRAMMAR_CHARACTERS, Form

ANY_OBJECT = {"type": "object"}


def _parsed(schema: Any) -> Any:
    if isinstance(schema, str) and len(schema) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"a schema may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


JsonSchema = Annotated[dict[str, Any], BeforeValidator(_parsed)]  # an object, or its text


class NamedSchema(Schema):
    definition: JsonSchema = Field(alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: JsonSchema | None = Field(default=None, alias="schema")  # where `/v1/responses` and llama.cpp have it

    def form(self, field: str) -> Form | None:
        if self.type == "text":
            return None
        schema = self.json_schema.definition if self.json_schema else self.definition
        if schema is None and self.type == "json_schema":
            raise invalid(field, "the type json_schema needs a schema")
        return Form.of_schema(ANY_OBJECT if schema is None else schema, field)


class StructuredOutputs(Options):
    definition: JsonSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None

    def forms(self) -> list[Form | None]:
        field = "structured_outputs"
        return [
            None if self.definition is None else Form.of_schema(self.definition, f"{field}.json"),
            Form.of_schema(ANY_OBJECT, f"{field}.json_object") if self.json_object else None,
            None if self.regex is None else Form.of_regex(self.regex, f"{field}.regex"),
            None if self.choice is None else Form.of_choices(self.choice, f"{field}.choice"),
            None if self.grammar is None else Form.of_grammar(self.grammar, f"{field}.grammar"),
        ]


def only_form(*forms: Form | None) -> Form | None:
    first, second, *_ = [*filter(None, forms), None, None]
    if first and second:
        raise invalid(second.field, f"an answer can have only one form, and {first.field} gives another")
    return first
