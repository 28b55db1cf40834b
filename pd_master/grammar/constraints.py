"""Turns a client's structured output constraints, and the markers around them, into one grammar for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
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
_SCHEMA_KEYWORDS = {"additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
_NAMED_SCHEMA_KEYWORDS = {"$defs", "definitions", "patternProperties", "properties"}
_FORMATS_OF_ANY_TEXT = "path", "file-path", "directory-path", "password", "binary"
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


@dataclass(frozen=True)
class OutputConstraint:
    """A JSON schema, regex, list of choices or grammar that the output's content must match."""

    definition: dict[str, Any]  # one entry of llguidance's `grammars`
    field: str  # where the client gave it, for errors

    @classmethod
    def of_schema(cls, schema: dict[str, Any], field: str, *, strict: bool = False) -> "OutputConstraint":
        """A keyword that cannot be enforced is ignored, unless the schema is strict."""
        options = {**_JSON_OPTIONS, "lenient": not strict}
        return cls({"json_schema": {**_enforceable(schema), "x-guidance": options}}, field)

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


def _enforceable(schema: Any) -> Any:
    """Respells what pydantic writes for a path and for a dict with literal keys, which llguidance would refuse."""
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword in _SCHEMA_KEYWORDS & schema.keys():
        result[keyword] = _enforceable(schema[keyword])
    for keyword in _NAMED_SCHEMA_KEYWORDS & schema.keys():
        if isinstance(schema[keyword], dict):
            result[keyword] = {name: _enforceable(each) for name, each in schema[keyword].items()}
    if result.get("format") in _FORMATS_OF_ANY_TEXT:
        del result["format"]
    match result.get("propertyNames"):
        case {"enum": [*names]} | {"const": str(names)} if not {"properties", "patternProperties"} & result.keys():
            del result["propertyNames"]
            values = result.get("additionalProperties", True)
            keys = [names] if isinstance(names, str) else [name for name in names if isinstance(name, str)]
            result |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    return result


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

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the special tokens that fixed text may hold, which no grammar matches as text."""
        self._marker_ids = marker_ids
        markers = sorted(marker_ids, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: dict[str, OutputConstraint] = {}
        self._text_rules: dict[str, str] = {}

    def fixed(self, text: str) -> str:
        pieces = filter(None, self._markers.split(text))
        return " ".join(f"<[{self._marker_ids[p]}]>" if p in self._marker_ids else json.dumps(p) for p in pieces)

    def text_through(self, closer: str) -> str:
        """Matches any text through the closer's first appearance, whether with its special tokens or spelled out."""
        if closer not in self._text_rules:
            spelled = self.rule(f"TEXT {json.dumps(closer)}", "[lazy]")
            marker = self._markers.search(closer)
            with_tokens = marker and f"TEXT {self.fixed(closer[marker.start() :])}"
            self._text_rules[closer] = self.rule(f"{spelled} | {with_tokens}") if with_tokens else spelled
        return self._text_rules[closer]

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
