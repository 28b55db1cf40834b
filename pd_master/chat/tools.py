"""A request's tools, the formats in which models write tool calls, and the grammar that enforces them."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from pd_master.errors import invalid, unenforceable
from pd_master.grammar.constraints import GrammarBuilder, OutputConstraint

# A schema with one of these keywords decides for itself whether unlisted arguments are allowed.
_NAMING_KEYWORDS = "additionalProperties", "unevaluatedProperties", "const", "enum"


class ToolCallFormat(NamedTuple):
    """The markers around a tool call's JSON object. In a format without markers, the call is the whole output."""

    opener: str
    closer: str
    arguments_key: str

    def render(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{call}\n{self.closer}".strip()


HERMES = ToolCallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA_3 = ToolCallFormat("", "", "parameters")


@dataclass(frozen=True)
class ToolSet:
    tools: list[dict[str, Any]]  # in OpenAI's shape, which is what chat templates take
    choice: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # the one function that must be called
    parallel: bool = True

    @property
    def functions(self) -> list[dict[str, Any]]:
        """The functions that the model may call."""
        functions = [tool["function"] for tool in self.tools if self.choice != "none"]
        return [function for function in functions if self.only in (None, function["name"])]

    @property
    def enforced(self) -> bool:
        return self.choice == "required" or any(function.get("strict") for function in self.functions)

    def allows_parallel_calls(self, call_format: ToolCallFormat) -> bool:
        return self.parallel and self.only is None and bool(call_format.opener)

    def describe(self) -> str:
        """Returns instructions that list the tools, for a model whose template would leave them out."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
        example = HERMES.render("the function's name", {"an argument": "its value"})
        return f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nWrite each call like this:\n{example}"

    def calls_grammar(self, builder: GrammarBuilder, call_format: ToolCallFormat) -> str:
        """Returns the grammar expression for one or more tool calls, from just after the first opener."""
        call = builder.rule(" | ".join(self._call(builder, call_format, function) for function in self.functions))
        if not call_format.opener:
            return call
        body = builder.rule(f'"\\n" {call} "\\n" {builder.marker(call_format.closer)}')
        parallel = self.allows_parallel_calls(call_format)
        return f'{body} ("\\n" {builder.marker(call_format.opener)} {body})*' if parallel else body

    def _call(self, builder: GrammarBuilder, call_format: ToolCallFormat, function: dict[str, Any]) -> str:
        exact = self.choice == "required" or function.get("strict")
        schema = _arguments_schema(function.get("parameters", {})) if exact else {"type": "object"}
        head = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{call_format.arguments_key}": '
        return f'{builder.literal(head)} {builder.constraint(OutputConstraint.of_schema(schema, "tools"))} "}}"'


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, though a schema allows others unless it says no.

    `additionalProperties` sees only the names beside it, so those of the schema's other parts are repeated there.
    """
    if parameters.get("type", "object") != "object":
        raise invalid("tools", "the type of a function's parameters must be object")
    parts = list(_subschemas(parameters))
    if any(part.get(keyword, False) is not False for part in parts for keyword in _NAMING_KEYWORDS):
        return {"type": "object", **parameters}
    closed = {"type": "object", **parameters, "additionalProperties": False}
    if "additionalProperties" not in parameters:
        names = [name for part in parts for name in (*_typed_keyword(part, "properties", dict), *_required_by(part))]
        patterns = [pattern for part in parts for pattern in _typed_keyword(part, "patternProperties", dict)]
        for keyword, keys in (("properties", names), ("patternProperties", patterns)):
            if keys and isinstance(own := parameters.get(keyword, {}), dict):
                closed[keyword] = dict.fromkeys(keys, True) | own
    return closed


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the schema and each subschema for the same object. What is malformed is left for llguidance to refuse."""
    waiting, seen = deque([schema]), set()
    while waiting:
        if isinstance(part := waiting.popleft(), dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            if isinstance(reference := part.get("$ref"), str):
                waiting.append(_resolve(reference, schema))
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += _typed_keyword(part, keyword, list)


def _resolve(reference: str, schema: dict[str, Any]) -> Any:
    start, *steps = unquote(reference).split("/")
    if start == "#":
        with suppress(LookupError, TypeError, ValueError):
            target: Any = schema
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            return target
    raise unenforceable("tools", f"the $ref {reference!r:.200} is no pointer into the parameters, such as #/$defs/Name")


def _typed_keyword(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(keyword), kind) else ()


def _required_by(schema: dict[str, Any]) -> list[str]:
    return [name for name in _typed_keyword(schema, "required", list) if isinstance(name, str)]
