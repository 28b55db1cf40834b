"""The body of Anthropic's `/v1/messages`. Its content blocks become the messages of a chat."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import BodyWithModelName, GenerationRequestBody
from pd_master.api.fields.content import ContentParts, join_content
from pd_master.api.fields.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AssistantToolCall,
    ChatMessage,
    FunctionCall,
    FunctionName,
    ToolChoice,
    ToolFunction,
    attachments_in,
)
from pd_master.api.fields.sampling import SamplingOptions
from pd_master.api.fields.structured_output import JsonSchema, ResponseFormat
from pd_master.chat.conversation import Conversation
from pd_master.chat.template import Effort
from pd_master.media.attachment import Attachment, Attachments
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import GenerationRequest

# Claude Code starts its system prompt with this line, which differs in each request and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_EXAMPLE = '{"type": "text", "text": "..."}'


def _blocks(content: Any) -> list[Any]:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of content blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(block: Any) -> list[str | Attachment]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [text]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [Attachment.of_base64("image", data)]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [Attachment("image", url)]
        case {"type": "document", "source": {"content": content}} | {"type": "search_result", "content": content}:
            return [part for inner in _blocks(content) for part in _parts(inner)]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [name]
        case {"type": "redacted_thinking" | "server_tool_use"}:
            return []
        case {"type": str(kind)} if kind.endswith("_tool_result"):  # of a tool that Anthropic's servers ran
            return []
        case {"type": "document"}:
            raise ValueError("a document must be text; Baton reads no PDF")
    raise ValueError(f"a content block must be like {_EXAMPLE}")


def _as_chat(message: Any) -> list[ChatMessage]:
    """A tool's result is a block of the user's message here, and a message of its own for a template."""
    if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
        raise ValueError("a message must have the role user, assistant or system")
    results, calls, thoughts, parts = [], [], [], []
    for block in _blocks(message.get("content")):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = [part for each in _blocks(block.get("content") or "") for part in _parts(each)]
                content = join_content(["Error:", *result] if block.get("is_error") is True else result)
                results.append(ChatMessage(role="tool", content=content, tool_call_id=call_id))
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append(AssistantToolCall(id=call_id, function=FunctionCall(name=name, arguments=arguments)))
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case _:
                parts += _parts(block)
    if results and not parts:
        return results
    reasoning = "\n".join(thoughts) or None
    return [
        *results,
        ChatMessage(role=message["role"], content=join_content(parts), tool_calls=calls, reasoning=reasoning),
    ]


def _system_text(system: Any) -> str:
    parts = [part for block in _blocks(system) for part in _parts(block)]
    if len(texts := [part for part in parts if isinstance(part, str)]) < len(parts):
        raise ValueError("it can hold only text")
    return "\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


class AnthropicMessage(JsonBody):
    """Validates nothing. It only describes a message in the OpenAPI document."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class AnthropicTool(JsonBody):
    type: str = "custom"  # any other is a tool that Anthropic defines, and is left out
    name: FunctionName = "unnamed"
    description: str | None = None
    input_schema: JsonSchema = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    def function(self) -> ToolFunction:
        given = self.model_dump(include={"description", "strict"}, exclude_unset=True)
        return ToolFunction.model_construct(name=self.name, parameters=self.input_schema, **given)


class AnthropicToolChoice(JsonBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> ToolChoice:
        if self.type == "auto" or self.type == "none":
            return ToolChoice(mode=self.type)
        return ToolChoice(mode="required", name=self.name if self.type == "tool" else None)


class Thinking(JsonBody):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: PositiveInt | None = None


class OutputConfig(JsonBody):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class AnthropicPrompt(BodyWithModelName):
    """The fields that make the prompt, which are all that counting its tokens needs."""

    messages: list[Annotated[list[ChatMessage], BeforeValidator(_as_chat, json_schema_input_type=AnthropicMessage)]] = (
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    )
    system: Annotated[str, BeforeValidator(_system_text, json_schema_input_type=str | list[dict[str, Any]])] = ""
    tools: list[AnthropicTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def attachments(self) -> Attachments:
        numbered = enumerate(map(attachments_in, self.messages))
        return [(f"messages[{number}].content", each) for number, found in numbered for _, each in found]

    def conversation(self, processor: InputProcessor) -> Conversation:
        """A last message of the assistant's is the start of the answer."""
        messages = [ChatMessage(role="system", content=ContentParts(self.system))] if self.system else []
        messages += [message for group in self.messages for message in group]
        continues = messages[-1].role == "assistant" and bool(messages[-1].content.text) and not messages[-1].tool_calls
        functions = [tool.function() for tool in self.tools if tool.type == "custom"]
        return Conversation(
            [message.turn() for message in messages],
            self.tool_choice.as_chat().among(functions, parallel=not self.tool_choice.disable_parallel_tool_use),
            self.chat_template_kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            inserter=processor.placeholder_inserter(self.attachments()),
            effort=(self.output_config.effort or "medium") if self.thinks else "none",
            thinking_budget=self.thinking.budget_tokens if self.thinks else None,
        )


class MessagesRequest(AnthropicPrompt, GenerationRequestBody, SamplingOptions):
    max_tokens: PositiveInt | None = None
    output_format: ResponseFormat | None = None  # the earlier name of `output_config.format`
    stream: bool = False

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        answer = self.output_config.format or self.output_format
        constraint = answer.constraint("output_config.format") if answer else None
        return self.chat_request(self.conversation(processor), self.max_tokens, constraint, processor)
