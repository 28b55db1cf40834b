"""A line of `baton generate --input`, in either format: what it asks of the server, and what is written for it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

from baton.client.api_client import ApiClient

Record: TypeAlias = dict[str, Any]

STREAM_FIELDS = "stream", "stream_options"  # left out of a line's request, since its result is written whole


class LineOutcome(NamedTuple):
    record: Record
    error: str | None = None
    ignored_fields: str | None = None  # as the server lists them


class InputLine(ABC):
    problem: str | None  # why the line cannot be sent

    @property
    @abstractmethod
    def number(self) -> int: ...

    @property
    @abstractmethod
    def model(self) -> Any:
        """The model that the line itself names, or None."""

    @abstractmethod
    def identity(self) -> list[Any]:
        """All that decides the line's result. Its hash is in output files, so a change needs a new format version."""

    @abstractmethod
    async def ask(self, server: ApiClient, model: str | None) -> LineOutcome:
        """`model` is the run's. A `BatonError` is raised only for a fault that the other lines would meet too."""

    @abstractmethod
    def failure(self, message: str, code: str) -> LineOutcome: ...
