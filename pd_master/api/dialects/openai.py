"""What `/v1/completions` and `/v1/chat/completions` share."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import ClassVar, TypeVar

from pydantic import Field, NonNegativeInt

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationRequestBody, StreamFormatter
from pd_master.api.fields.sampling import ChoiceOptions
from pd_master.api.fields.structured_output import GuidedFields, ResponseFormat, StructuredOutputs, single_constraint
from pd_master.api.responses import Json
from pd_master.errors import invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.serving.request import Delta, by_choice, merge_deltas


class StreamOptions(JsonBody):
    include_usage: bool = False


class OpenAIRequest(GenerationRequestBody, ChoiceOptions, GuidedFields):
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    max_new_tokens: NonNegativeInt | None = None  # lm-evaluation-harness passes on what its tasks say
    n_predict: int | None = Field(default=None, ge=-1)  # llama.cpp's name, where -1 means no limit
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_node_ids: bool = False

    def output_limit(self, default: int | None, *, may_be_zero: bool = False) -> int | None:
        fields = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
        field = next((name for name in fields if getattr(self, name) is not None), "max_tokens")
        max_tokens = getattr(self, field)
        if max_tokens == 0 and not may_be_zero:
            raise invalid(field, "it must be at least 1, except with echo")
        return default if max_tokens is None else None if max_tokens < 0 else max_tokens

    def constraint(self) -> OutputConstraint | None:
        from_format = self.response_format.constraint("response_format")
        return single_constraint(from_format, *self.structured_outputs.constraints(), *self.guided_constraints())

    def n_and_best_of(self) -> tuple[int, int]:
        n, best_of = super().n_and_best_of()
        if self.stream and best_of > n:
            raise invalid("best_of", "the best answers are known only at the end, so they cannot be streamed")
        return n, best_of


BodyT = TypeVar("BodyT", bound=OpenAIRequest)


class OpenAIFormatter(StreamFormatter[BodyT]):
    id_prefix: ClassVar[str]
    full_object: ClassVar[str]
    chunk_object: ClassVar[str]
    terminator = "data: [DONE]\n\n"

    def full(self, deltas: list[Delta]) -> Json:
        merged = map(merge_deltas, by_choice(deltas))
        choices = [self._choice(delta, self._full_content(delta)) for delta in merged]
        return {**self._header, "object": self.full_object, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[Json]:
        if delta.finish_reason is not None:
            self._finished.add(delta.index)
        yield {**self._chunk_header, "choices": [self._choice(delta, self._chunk_content(delta))]}

    def idle_events(self) -> Iterator[Json]:
        """An empty chunk of a choice that is still open, since some clients take a chunk's first choice unchecked."""
        yield from self.events(Delta(next(index for index in count() if index not in self._finished), "", [], []))

    def last_events(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield {**self._chunk_header, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _full_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    @cached_property
    def _finished(self) -> set[int]:
        return set()

    @cached_property
    def _header(self) -> Json:
        return {
            "id": self.trace.new_reply_id(f"{self.id_prefix}-"),
            "created": self.trace.created_at,
            "model": self.model_name,
        }

    @cached_property
    def _chunk_header(self) -> Json:
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        return {**self._header, "object": self.chunk_object, **usage}

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = None if self.body.num_logprobs() is None else self._logprobs(delta)
        choice = {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self.body.return_node_ids:
            choice["node_ids"] = delta.node_ids
        return choice

    def _usage(self) -> Json:
        prompt, completion = self.trace.prompt_tokens or 0, self.trace.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.trace.usage_cached_tokens},
        }
