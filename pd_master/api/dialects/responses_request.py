"""The body of OpenAI's `/v1/responses`. Its items and its kinds of tool become the messages and functions of a chat."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from pd_master.api.bodies import JsonBody, check_value_count
from pd_master.api.dialects.base import GenerationRequestBody
from pd_master.api.fields.content import Content, ContentParts
from pd_master.api.fields.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AssistantToolCall,
    ChatMessage,
    FunctionCall,
    FunctionName,
    ToolFunction,
    ToolOptions,
)
from pd_master.api.fields.sampling import NumLogprobs, SamplingOptions
from pd_master.api.fields.structured_output import JsonSchema, ResponseFormat, StructuredOutputs, single_constraint
from pd_master.api.fields.unsupported import unsupported
from pd_master.api.responses import Json
from pd_master.chat.conversation import Conversation
from pd_master.chat.json_values import to_json
from pd_master.chat.template import Effort
from pd_master.errors import RequestError, invalid
from pd_master.media.attachment import Attachments
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import GenerationRequest

_CALLS = "function_call", "custom_tool_call"
_RESULTS = "function_call_output", "custom_tool_call_output"
_REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    **dict.fromkeys(_CALLS, ("name",)),
    **dict.fromkeys(_RESULTS, ("output",)),
}
# What a hosted tool did in an earlier turn. Such tools are left out of the prompt, and so are their items.
_HOSTED_ENDINGS = "_call", "_call_output", "_search_output", "_list_tools"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


class InputItem(JsonBody):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str = ""
    name: FunctionName | None = None
    namespace: FunctionName | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: Content | None = None

    @property
    def parts(self) -> ContentParts:
        return (self.output if self.type in _RESULTS else self.content) or ContentParts("")

    def tool_call(self) -> AssistantToolCall:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        function = FunctionCall.model_construct(
            name=_function_name(self.namespace, self.name or ""), arguments=arguments
        )
        return AssistantToolCall(id=self.call_id, function=function)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class CustomFormat(JsonBody):
    type: Literal["text", "grammar"] = "text"
    syntax: str = "lark"
    definition: str = ""


class InnerTool(JsonBody):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = False
    format: CustomFormat = CustomFormat()

    def function(self, name: str) -> ToolFunction:
        """A custom tool takes free text, which becomes a function's one argument."""
        given = self.model_dump(include={"description", "parameters", "strict"}, exclude_unset=True)
        if self.type == "custom":
            grammar = self.format.definition and f"The input follows this {self.format.syntax} grammar:"
            description = "\n".join(filter(None, [self.description, grammar, self.format.definition]))
            given = {"description": description, "parameters": _CUSTOM_PARAMETERS}
        return ToolFunction.model_construct(name=name, **given)


class ResponsesTool(InnerTool):
    tools: list[InnerTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)  # those of a namespace


class OfferedTool(NamedTuple):
    tool: InnerTool
    namespace: str | None


class ResponsesTextOptions(JsonBody):
    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(JsonBody):
    effort: Effort | None = None


