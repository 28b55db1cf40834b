"""The reply of `/v1/responses`: a list of items, each opened, filled and closed by events.

A whole reply is what the last of those events holds.
"""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pd_master.api.dialects.base import StreamedReply
from pd_master.api.dialects.chat import logprob_entries
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.responses import Json
from pd_master.chat.tool_call_parser import ToolCall
from pd_master.errors import RequestError
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.request import Delta, FinishReason, TokenLogprobs
from pd_master.serving.service import GenerationService


@dataclass
class _OpenText:
    """A message or a reasoning item, while it is written. Either has one part."""

    kind: Literal["output_text", "reasoning_text"]
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        extras = {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == "output_text" else {}
        return {"type": self.kind, "text": "".join(self.pieces), **extras}

    def item(self, status: str, content: list[Json]) -> Json:
        own = (
            {"type": "message", "role": "assistant"}
            if self.kind == "output_text"
            else {"type": "reasoning", "summary": []}
        )
        return {"id": self.id, **own, "status": status, "content": content}


class ResponsesReply(StreamedReply[ResponsesRequest]):
    request_type = ResponsesRequest

    def __init__(self, request: ResponsesRequest, service: GenerationService, trace: RequestTrace) -> None:
        super().__init__(request.with_defaults(service.sampling_defaults), service, trace)
        self._id, self._created_at = _new_id("resp"), int(time.time())
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # the items that are closed
        self._open: _OpenText | None = None
        self._unshown: list[TokenLogprobs] = []  # tokens whose text is still held back
        self._tokens = self._reasoning_tokens = 0
        self._finish_reason: FinishReason | None = None

    def whole(self, deltas: list[Delta]) -> Json:
        (last,) = deque(itertools.chain(*map(self.events, deltas), self.closing()), maxlen=1)
        response: Json = last["response"]
        return response

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def events(self, delta: Delta) -> Iterator[Json]:
        self._finish_reason = delta.finish_reason
        self._tokens += len(delta.token_ids)
        self._unshown += delta.scored
        if delta.reasoning:
            self._reasoning_tokens, self._unshown = self._tokens, []
            yield from self._write("reasoning_text", delta.reasoning)
        if delta.text:
            yield from self._write("output_text", delta.text)
        for call in delta.calls:
            yield from self._call(call)

    def closing(self) -> Iterator[Json]:
        status = "incomplete" if self._finish_reason == "length" else "completed"
        if self._open is None and not self._output:
            yield from self._write("output_text", "")
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._event(status, response=self._response(status, incomplete_details=details, usage=self._usage()))

    def failure(self, error: RequestError) -> Iterator[Json]:
        """The official client raises at the first, for its `error` key."""
        described = {"code": error.code, "message": error.message, "param": error.param}
        yield {**self._event("error"), "type": "error", **described, **self.error_body(error)}
        yield self._event("failed", response=self._response("failed", error={**described, "code": "server_error"}))

    def frame(self, event: Json, data: str) -> str:
        return f"event: {event['type']}\ndata: {data}\n\n"

    def _write(self, kind: Literal["output_text", "reasoning_text"], text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _OpenText(kind, _new_id("msg" if kind == "output_text" else "rs"))
            yield self._item_event("output_item.added", item=self._open.item("in_progress", []))
            yield self._part_event("content_part.added", part=self._open.part())
        logprobs, self._unshown = logprob_entries(self._unshown, self.tokenizer), []
        self._open.pieces.append(text)
        self._open.logprobs += logprobs
        yield self._part_event(f"{kind}.delta", delta=text, logprobs=logprobs)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is not None:
            part = self._open.part()
            yield self._part_event(f"{self._open.kind}.done", text=part["text"], logprobs=self._open.logprobs)
            yield self._part_event("content_part.done", part=part)
            yield from self._finish(self._open.item(status, [part]))
            self._open = None

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close("completed")
        self._unshown = []
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._item_event("output_item.added", item={**item, "status": "in_progress", "arguments": ""})
        yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=call.arguments)
        yield self._item_event(
            "function_call_arguments.done", item_id=item["id"], name=call.name, arguments=call.arguments
        )
        yield from self._finish({**item, "status": "completed", "arguments": call.arguments})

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
        request, choice = self.request, self.request.tool_choice
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model_name,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
            **request.model_dump(include=repeated),
            "tools": [{"type": tool.type, **tool.as_given()} for tool in request.tools],
            "tool_choice": choice.mode if choice.name is None else {"type": "function", "name": choice.name},
            "text": {"format": request.text.format.as_given()},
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
