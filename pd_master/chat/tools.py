"""A request's tools, and which of them the model may or must call."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pd_master.chat import schemas
from pd_master.chat.json_values import to_json
from pd_master.chat.reply_format import NAME_IN_MARKUP, CallFormat


@dataclass(frozen=True)
class ToolSet:
    tools: list[dict[str, Any]]  # in OpenAI's shape, which is what chat templates take
    choice: Literal["none", "auto", "required"] = "auto"
    allowed: Set[str] | None = None  # the names of those that may be called, if not all may
    parallel: bool = True

    @cached_property
    def functions(self) -> dict[str, dict[str, Any]]:
        """The functions that the model may call, by name."""
        named = {tool["function"]["name"]: tool["function"] for tool in self.tools if self.choice != "none"}
        return {name: function for name, function in named.items() if self.allowed is None or name in self.allowed}

    @cached_property
    def enforced(self) -> bool:
        """Whether a grammar is needed. The model sees all tools, so only that keeps it to the allowed ones."""
        strict = any(function.get("strict") for function in self.functions.values())
        return self.choice == "required" or strict or (self.allowed is not None and bool(self.functions))

    def fits(self, calls: CallFormat | None) -> bool:
        """Whether these tools can be called, and enforced, in a format. None is one that can only be parsed."""
        if calls is None:
            return not self.enforced
        if calls.call_object is None and not all(map(NAME_IN_MARKUP.fullmatch, self.functions)):
            return False
        parameters = (function.get("parameters", {}) for function in self.functions.values())
        return calls.pairs is None or not self.enforced or all(map(schemas.is_flat, parameters))

    def argument_types(self, name: str, argument: str) -> Set[str] | None:
        """Returns the JSON types that an argument may have, or None if the grammar has it written as JSON."""
        parts = schemas.argument_parts(self.functions[name].get("parameters", {}), argument)
        return None if self.enforced and not schemas.is_plain_text(parts) else schemas.types_in(parts)

    def describe(self, calls: CallFormat) -> str:
        """Returns instructions that list the tools, for a model whose template would leave them out."""
        listing = "\n".join(to_json(tool["function"]) for tool in self.tools)
        example = calls.write([("the function's name", {"an argument": "its value"})])
        return f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nWrite each call like this:\n{example}"
