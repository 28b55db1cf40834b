"""What Baton must know of an engine: how to start it, what it can do, and how it continues token ids."""

import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from llguidance import LLTokenizer

from baton_common.protocol.messages import Ability, Logprobs
from baton_common.settings import BackendName
from external_node.adapters.launch import EngineCommand, LaunchConfig
from external_node.engine_client import EngineClient
from external_node.upstream_request import UpstreamRequest, UpstreamStarted, UpstreamToken


@dataclass(frozen=True)
class EngineCapabilities:
    """Of one running engine."""

    version: str
    abilities: frozenset[Ability]
    max_tokens: int  # the longest token log
    kv_tokens: int
    seats: int | None = None  # the requests that it takes at once, if Baton has to count them and their tokens
    least_kv_tokens: int | None = None  # if `kv_tokens` is a guess: what the pool has, should it ever run out


class EngineAdapter(ABC):
    backend: ClassVar[BackendName]
    program: ClassVar[str]
    advice: ClassVar[str]  # how to install it
    owner: ClassVar[str]  # as its `/v1/models` has it
    reads_gguf: ClassVar[bool] = False  # and then nothing else
    settings: ClassVar[frozenset[str]]  # which of those that `fitness` lists its `command` maps
    suits_cpus: ClassVar[bool] = True
    health_path: ClassVar[str] = "/health"  # to be asked often
    most_listed: ClassVar[int] = sys.maxsize  # tokens in a leg's `only`

    def __init__(self, connection: EngineClient, vocabulary: LLTokenizer | None) -> None:
        self.connection = connection
        self.vocabulary = vocabulary

    @staticmethod
    @abstractmethod
    def command(launch: LaunchConfig) -> EngineCommand: ...

    @abstractmethod
    async def traits(self, launch: LaunchConfig | None) -> EngineCapabilities:
        """Without a launch, the engine ran already."""

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]:
        """Without special tokens."""

    @abstractmethod
    def draws(self, leg: UpstreamRequest) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        """The next tokens: at least one, though it may end before `count` or a stop id. Closing it stops the engine."""

    async def prompt_scores(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Logprobs]:
        """From the second token on. It is asked only of an engine that has the ability."""
        raise NotImplementedError
