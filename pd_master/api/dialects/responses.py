"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

The reply is a list of items, each opened, filled and closed by events. Without streaming, the client gets the response
that the last of those events holds.
"""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationRequestBody, StreamFormatter
from pd_master.api.dialects.chat import logprob_entries
from pd_master.api.fields.content import Content, ContentParts
from pd_master.api.fields.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AssistantToolCall,
    ChatMessage,
    ToolFunction,
    ToolOptions,
)
from pd_master.api.fields.sampling import NumLogprobs, SamplingOptions
from pd_master.api.fields.structured_output import ResponseFormat, StructuredOutputs, single_constraint
from pd_master.api.fields.unsupported import RejectsUnsupported, unsupported
from pd_master.api.responses import Json
from pd_master.chat.conversation import Conversation
from pd_master.chat.reply_parser import ToolCall
from pd_master.chat.template import Effort
from pd_master.errors import RequestError, invalid
from pd_master.media.attachment import Attachments
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta, FinishReason, GenerationRequest, TokenLogprobs

_REQUIRED_FIELDS = {"message": ("role", "content"), "function_call": ("name",), "function_call_output": ("output",)}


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


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _ToolType(JsonBody):
    type: Literal["function"]


class ResponsesTool(ToolFunction, _ToolType):
    """A tool of the Responses API. Its type is checked first, so that a built-in tool is not told it lacks a name."""


class ResponsesTextOptions(RejectsUnsupported):
    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(JsonBody):
    effort: Effort | None = None


class ResponsesRequest(GenerationRequestBody, SamplingOptions, ToolOptions):
    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
    ]
    instructions: str | None = None
    tools: list[ResponsesTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    text: ResponsesTextOptions = ResponsesTextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    max_output_tokens: PositiveInt | None = None
    top_logprobs: NumLogprobs = 0
    include: list[str] = Field(default=[], fail_fast=True)
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = Field(default={}, max_length=64)
    stream: bool = False

    def attachments(self) -> Attachments:
        items = [(number, item) for number, item in enumerate(self.input) if item.type != "function_call"]
        return [(f"input[{number}]", each) for number, item in items for each in item.parts.attachments]

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        if "prompt" in (self.model_extra or {}):
            raise unsupported("prompt")
        turns = [message.turn() for message in self._messages()]
        tool_set, inserter = self.tool_set([*self.tools]), processor.placeholder_inserter(self.attachments())
        conversation = Conversation(
            turns,
            tool_set,
            self.chat_template_kwargs,
            field_name="input",
            inserter=inserter,
            effort=self.reasoning.effort,
        )
        from_format = self.text.format.constraint("text.format")
        constraint = single_constraint(from_format, *self.structured_outputs.constraints())
        return self.chat_request(conversation, self.max_output_tokens, constraint, processor)

    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def _messages(self) -> list[ChatMessage]:
        """An assistant's reasoning, text and tool calls are separate items here, but one message for a template."""
        messages = [ChatMessage(role="system", content=ContentParts(self.instructions))] if self.instructions else []
        for number, item in enumerate(self.input):
            for name in _REQUIRED_FIELDS.get(item.type, ()):
                if getattr(item, name) is None:
                    raise invalid(f"input[{number}].{name}", "Field required")
            if item.type == "function_call_output":
                messages.append(ChatMessage(role="tool", content=item.parts, tool_call_id=item.call_id))
            elif item.type == "message" and item.role and item.role != "assistant":
                messages.append(ChatMessage(role=item.role, content=item.parts))
            else:
                _add_to_assistant(messages, item)
        return messages


def _add_to_assistant(messages: list[ChatMessage], item: InputItem) -> None:
    if not messages or messages[-1].role != "assistant" or (messages[-1].content.text and item.type != "function_call"):
        messages.append(ChatMessage(role="assistant", content=ContentParts("")))
    if item.type == "function_call":
        function = {"name": item.name or "", "arguments": item.arguments}
        messages[-1].tool_calls.append(AssistantToolCall.model_validate({"id": item.call_id, "function": function}))
    elif item.type == "reasoning":
        if item.parts.attachments:
            raise invalid("input", "reasoning can hold only text")
        messages[-1].reasoning_content = item.content.text if item.content else None
    else:
        messages[-1].content = item.parts


