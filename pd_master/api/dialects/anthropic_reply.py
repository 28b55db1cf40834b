"""The reply of Anthropic's `/v1/messages`: content blocks, each opened, filled and closed by events."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from pd_master.api.bodies import parse_json
from pd_master.api.dialects.anthropic_request import MessagesRequest
from pd_master.api.dialects.base import StreamFormatter
from pd_master.api.responses import Json, anthropic_error_body
from pd_master.errors import RequestError
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "baton"  # clients send back only thinking that has one, and Baton checks none
# The type of each kind of block's deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesFormatter(StreamFormatter[MessagesRequest]):
    body_type = MessagesRequest

    def __init__(self, body: MessagesRequest, processor: InputProcessor, trace: RequestTrace) -> None:
        super().__init__(body, processor, trace)
        self._id = self.trace.new_reply_id("msg_")
        self._blocks: list[tuple[Json, list[str]]] = []  # each as it was opened, with its text. The last is still open.
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def full(self, deltas: list[Delta]) -> Json:
        for _ in chain(*map(self.events, deltas)):
            pass
        return self._message([_filled(block, "".join(fragments)) for block, fragments in self._blocks])

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return anthropic_error_body(error)

    def first_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([])}

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning and self.body.thinks:
            yield from self._append({"type": "thinking", "thinking": "", "signature": ""}, delta.reasoning)
        if delta.text:
            yield from self._append({"type": "text", "text": ""}, delta.text)
        for call in delta.tool_calls:
            block = {"type": "tool_use", "id": call.id.replace("call_", "toolu_"), "name": call.name, "input": {}}
            yield from self._append(block, call.arguments)
        if delta.finish_reason is not None:
            reason = "stop_sequence" if delta.stop_string else _STOP_REASONS[delta.finish_reason]
            self._ending = {"stop_reason": reason, "stop_sequence": delta.stop_string}

    def idle_events(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def last_events(self) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def frame(self, event: Json, data: str) -> str:
        return f"event: {event['type']}\ndata: {data}\n\n"

    def _append(self, block: Json, text: str) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1][0] != block:
            yield from self._close()
            self._blocks.append((block, []))
            yield self._block_event("start", content_block=block)
        if text:
            self._blocks[-1][1].append(text)
            kind, field = _DELTAS[block["type"]]
            yield self._block_event("delta", delta={"type": kind, field: text})

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            if self._blocks[-1][0]["type"] == "thinking":
                yield self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
            yield self._block_event("stop")

    def _block_event(self, name: str, **content: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **content}

    def _message(self, content: list[Json]) -> Json:
        header = {"id": self._id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**header, "content": content, **self._ending, "usage": self._usage()}

    def _usage(self) -> Json:
        """Unlike OpenAI's, these input tokens leave out the cached ones."""
        return {
            "input_tokens": (self.trace.prompt_tokens or 0) - self.trace.usage_cached_tokens,
            "cache_read_input_tokens": self.trace.usage_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.trace.completion_tokens,
        }


def _filled(block: Json, text: str) -> Json:
    if block["type"] == "thinking":
        return {**block, "thinking": text, "signature": _SIGNATURE}
    if block["type"] == "tool_use":
        with suppress(ValueError):  # they are JSON, but may be too deep or hold a number that is too large
            arguments = parse_json(text)
            json.dumps(arguments, allow_nan=False)
            return {**block, "input": arguments}
    return {"type": "text", "text": text}
