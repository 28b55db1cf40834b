"""The body of `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationBody
from pd_master.api.fields.content import Content, ContentParts
from pd_master.api.fields.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AssistantToolCall,
    Function,
    FunctionCall,
    Message,
    ToolOptions,
)
from pd_master.api.fields.sampling import SamplingOptions, TopCount
from pd_master.api.fields.structured_output import ResponseFormat, StructuredOutputs, only_form
from pd_master.api.fields.unsupported import CheckedFields, unsupported
from pd_master.chat.conversation import Conversation
from pd_master.errors import invalid
from pd_master.media.attachment import Attachment
from pd_master.serving.request import FieldNames, GenerationRequest
from pd_master.serving.service import GenerationService

_NEEDED = {"message": ("role", "content"), "function_call": ("name",), "function_call_output": ("output",)}


class InputItem(JsonBody):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str = ""
    name: str | None = Field(default=None, min_length=1, max_length=256)
    arguments: str = ""
    output: Content | None = None

    @property
    def parts(self) -> ContentParts:
        return (self.output if self.type == "function_call_output" else self.content) or ContentParts("")


def _items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _ToolKind(JsonBody):
    type: Literal["function"]


class FlatTool(Function, _ToolKind):
    """Its type is checked first, so that a built-in tool is not told that it lacks a name."""


class TextOptions(CheckedFields):
    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(JsonBody):
    effort: str | None = None


class ResponsesRequest(GenerationBody, SamplingOptions, ToolOptions):
    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_items, json_schema_input_type=str | list[InputItem]),
    ]
    instructions: str | None = None
    tools: list[FlatTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    max_output_tokens: PositiveInt | None = None
    top_logprobs: TopCount = 0
    include: list[str] = Field(default=[], fail_fast=True)
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = Field(default={}, max_length=64)
    stream: bool = False

    def attachments(self) -> list[tuple[str, Attachment]]:
        shown = [(number, item) for number, item in enumerate(self.input) if item.type != "function_call"]
        return [(f"input[{number}]", each) for number, item in shown for each in item.parts.attachments]

    def question(self, service: GenerationService) -> GenerationRequest:
        if self.reasoning.effort is not None:
            raise unsupported("reasoning.effort")
        if "prompt" in (self.model_extra or {}):
            raise unsupported("prompt")
        turns = [message.turn() for message in self._messages()]
        tool_set, placer = self.tool_set([*self.tools]), service.placer([each for _, each in self.attachments()])
        conversation = Conversation(turns, tool_set, self.chat_template_kwargs, field_name="input", placer=placer)
        form = only_form(self.text.format.form("text.format"), *self.structured_outputs.forms())
        names = FieldNames("input", "max_output_tokens")
        return self.answering(conversation, self.max_output_tokens, names, form, service)

    def top_count(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def _messages(self) -> list[Message]:
        """An assistant's reasoning, text and calls are separate items here, and one message to a template."""
        messages = [Message(role="system", content=ContentParts(self.instructions))] if self.instructions else []
        for number, item in enumerate(self.input):
            for name in _NEEDED.get(item.type, ()):
                if getattr(item, name) is None:
                    raise invalid(f"input[{number}].{name}", "Field required")
            if item.type == "function_call_output":
                messages.append(Message(role="tool", content=item.parts, tool_call_id=item.call_id))
            elif item.type == "message" and item.role and item.role != "assistant":
                messages.append(Message(role=item.role, content=item.parts))
            else:
                _add_to_assistant(messages, item)
        return messages


def _add_to_assistant(messages: list[Message], item: InputItem) -> None:
    if not messages or messages[-1].role != "assistant" or (messages[-1].content.text and item.type != "function_call"):
        messages.append(Message(role="assistant", content=ContentParts("")))
    if item.type == "function_call":
        function = FunctionCall(name=item.name or "", arguments=item.arguments)
        messages[-1].tool_calls.append(AssistantToolCall(id=item.call_id, function=function))
    elif item.type == "reasoning":
        if item.parts.attachments:
            raise invalid("input", "reasoning can hold only text")
        messages[-1].reasoning_content = item.content.text if item.content else None
    else:
        messages[-1].content = item.parts
