"""The two halves of a dialect: a body that becomes a `GenerationRequest`, and a reply that turns deltas into JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

from pd_master.api.fields.unsupported import RejectsUnsupported
from pd_master.api.responses import Json, error_body
from pd_master.errors import RequestError
from pd_master.media.attachment import Attachments
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta, GenerationRequest


class BodyWithModelName(RejectsUnsupported):
    """A request body that may name the model and bring files."""

    model: str | None = None

    def attachments(self) -> Attachments:
        return []


class GenerationRequestBody(BodyWithModelName):
    @abstractmethod
    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        """Runs on a worker thread, once the attachments are loaded."""


BodyT = TypeVar("BodyT", bound=GenerationRequestBody)


class ReplyFormatter(ABC, Generic[BodyT]):
    """Formats one request's deltas in a dialect. It does no I/O."""

    body_type: ClassVar[type[GenerationRequestBody]]

    def __init__(self, body: BodyT, processor: InputProcessor, trace: RequestTrace) -> None:
        self.body = body
        self.model_name = body.model or processor.model_names[0]
        self.tokenizer = processor.tokenizer
        self.trace = trace

    @abstractmethod
    def full(self, deltas: list[Delta]) -> Json: ...

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return error_body(error)


class StreamFormatter(ReplyFormatter[BodyT]):
    """A reply that is sent as server-sent events if its body's `stream` is set."""

    terminator: ClassVar[str] = ""
    repeats_logprobs: ClassVar[bool] = False  # whether later events have the logprobs of earlier tokens again

    def first_events(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[Json]: ...

    def idle_events(self) -> Iterator[Json]:
        """Events that add nothing to the reply, and show the client that it is still on its way."""
        yield from ()

    def skip_idle_events(self, times: int) -> None:
        """Takes the state that a resumed stream had from so many calls of `idle_events`."""
        if times:
            list(self.idle_events())

    def last_events(self) -> Iterator[Json]:
        yield from ()

    def error_events(self, error: RequestError) -> Iterator[Json]:
        yield self.error_body(error)

    def frame(self, event: Json, data: str) -> str:
        return f"data: {data}\n\n"
