"""The ways in which a client can say what form an answer takes, each as llguidance wants it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, grammar_from

from pd_master.errors import invalid, unenforceable

MAX_GRAMMAR_CHARACTERS = 1 << 20

_JSON_OPTIONS = {
    "whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}",  # with no bound, a model can write whitespace for ever
    "json_allowed_escapes": 'nrbtf\\"',  # a key that is spelled with \u would get past its property's schema
}


@dataclass(frozen=True)
class Form:
    definition: dict[str, Any]  # one entry of llguidance's `grammars`
    field: str  # where the client gave it, for errors

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "Form":
        return cls({"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}, field)

    @classmethod
    def of_regex(cls, pattern: str, field: str) -> "Form":
        check_size(pattern, field)
        (definition,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return cls({"lark_grammar": definition["lark_grammar"]}, field)

    @classmethod
    def of_choices(cls, choices: Sequence[str], field: str) -> "Form":
        """As one terminal, since a rule can have only 2,000 alternatives."""
        return cls({"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}, field)

    @classmethod
    def of_grammar(cls, source: str, field: str) -> "Form":
        """Lark or GBNF."""
        check_size(source, field)
        try:
            return cls({"lark_grammar": grammar_from("grammar", source)}, field)
        except ValueError as error:
            raise unenforceable(field, str(error)) from error

    @property
    def grammar(self) -> str:
        return grammar_text([self.definition], self.field)


def grammar_text(definitions: list[dict[str, Any]], field: str) -> str:
    text = json.dumps({"grammars": definitions}, ensure_ascii=False, separators=(",", ":"))
    check_size(text, field)
    return text


def check_size(text: str, field: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"a schema or grammar may have at most {MAX_GRAMMAR_CHARACTERS} characters")
