"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator
from functools import cached_property

from pd_master.api.dialects.openai import OpenAIFormatter, OpenAIRequest
from pd_master.api.fields.messages import ChatPromptOptions, Messages, attachments_in
from pd_master.api.fields.sampling import NumLogprobs
from pd_master.api.responses import Json
from pd_master.chat.reply_parser import ToolCall
from pd_master.errors import invalid
from pd_master.media.attachment import Attachments
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta, GenerationRequest, TokenLogprobs
from pd_master.text.tokenizer import Tokenizer


class ChatRequest(OpenAIRequest, ChatPromptOptions):
    messages: Messages
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def attachments(self) -> Attachments:
        return attachments_in(self.messages)

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        conversation = self.conversation(self.messages, processor)
        return self.chat_request(conversation, self.output_limit(None), self.constraint(), processor)

    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class ChatFormatter(OpenAIFormatter[ChatRequest]):
    body_type = ChatRequest
    id_prefix, full_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def events(self, delta: Delta) -> Iterator[Json]:
        """The role gets its own chunk: the official client counts the logprobs in a choice's first chunk twice."""
        if delta.index not in self._role_sent:
            self._role_sent.add(delta.index)
            role = {"delta": {"role": "assistant", "content": None if self.body.tools else ""}}
            choice = {**self._choice(Delta(delta.index, "", [], []), role), "logprobs": None}
            yield {**self._chunk_header, "choices": [choice]}
        yield from super().events(delta)

    def _full_content(self, delta: Delta) -> Json:
        content = delta.text or (None if delta.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(map(_tool_call, delta.tool_calls))
        return {"message": message}

    def _chunk_content(self, delta: Delta) -> Json:
        part: Json = {}
        # Empty content is left out: a client would join it to "", where a full reply with only tool calls has null.
        if delta.text or not self.body.tools or delta.finish_reason == "stop":
            part["content"] = delta.text
        if delta.reasoning:
            part["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            part["tool_calls"] = list(map(_tool_call_part, delta.tool_calls))
        return {"delta": part}

    def _logprobs(self, delta: Delta) -> Json:
        return {"content": logprob_entries(delta.logprobs, self.tokenizer), "refusal": None}

    @cached_property
    def _role_sent(self) -> set[int]:
        return set()


def logprob_entries(tokens: list[TokenLogprobs], tokenizer: Tokenizer) -> list[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    return [
        {**entry(token_id, logprobs.logprob), "top_logprobs": [entry(*other) for other in logprobs.top]}
        for token_id, logprobs, _ in tokens
        if logprobs
    ]


def _tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _tool_call_part(call: ToolCall) -> Json:
    """Clients join every string that the parts of a call repeat, so only the first has the id and the name."""
    return {"index": call.number, **(_tool_call(call) if call.begins else {"function": {"arguments": call.arguments}})}
