"""What `/v1/completions` and `/v1/chat/completions` share."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, TypeVar

from pydantic import Field, NonNegativeInt

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationBody, StreamedReply
from pd_master.api.fields.sampling import ChoiceOptions
from pd_master.api.fields.structured_output import GuidedDecodingFields, ResponseFormat, StructuredOutputs, only_form
from pd_master.api.responses import Json
from pd_master.errors import invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.serving.request import Delta, by_choice, fold


class StreamOptions(JsonBody):
    include_usage: bool = False


class OpenAIRequest(GenerationBody, ChoiceOptions, GuidedDecodingFields):
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    max_new_tokens: NonNegativeInt | None = None  # lm-evaluation-harness passes on what its tasks say
    n_predict: int | None = Field(default=None, ge=-1)  # llama.cpp's, to which -1 is no limit
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_node_ids: bool = False

    def limit(self, default: int | None, *, may_be_zero: bool = False) -> tuple[int | None, str]:
        """The most tokens in an answer, and the field that says so."""
        fields = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
        field = next((name for name in fields if getattr(self, name) is not None), "max_tokens")
        max_tokens = getattr(self, field)
        if max_tokens == 0 and not may_be_zero:
            raise invalid(field, "it must be at least 1, except with echo")
        return default if max_tokens is None else None if max_tokens < 0 else max_tokens, field

    def form(self) -> OutputConstraint | None:
        forms = self.response_format.form("response_format"), *self.structured_outputs.forms(), *self.loose_forms()
        return only_form(*forms)

    def counts(self) -> tuple[int, int]:
        choices, candidates = super().counts()
        if self.stream and candidates > choices:
            raise invalid("best_of", "the best answers are known only at the end, so they cannot be streamed")
        return choices, candidates


Asked = TypeVar("Asked", bound=OpenAIRequest)


class OpenAIReply(StreamedReply[Asked]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    last_line = "data: [DONE]\n\n"

    def whole(self, deltas: list[Delta]) -> Json:
        answers = map(fold, by_choice(deltas))
        choices = [self._choice(answer, self._whole_content(answer)) for answer in answers]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[Json]:
        yield {**self._chunk_header, "choices": [self._choice(delta, self._chunk_content(delta))]}

    def closing(self) -> Iterator[Json]:
        if self.request.stream_options.include_usage:
            yield {**self._chunk_header, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_content(self, answer: Delta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    @cached_property
    def _header(self) -> Json:
        return {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.model_name,
        }

    @cached_property
    def _chunk_header(self) -> Json:
        usage = {"usage": None} if self.request.stream_options.include_usage else {}
        return {**self._header, "object": self.chunk_object, **usage}

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = None if self.request.top_count() is None else self._logprobs(delta)
        choice = {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self.request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self.request.return_node_ids:
            choice["node_ids"] = delta.node_ids
        return choice

    def _usage(self) -> Json:
        prompt, completion = self.trace.prompt_tokens or 0, self.trace.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.trace.cached_tokens},
        }
