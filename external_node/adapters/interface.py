"""What Baton must know of an engine: how to start it, what it can do, and how it continues token ids."""

import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from llguidance import LLTokenizer

from common.messages import Ability, Score
from common.settings import Backend
from external_node.connection import Connection
from external_node.launch import Command, Launch
from external_node.leg import Begun, Draw, Leg


@dataclass(frozen=True)
class Traits:
    """Of one running engine."""

    version: str
    abilities: frozenset[Ability]
    max_tokens: int  # the longest token log
    kv_tokens: int
    seats: int | None = None  # the requests that it takes at once, if Baton has to count them and their tokens
    least_kv_tokens: int | None = None  # if `kv_tokens` is a guess: what the pool has, should it ever run out


class Adapter(ABC):
    backend: ClassVar[Backend]
    program: ClassVar[str]
    advice: ClassVar[str]  # how to install it
    owner: ClassVar[str]  # as its `/v1/models` has it
    reads_gguf: ClassVar[bool] = False  # and then nothing else
    settings: ClassVar[frozenset[str]]  # which of those that `fitness` lists its `command` maps
    suits_cpus: ClassVar[bool] = True
    health_path: ClassVar[str] = "/health"  # to be asked often
    most_listed: ClassVar[int] = sys.maxsize  # tokens in a leg's `only`

    def __init__(self, connection: Connection, vocabulary: LLTokenizer | None) -> None:
        self.connection = connection
        self.vocabulary = vocabulary

    @staticmethod
    @abstractmethod
    def command(launch: Launch) -> Command: ...

    @abstractmethod
    async def traits(self, launch: Launch | None) -> Traits:
        """Without a launch, the engine ran already."""

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]:
        """Without special tokens."""

    @abstractmethod
    def draws(self, leg: Leg) -> AsyncGenerator[Begun | Draw]:
        """The next tokens: at least one, though it may end before `count` or a stop id. Closing it stops the engine."""

    async def prompt_scores(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Score]:
        """From the second token on. It is asked only of an engine that has the ability."""
        raise NotImplementedError