@dataclass
class _OpenOutputItem:
    """The message or reasoning item that is being generated. Either kind has exactly one content part."""

    kind: Literal["output_text", "reasoning_text"]
    id: str
    fragments: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        extras = {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == "output_text" else {}
        return {"type": self.kind, "text": "".join(self.fragments), **extras}

    def item(self, status: str, content: list[Json]) -> Json:
        if self.kind == "output_text":
            return {"id": self.id, "type": "message", "role": "assistant", "status": status, "content": content}
        return {"id": self.id, "type": "reasoning", "summary": [], "status": status, "content": content}


class ResponsesFormatter(StreamFormatter[ResponsesRequest]):
    body_type = ResponsesRequest

    def __init__(self, body: ResponsesRequest, processor: InputProcessor, trace: RequestTrace) -> None:
        super().__init__(body.with_defaults(processor.sampling_defaults), processor, trace)
        self._id, self._created_at = _new_id("resp"), int(time.time())
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # the items that are closed
        self._open: _OpenOutputItem | None = None
        self._call: tuple[Json, list[str]] | None = None  # the open call's item, and its arguments so far
        self._held_logprobs: list[TokenLogprobs] = []  # of the tokens whose text is still held back
        self._tokens = self._reasoning_tokens = 0
        self._finish_reason: FinishReason | None = None

    def full(self, deltas: list[Delta]) -> Json:
        (last,) = deque(itertools.chain(*map(self.events, deltas), self.last_events()), maxlen=1)
        response: Json = last["response"]
        return response

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def events(self, delta: Delta) -> Iterator[Json]:
        self._finish_reason = delta.finish_reason
        self._tokens += len(delta.token_ids)
        self._held_logprobs += delta.logprobs
        if delta.reasoning:
            self._reasoning_tokens, self._held_logprobs = self._tokens, []
            yield from self._append_text("reasoning_text", delta.reasoning)
        if delta.text:
            yield from self._append_text("output_text", delta.text)
        for call in delta.tool_calls:
            yield from self._tool_call(call)

    def last_events(self) -> Iterator[Json]:
        status = "incomplete" if self._finish_reason == "length" else "completed"
        if self._open is None and self._call is None and not self._output:
            yield from self._append_text("output_text", "")
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._event(status, response=self._response(status, incomplete_details=details, usage=self._usage()))

    def error_events(self, error: RequestError) -> Iterator[Json]:
        """The official client raises an exception at the first of these events, because it has an `error` key."""
        described = {"code": error.code, "message": error.message, "param": error.param}
        yield {**self._event("error"), "type": "error", **described, **self.error_body(error)}
        yield self._event("failed", response=self._response("failed", error={**described, "code": "server_error"}))

    def frame(self, event: Json, data: str) -> str:
        return f"event: {event['type']}\ndata: {data}\n\n"

    def _append_text(self, kind: Literal["output_text", "reasoning_text"], text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _OpenOutputItem(kind, _new_id("msg" if kind == "output_text" else "rs"))
            yield self._item_event("output_item.added", item=self._open.item("in_progress", []))
            yield self._part_event("content_part.added", part=self._open.part())
        logprobs, self._held_logprobs = logprob_entries(self._held_logprobs, self.tokenizer), []
        self._open.fragments.append(text)
        self._open.logprobs += logprobs
        yield self._part_event(f"{kind}.delta", delta=text, logprobs=logprobs)

    def _close(self, status: str) -> Iterator[Json]:
        yield from self._close_call("incomplete")
        if self._open is not None:
            part = self._open.part()
            yield self._part_event(f"{self._open.kind}.done", text=part["text"], logprobs=self._open.logprobs)
            yield self._part_event("content_part.done", part=part)
            yield from self._finish(self._open.item(status, [part]))
            self._open = None

    def _tool_call(self, part: ToolCall) -> Iterator[Json]:
        self._held_logprobs = []
        if part.begins:
            yield from self._close("completed")
            item = {"id": _new_id("fc"), "type": "function_call", "call_id": part.id, "name": part.name}
            self._call = item, []
            yield self._item_event("output_item.added", item={**item, "status": "in_progress", "arguments": ""})
        assert self._call is not None
        item, fragments = self._call
        if part.arguments:
            fragments.append(part.arguments)
            yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=part.arguments)
        if part.ends:
            yield from self._close_call("completed")

    def _close_call(self, status: str) -> Iterator[Json]:
        if self._call is not None:
            (item, fragments), self._call = self._call, None
            done = {"name": item["name"], "arguments": "".join(fragments)}
            yield self._item_event("function_call_arguments.done", item_id=item["id"], **done)
            yield from self._finish({**item, "status": status, **done})

    def _finish(self, item: Json) -> Iterator[Json]:
        yield self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _event(self, name: str, **content: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **content}

    def _item_event(self, event: str, **content: Any) -> Json:
        return self._event(event) | {"output_index": len(self._output), **content}

    def _part_event(self, event: str, **content: Any) -> Json:
        assert self._open is not None
        return self._item_event(event, item_id=self._open.id, content_index=0, **content)

    def _response(self, status: str, **outcome: Any) -> Json:
        body, choice = self.body, self.body.tool_choice
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model_name,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
            **body.model_dump(include=echoed),
            "tools": [{"type": tool.type, **tool.as_given()} for tool in body.tools],
            "tool_choice": choice.for_responses(),
            "text": {"format": body.text.format.as_given()},
            "store": False,
            "truncation": "disabled",
            **outcome,
        }

    def _usage(self) -> Json:
        prompt, completion = self.trace.prompt_tokens or 0, self.trace.completion_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.trace.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + completion,
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
