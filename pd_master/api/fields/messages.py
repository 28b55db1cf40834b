"""The fields that make up a conversation, in the shape of OpenAI's chat API."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from pd_master.api.bodies import JsonBody, parse_json
from pd_master.api.fields.content import Content
from pd_master.api.fields.structured_output import JsonSchema
from pd_master.api.fields.unsupported import MESSAGE_FIELDS, TOOL_FIELDS, RejectsUnsupported
from pd_master.chat.conversation import Conversation
from pd_master.chat.probes import REASONING_KEYS, Turn
from pd_master.chat.template import Effort
from pd_master.chat.tools import ToolSet
from pd_master.errors import invalid
from pd_master.media.attachment import Attachments
from pd_master.serving.input_processor import InputProcessor

MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
# As the templates, vLLM and llama.cpp spell it.
_BUDGET_NAMES = (
    "thinking_budget",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
)

FunctionName = Annotated[str, Field(min_length=1, max_length=256)]


class FunctionCall(JsonBody):
    name: FunctionName
    arguments: str | dict[str, Any] = ""

    def parsed_arguments(self) -> Any:
        """Chat templates want the arguments as an object. Text that is not valid JSON is passed on unchanged."""
        if isinstance(self.arguments, str):
            with suppress(ValueError):
                return parse_json(self.arguments or "{}")
        return self.arguments


class AssistantToolCall(JsonBody):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.parsed_arguments()}
        return {"id": self.id, "type": self.type, "function": function}


class ChatMessage(RejectsUnsupported):
    refused = MESSAGE_FIELDS

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    refusal: str | None = None
    tool_calls: list[AssistantToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_assistant_content(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") == "assistant" and data.get("content") is None:
            return {**data, "content": data.get("refusal") or ""}
        return data

    def turn(self) -> Turn:
        turn: Turn = {"role": self.role.replace("developer", "system"), "content": self.content.text}
        for name in ("name", "tool_call_id"):
            if getattr(self, name) is not None:
                turn[name] = getattr(self, name)
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise invalid("messages", "a message's reasoning and reasoning_content differ; give one of them")
        if (reasoning := self.reasoning or self.reasoning_content) is not None:
            turn |= dict.fromkeys(REASONING_KEYS, reasoning)
        if self.tool_calls:
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return turn


class ToolFunction(RejectsUnsupported):
    refused = TOOL_FIELDS

    name: FunctionName
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False

    def as_given(self) -> dict[str, Any]:
        return self.model_dump(include=set(ToolFunction.model_fields), exclude_unset=True)


class Tool(RejectsUnsupported):
    refused = TOOL_FIELDS

    type: Literal["function"] = "function"
    function: ToolFunction


class ToolChoice(JsonBody):
    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None  # of the one function that must be called
    allowed: list[str] | None = None

    def among(self, functions: list[ToolFunction], *, parallel: bool) -> ToolSet:
        names = {function.name for function in functions}
        if len(names) < len(functions):
            raise invalid("tools", "two functions have the same name")
        allowed = {self.name} if self.name is not None else None if self.allowed is None else set(self.allowed)
        if self.mode == "required" and not (names and allowed != set()):
            raise invalid("tool_choice", "it needs tools, and of a kind that the client runs")
        if not names.issuperset(allowed or ()):
            raise invalid("tool_choice", "it names a function that is not among the tools")
        tools = [{"type": "function", "function": function.as_given()} for function in functions]
        return ToolSet(tools, self.mode, allowed, parallel and self.name is None)

    def for_responses(self) -> str | dict[str, Any]:
        if self.allowed is not None:
            tools = [{"type": "function", "name": name} for name in self.allowed]
            return {"type": "allowed_tools", "mode": self.mode, "tools": tools}
        return self.mode if self.name is None else {"type": "function", "name": self.name}


def _function_name(tool: Any) -> str | None:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function" | "custom", "name": str(name)}:
            return name
    return None


def _parse_tool_choice(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required":
            return ToolChoice(mode=value)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [*tools],
        }:
            return ToolChoice(mode=mode, allowed=list(filter(None, map(_function_name, tools))))
    if name := _function_name(value):
        return ToolChoice(mode="required", name=name)
    raise ValueError('must be "none", "auto", "required" or {"type": "function", "function": {"name": "..."}}')


class ToolOptions(JsonBody):
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(_parse_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | Tool),
    ] = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def tool_set(self, functions: list[ToolFunction]) -> ToolSet:
        return self.tool_choice.among(functions, parallel=self.parallel_tool_calls)


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatPromptOptions(ToolOptions):
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = Field(default=None, ge=-1, validation_alias=AliasChoices(*_BUDGET_NAMES))

    def conversation(self, messages: list[ChatMessage], processor: InputProcessor) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            raise invalid("continue_final_message", "it cannot go with add_generation_prompt")
        return Conversation(
            [message.turn() for message in messages],
            self.tool_set([tool.function for tool in self.tools]),
            self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            inserter=processor.placeholder_inserter(attachments_in(messages)),
            effort=self.reasoning_effort,
            thinking_budget=None if self.thinking_budget == -1 else self.thinking_budget,
        )


def attachments_in(messages: list[ChatMessage]) -> Attachments:
    numbered = enumerate(message.content.attachments for message in messages)
    return [(f"messages[{number}].content", each) for number, attachments in numbered for each in attachments]
