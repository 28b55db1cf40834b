"""Turns a client's structured output constraints, and the markers around them, into one grammar for llguidance."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from pd_master.errors import invalid

MAX_GRAMMAR_CHARACTERS = 1 << 20

_JSON_OPTIONS = {
    "whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}",  # unbounded, a model can write whitespace for ever
    "json_allowed_escapes": 'nrbtf\\"',  # a key that is spelled with \u would get past its property's schema
}
# Otherwise llguidance tokenizes a grammar's fixed text itself, and takes a `<filename>` in it for a special token.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}\n'
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


@dataclass(frozen=True)
class OutputConstraint:
    """A JSON schema, regex, list of choices or grammar that the output's content must match."""

    definition: dict[str, Any]  # one entry of llguidance's `grammars`
    field: str  # where the client gave it, for errors

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str) -> "OutputConstraint":
        return cls({"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}, field)

    @classmethod
    def of_regex(cls, pattern: str, field: str) -> "OutputConstraint":
        _check_size(pattern, field)
        (definition,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return cls({"lark_grammar": definition["lark_grammar"]}, field)

    @classmethod
    def of_choices(cls, choices: Sequence[str], field: str) -> "OutputConstraint":
        """The choices become one terminal, since a rule can have only 2,000 alternatives."""
        return cls({"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}, field)

    @classmethod
    def of_grammar(cls, source: str, field: str) -> "OutputConstraint":
        """Takes Lark or GBNF. GBNF is translated later, in `sandbox`."""
        _check_size(source, field)
        return cls({"gbnf" if _GBNF_RULE.search(source) else "lark_grammar": source}, field)

    @property
    def grammar(self) -> str:
        return _grammar_text("start: @whole", {"whole": self}, self.field)


def _grammar_text(lark: str, parts: Mapping[str, OutputConstraint], field: str) -> str:
    """Serializes a grammar whose Lark refers to each part as `@name`. Each part has its own namespace of rules."""
    definitions = [{"lark_grammar": _LARK_OPTIONS + lark}, *({**f.definition, "name": n} for n, f in parts.items())]
    text = json.dumps({"grammars": definitions}, ensure_ascii=False, separators=(",", ":"))
    _check_size(text, field)
    return text


def _check_size(text: str, field: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"a schema or grammar may have at most {MAX_GRAMMAR_CHARACTERS} characters")


class GrammarBuilder:
    """Joins constraints, markers and free text into one Lark grammar. Each method returns an expression to build on."""

    any_text = "TEXT"

    def __init__(self, marker_id: Callable[[str], int | None]) -> None:
        self._marker_id = marker_id
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: dict[str, OutputConstraint] = {}

    def literal(self, text: str) -> str:
        return json.dumps(text)

    def marker(self, marker: str) -> str:
        token_id = self._marker_id(marker)
        return self.literal(marker) if token_id is None else f"<[{token_id}]>"

    def text_through(self, marker: str) -> str:
        """Matches any text through the marker's first appearance, whether as its own token or spelled by others."""
        spelled = self.rule(f"TEXT {self.literal(marker)}", "[lazy]")
        return spelled if self._marker_id(marker) is None else self.rule(f"{spelled} | TEXT {self.marker(marker)}")

    def constraint(self, constraint: OutputConstraint) -> str:
        name = f"part_{len(self._parts)}"
        self._parts[name] = constraint
        return f"@{name}"

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def finish(self, start: str, field: str) -> str:
        return _grammar_text("\n".join([f"start: {start}", *self._rules]), self._parts, field)