class ResponsesRequest(GenerationRequestBody, SamplingOptions, ToolOptions):
    input: Annotated[
        list[InputItem],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
    ] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    tools: list[ResponsesTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    text: ResponsesTextOptions = ResponsesTextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    max_output_tokens: PositiveInt | None = None
    top_logprobs: NumLogprobs = 0
    include: list[str] = Field(default=[], fail_fast=True)
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = Field(default={}, max_length=64)
    stream: bool = False
    _given: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        body = handler(data)
        body._given = {"input": _as_items(data.get("input")) or [], "tools": data.get("tools") or []}
        try:
            json.dumps(body._given, allow_nan=False)  # these are stored and sent back as they are
        except ValueError:
            raise ValueError("A number in input or tools is too large.") from None
        return body

    @property
    def given_items(self) -> list[Json]:
        items: list[Json] = self._given["input"]
        return items

    @property
    def given_tools(self) -> list[Json]:
        tools: list[Json] = self._given["tools"]
        return tools

    @cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """The tools that the model sees, by the names that it sees."""
        offered = {}
        for number, outer in enumerate(self.tools):
            namespace = outer.name if outer.type == "namespace" else None
            for tool in [
                each for each in (outer.tools if namespace else [outer]) if each.type in ("function", "custom")
            ]:
                if tool.name is None:
                    raise invalid(f"tools[{number}].name", "Field required")
                if (name := _function_name(namespace, tool.name)) in offered:
                    raise invalid("tools", "two functions have the same name")
                offered[name] = OfferedTool(tool, namespace)
        if len(offered) > MAX_TOOLS:
            raise invalid("tools", f"there may be at most {MAX_TOOLS}, with those in namespaces")
        return offered

    def insert_stored(self, earlier: list[Json], referred: dict[str, Json], limit_bytes: int, context: int) -> int:
        """Puts an earlier conversation before the input, and the items that it refers to in their places.

        The result must be within the limits of a body, as if the client had sent it all. Returns its size in bytes.
        """
        own = zip(self.input, self.given_items, strict=True)
        items = earlier + [referred[item.id] if item.type == "item_reference" else given for item, given in own]
        if len(items) > MAX_MESSAGES:
            raise invalid("previous_response_id", f"a conversation may have at most {MAX_MESSAGES} items")
        encoded = bytearray()
        for item in items:
            encoded += to_json(item).encode()
            if len(encoded) > limit_bytes:
                raise RequestError(413, "body_too_large", f"The conversation is larger than {limit_bytes:,} bytes.")
        check_value_count(bytes(encoded), context)
        self.set_input(items)
        return len(encoded)

    def set_input(self, items: list[Json]) -> None:
        self.input, self._given["input"] = list(map(InputItem.model_validate, items)), items

    def attachments(self) -> Attachments:
        items = [(number, item) for number, item in enumerate(self.input) if item.type in ("message", *_RESULTS)]
        return [(f"input[{number}]", each) for number, item in items for each in item.parts.attachments]

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        if "prompt" in (self.model_extra or {}):
            raise unsupported("prompt")
        conversation = Conversation(
            [message.turn() for message in self._messages()],
            self.tool_set([tool.function(name) for name, (tool, _) in self.offered.items()]),
            self.chat_template_kwargs,
            field_name="input",
            inserter=processor.placeholder_inserter(self.attachments()),
            effort=self.reasoning.effort,
        )
        from_format = self.text.format.constraint("text.format")
        constraint = single_constraint(from_format, *self.structured_outputs.constraints())
        return self.chat_request(conversation, self.max_output_tokens, constraint, processor)

    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def _messages(self) -> list[ChatMessage]:
        """An assistant's reasoning, text and tool calls are separate items here, but one message for a template."""
        messages = []
        for number, item in enumerate(self.input):
            if item.type not in _REQUIRED_FIELDS and item.type.endswith(_HOSTED_ENDINGS):
                continue
            if item.type not in _REQUIRED_FIELDS:
                raise invalid(f"input[{number}].type", f"it must be one of {', '.join(_REQUIRED_FIELDS)}")
            for name in _REQUIRED_FIELDS[item.type]:
                if getattr(item, name) is None:
                    raise invalid(f"input[{number}].{name}", "Field required")
            if item.type in _RESULTS:
                messages.append(ChatMessage(role="tool", content=item.parts, tool_call_id=item.call_id))
            elif item.type == "message" and item.role and item.role != "assistant":
                messages.append(ChatMessage(role=item.role, content=item.parts))
            else:
                _add_to_assistant(messages, item)
        if not messages:
            raise invalid("input", "Field required")
        system = [ChatMessage(role="system", content=ContentParts(self.instructions))] if self.instructions else []
        return system + messages


def _add_to_assistant(messages: list[ChatMessage], item: InputItem) -> None:
    if not messages or messages[-1].role != "assistant" or (messages[-1].content.text and item.type not in _CALLS):
        messages.append(ChatMessage(role="assistant", content=ContentParts("")))
    if item.type in _CALLS:
        messages[-1].tool_calls.append(item.tool_call())
    elif item.type == "reasoning":
        parts = item.parts if item.parts.text else item.summary or item.parts
        if parts.attachments:
            raise invalid("input", "reasoning can hold only text")
        messages[-1].reasoning_content = parts.text or None
    else:
        messages[-1].content = item.parts
