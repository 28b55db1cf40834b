"""The reply of OpenAI's `/v1/responses`: a list of items, each opened, filled and closed by events.

Without streaming, the client gets the response that the last of those events holds.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pd_master.api.bodies import parse_json
from pd_master.api.dialects.base import StreamFormatter
from pd_master.api.dialects.chat import logprob_entries
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.responses import Json
from pd_master.chat.reply_parser import ToolCall
from pd_master.errors import RequestError
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta, FinishReason, TokenLogprobs


def response_id_of(item_id: str) -> str:
    """An item's id is its kind, its response's digits and its place, so the store needs no index of items."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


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
    repeats_logprobs = True

    def __init__(self, body: ResponsesRequest, processor: InputProcessor, trace: RequestTrace) -> None:
        super().__init__(body.with_defaults(processor.sampling_defaults), processor, trace)
        self.id = self.trace.new_reply_id("resp_")
        self.response: Json = {}  # as it ended
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # the items that are closed
        self._open: _OpenOutputItem | None = None
        self._call: tuple[Json, list[str]] | None = None  # the open call's item, and its arguments so far
        self._held_logprobs: list[TokenLogprobs] = []  # of the tokens whose text is still held back
        self._tokens = self._reasoning_tokens = 0
        self._finish_reason: FinishReason | None = None

    def full(self, deltas: list[Delta]) -> Json:
        for _ in itertools.chain(*map(self.events, deltas), self.last_events()):
            pass
        return self.response

    def in_progress(self) -> Json:
        return self._response("in_progress")

    def cancel(self) -> None:
        list(self._close("incomplete"))
        self.response = self._response("cancelled", usage=self._usage())

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self.in_progress())
        yield self._event("in_progress", response=self.in_progress())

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

    def idle_events(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.in_progress())

    def skip_idle_events(self, times: int) -> None:
        self._sequence_numbers = itertools.count(next(self._sequence_numbers) + times)

    def last_events(self) -> Iterator[Json]:
        status = "incomplete" if self._finish_reason == "length" else "completed"
        if self._open is None and self._call is None and not self._output:
            yield from self._append_text("output_text", "")
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response = self._response(status, incomplete_details=details, usage=self._usage())
        yield self._event(status, response=self.response)

    def error_events(self, error: RequestError) -> Iterator[Json]:
        """The official client raises an exception at the first of these events, because it has an `error` key."""
        described = {"code": error.code, "message": error.message, "param": error.param}
        yield {**self._event("error"), "type": "error", **described, **self.error_body(error)}
        self.response = self._response("failed", error={**described, "code": "server_error"})
        yield self._event("failed", response=self.response)

    def frame(self, event: Json, data: str) -> str:
        return f"event: {event['type']}\ndata: {data}\n\n"

    def _append_text(self, kind: Literal["output_text", "reasoning_text"], text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _OpenOutputItem(kind, self._item_id("msg" if kind == "output_text" else "rs"))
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
        tool, namespace = self.body.offered[part.name]
        is_custom = tool.type == "custom"
        if part.begins:
            yield from self._close("completed")
            kind = (
                {"type": "custom_tool_call", "input": ""} if is_custom else {"type": "function_call", "arguments": ""}
            )
            item = {"id": self._item_id("ctc" if is_custom else "fc"), **kind, "call_id": part.id, "name": tool.name}
            self._call = item | ({"namespace": namespace} if namespace else {}), []
            yield self._item_event("output_item.added", item={**self._call[0], "status": "in_progress"})
        assert self._call is not None
        item, fragments = self._call
        fragments.append(part.arguments)
        if part.arguments and not is_custom:
            yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=part.arguments)
        if part.ends:
            yield from self._close_call("completed")

    def _close_call(self, status: str) -> Iterator[Json]:
        if self._call is None:
            return
        (item, fragments), self._call = self._call, None
        if item["type"] == "function_call":
            done = {"name": item["name"], "arguments": "".join(fragments)}
            yield self._item_event("function_call_arguments.done", item_id=item["id"], **done)
        else:
            done = {"input": _custom_input("".join(fragments))}
            yield self._item_event("custom_tool_call_input.delta", item_id=item["id"], delta=done["input"])
            yield self._item_event("custom_tool_call_input.done", item_id=item["id"], **done)
        yield from self._finish({**item, "status": status, **done})

    def _item_id(self, kind: str) -> str:
        return f"{kind}_{self.id.removeprefix('resp_')}_{len(self._output)}"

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
            "id": self.id,
            "object": "response",
            "created_at": self.trace.created_at,
            "model": self.model_name,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **body.model_dump(include=echoed | {"previous_response_id", "store", "background"}),
            "tools": body.given_tools,
            "tool_choice": choice.for_responses(),
            "text": {"format": body.text.format.as_given()},
            "truncation": "disabled",
            **outcome,
        }

    def _usage(self) -> Json:
        prompt, completion = self.trace.prompt_tokens or 0, self.trace.completion_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self.trace.usage_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + completion,
        }


def _custom_input(arguments: str) -> str:
    """The model calls a custom tool as a function whose one argument is the input."""
    with suppress(ValueError):
        match parse_json(arguments):
            case {"input": str(text)}:
                return text
    return arguments
