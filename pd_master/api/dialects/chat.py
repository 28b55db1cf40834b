"""`/v1/chat/completions`."""

from collections.abc import Iterator
from functools import cached_property

from pd_master.api.dialects.openai import OpenAIReply, OpenAIRequest
from pd_master.api.fields.messages import ChatOptions, Messages, attachments_in
from pd_master.api.fields.sampling import TopCount
from pd_master.api.responses import Json
from pd_master.chat.tool_call_parser import ToolCall
from pd_master.errors import invalid
from pd_master.media.attachment import Attachment
from pd_master.serving.request import Delta, FieldNames, GenerationRequest, TokenLogprobs
from pd_master.serving.service import GenerationService
from pd_master.text.tokenizer import Tokenizer


class ChatRequest(OpenAIRequest, ChatOptions):
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def attachments(self) -> list[tuple[str, Attachment]]:
        return attachments_in(self.messages)

    def question(self, service: GenerationService) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        max_tokens, field = self.limit(None)
        names = FieldNames("messages", field)
        return self.answering(self.conversation(self.messages, service), max_tokens, names, self.form(), service)

    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class ChatReply(OpenAIReply[ChatRequest]):
    request_type = ChatRequest
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def events(self, delta: Delta) -> Iterator[Json]:
        """The role comes by itself: the official client counts the logprobs in a choice's first chunk twice."""
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            opening = {"delta": {"role": "assistant", "content": None if self.request.tools else ""}}
            choice = {**self._choice(Delta(delta.index, "", [], []), opening), "logprobs": None}
            yield {**self._chunk_header, "choices": [choice]}
        yield from super().events(delta)

    def _whole_content(self, answer: Delta) -> Json:
        content = answer.text or (None if answer.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["tool_calls"] = list(map(_call, answer.calls))
        return {"message": message}

    def _chunk_content(self, delta: Delta) -> Json:
        part: Json = {}
        # A client would join empty texts to "", where a whole reply with only calls has null.
        if delta.text or not self.request.tools or delta.finish_reason == "stop":
            part["content"] = delta.text
        if delta.reasoning:
            part["reasoning_content"] = delta.reasoning
        if delta.calls:
            part["tool_calls"] = [{"index": call.number, **_call(call)} for call in delta.calls]
        return {"delta": part}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": logprob_entries(delta.scored, self.tokenizer), "refusal": None}

    @cached_property
    def _begun(self) -> set[int]:
        return set()


def logprob_entries(tokens: list[TokenLogprobs], tokenizer: Tokenizer) -> list[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": logprob,
            "bytes": [*tokenizer.token_bytes(token_id)],
        }

    return [
        {
            **entry(token.token_id, token.logprobs.logprob),
            "top_logprobs": [entry(*other) for other in token.logprobs.top],
        }
        for token in tokens
        if token.logprobs
    ]


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
