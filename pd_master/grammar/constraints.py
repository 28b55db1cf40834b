"""The ways in which a client can say what form an answer takes, each as llguidance wants it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from pd_master.errors import invalid

MAX_GRAMMAR_CHARACTERS = 1 << 20

_JSON_OPTIONS = {
    "whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}",  # with no bound, a model can write whitespace for ever
    "json_allowed_escapes": 'nrbtf\\"',  # a key that is spelled with \u would get past its property's schema
}
# Otherwise llguidance tokenizes a grammar's fixed text itself, and takes a `<filename>` in it for a special token.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}\n'
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


@dataclass(frozen=True)
class OutputConstraint:
    definition: dict[str, Any]  # one entry of llguidance's `grammars`
    field: str  # where the client gave it, for errors

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "OutputConstraint":
        return cls({"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}, field)

    @classmethod
    def of_regex(cls, pattern: str, field: str) -> "OutputConstraint":
        check_size(pattern, field)
        (definition,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return cls({"lark_grammar": definition["lark_grammar"]}, field)

    @classmethod
    def of_choices(cls, choices: Sequence[str], field: str) -> "OutputConstraint":
        """As one terminal, since a rule can have only 2,000 alternatives."""
        return cls({"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}, field)

    @classmethod
    def of_grammar(cls, source: str, field: str) -> "OutputConstraint":
        """Lark, or GBNF, which the grammar's trial translates."""
        check_size(source, field)
        return cls({"gbnf" if _GBNF_RULE.search(source) else "lark_grammar": source}, field)

    @property
    def grammar(self) -> str:
        return grammar_text("start: @whole", {"whole": self}, self.field)


def grammar_text(lark: str, parts: Mapping[str, OutputConstraint], field: str) -> str:
    """The Lark refers to each part as `@name`. A part keeps its rules and references to itself."""
    definitions = [{"lark_grammar": _LARK_OPTIONS + lark}, *({**f.definition, "name": n} for n, f in parts.items())]
    text = json.dumps({"grammars": definitions}, ensure_ascii=False, separators=(",", ":"))
    check_size(text, field)
    return text


def check_size(text: str, field: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"a schema or grammar may have at most {MAX_GRAMMAR_CHARACTERS} characters")
