"""What an exchange needs from a dialect. A reply does no I/O: deltas go in, and JSON comes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

from pd_master.api.fields.unsupported import CheckedFields
from pd_master.api.responses import Json, error_body
from pd_master.errors import RequestError
from pd_master.media.attachment import Attachment
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.request import Delta, GenerationRequest
from pd_master.serving.service import GenerationService


class GenerationBody(CheckedFields):
    model: str | None = None

    def attachments(self) -> list[tuple[str, Attachment]]:
        """Each with the name of its field. They are loaded before the question is asked for."""
        return []

    @abstractmethod
    def question(self, service: GenerationService) -> GenerationRequest: ...


Asked = TypeVar("Asked", bound=GenerationBody)


class Reply(ABC, Generic[Asked]):
    request_type: ClassVar[type[GenerationBody]]

    def __init__(self, request: Asked, service: GenerationService, trace: RequestTrace) -> None:
        self.request = request
        self.model_name = request.model or service.model_name
        self.tokenizer = service.tokenizer
        self.trace = trace

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return error_body(error)


class StreamedReply(Reply[Asked]):
    """It is streamed if its request's `stream` is set."""

    last_line: ClassVar[str] = ""

    def opening(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[Json]: ...

    def closing(self) -> Iterator[Json]:
        yield from ()

    def failure(self, error: RequestError) -> Iterator[Json]:
        yield self.error_body(error)

    def frame(self, event: Json, data: str) -> str:
        return f"data: {data}\n\n"
