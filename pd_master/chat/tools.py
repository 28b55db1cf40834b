"""The tools of one request, and the ways in which models write a call to one."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pd_master.errors import invalid
from pd_master.grammar.builder import GrammarBuilder
from pd_master.grammar.forms import Form

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}


class CallFormat(NamedTuple):
    """A call is a JSON object with a name and arguments. With no markers around it, it is the whole answer."""

    opener: str
    closer: str
    arguments_key: str

    def write(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{call}\n{self.closer}".strip()


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA_3 = CallFormat("", "", "parameters")


@dataclass(frozen=True)
class Toolbox:
    tools: list[dict[str, Any]]  # in OpenAI's shape, which is what chat templates take
    choice: Literal["none", "auto", "required"] = "auto"
    only: str | None = None  # the one function that must be called
    parallel: bool = True

    @property
    def functions(self) -> list[dict[str, Any]]:
        """Those that the answer may call."""
        functions = [tool["function"] for tool in self.tools if self.choice != "none"]
        return [function for function in functions if self.only in (None, function["name"])]

    @property
    def enforced(self) -> bool:
        return self.choice == "required" or any(function.get("strict") for function in self.functions)

    def allows_several_calls(self, call_format: CallFormat) -> bool:
        return self.parallel and self.only is None and bool(call_format.opener)

    def describe(self) -> str:
        """For a model whose template would leave the tools out."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools)
        example = HERMES.write("the function's name", {"an argument": "its value"})
        return f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nWrite each call like this:\n{example}"

    def calls_grammar(self, builder: GrammarBuilder, call_format: CallFormat) -> str:
        """One call or more, from just after the first opener."""
        call = builder.rule(" | ".join(self._call(builder, call_format, function) for function in self.functions))
        if not call_format.opener:
            return call
        body = builder.rule(f'"\\n" {call} "\\n" {builder.marker(call_format.closer)}')
        several = self.allows_several_calls(call_format)
        return f'{body} ("\\n" {builder.marker(call_format.opener)} {body})*' if several else body

    def _call(self, builder: GrammarBuilder, call_format: CallFormat, function: dict[str, Any]) -> str:
        exact = self.choice == "required" or function.get("strict")
        schema = _arguments_schema(function.get("parameters", {})) if exact else {"type": "object"}
        head = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{call_format.arguments_key}": '
        return f'{builder.literal(head)} {builder.form(Form.of_schema(schema, "tools"))} "}}"'


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, though a schema allows others unless it says no."""
    if parameters.get("type", "object") != "object":
        raise invalid("tools", "the type of a function's parameters must be object")
    listed, required = parameters.get("properties", {}), parameters.get("required", [])
    plain = parameters.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    closed = plain and all(isinstance(name, str) and name in listed for name in required)
    return {"type": "object", **parameters, **({"additionalProperties": False} if closed else {})}
