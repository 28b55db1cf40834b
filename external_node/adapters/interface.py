"""What an adapter is given to start its engine with, and what it must provide: a command, capabilities and tokens."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from llguidance import LLTokenizer

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import Capability, Logprobs
from baton_common.settings import EXTERNAL_CONTEXT_TOKENS, EngineKind, ExternalEngineSettings, NodeSettings
from baton_common.system import nvidia
from external_node.engine_client import ExternalEngineClient
from external_node.upstream_request import ExternalPrefillStart, ExternalRequest, ExternalToken

_SPARE_BYTES = 512 << 20  # of a GPU's free memory, which the driver takes before the engine measures it


@dataclass(frozen=True)
class EngineCommandLine:
    argv: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ExternalLaunchConfig:
    program: Path
    checkpoint: Checkpoint
    node: NodeSettings
    backend: ExternalEngineSettings
    port: int
    api_key: str
    folder: Path  # a private temporary folder, removed once the engine is ready

    @property
    def context_tokens(self) -> int:
        limit = self.checkpoint.max_model_len
        return limit if self.checkpoint.settings.max_model_len else min(limit, EXTERNAL_CONTEXT_TOKENS)

    @property
    def model(self) -> str:
        """A hub's model stays a name, since the engine knows best which of its files it needs."""
        checkpoint = self.checkpoint
        return checkpoint.name if checkpoint.commit else str((checkpoint.gguf_file or checkpoint.folder).absolute())

    @property
    def devices(self) -> list[str]:
        """The devices that --devices or --device names. If there are none, the engine chooses."""
        names = [name.strip() for name in (self.node.devices or self.node.device).split(",")]
        if other := next((name for name in names if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)), None):
            raise SetupError(f"With this backend a device is cpu or cuda:N, not {other!r}; it finds others itself.")
        return [name for name in names if name != "auto"]

    @cached_property
    def gpus(self) -> list[nvidia.GpuMemory]:
        if "cpu" in self.devices:
            return []
        gpus, numbers = nvidia.list_gpus(), [int(name[5:]) for name in self.devices if ":" in name]
        if self.devices and max(numbers, default=0) >= len(gpus):
            raise SetupError(f"There is no {self.devices[-1]}: nvidia-smi lists {len(gpus)} GPUs for this process.")
        return [gpus[number] for number in dict.fromkeys(numbers)] or gpus

    @property
    def visible_gpus_env(self) -> dict[str, str]:
        named = any(":" in name for name in self.devices)
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in self.gpus)} if named else {}

    @property
    def requested_utilization(self) -> float:
        return self.node.gpu_share

    @property
    def utilization(self) -> float:
        """Capped at what is free: a desktop takes a tenth of a small GPU, and an engine would refuse to start."""
        free = ((gpu.free_bytes - _SPARE_BYTES) / gpu.total_bytes for gpu in self.gpus[: self.node.ranks])
        return max(0.01, round(min([self.requested_utilization, *free]), 3))


def to_flags(options: Mapping[str, object]) -> list[str]:
    """None and False leave a flag out, and True gives it no value."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return [word for name, value in given.items() for word in ([name] if value is True else [name, str(value)])]


@dataclass(frozen=True)
class ExternalEngineInfo:
    version: str
    capabilities: frozenset[Capability]
    max_tokens: int  # the longest token log
    kv_tokens: int  # the size of its KV cache
    slots: int | None = None  # how many requests it takes at once, if Baton must limit them and their tokens
    min_kv_tokens: int | None = None  # if `kv_tokens` is a guess: the size to assume once the cache has run full


class ExternalEngineAdapter(ABC):
    backend: ClassVar[EngineKind]
    program: ClassVar[str]
    install_hint: ClassVar[str]  # how the user installs it
    owned_by: ClassVar[str]  # that field in its `/v1/models`, which identifies an engine at --backend-url
    reads_gguf: ClassVar[bool] = False  # an engine that does reads no other format
    settings: ClassVar[frozenset[str]]  # which of `selection._ENGINE_SETTINGS` its `command` passes on
    supports_cpu: ClassVar[bool] = True
    health_path: ClassVar[str] = "/health"  # a route that is cheap enough to poll every second
    max_allowed_ids: ClassVar[int] = sys.maxsize  # the longest `allowed_ids` that a request may have

    def __init__(self, client: ExternalEngineClient, vocabulary: LLTokenizer | None) -> None:
        self.client = client
        self.vocabulary = vocabulary

    @staticmethod
    @abstractmethod
    def command(launch: ExternalLaunchConfig) -> EngineCommandLine: ...

    @abstractmethod
    async def capabilities(self, launch: ExternalLaunchConfig | None) -> ExternalEngineInfo:
        """Asks the running engine. `launch` is None if Baton did not start it."""

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]:
        """The engine's own token ids for the text, with no special tokens added."""

    @abstractmethod
    def generate(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        """Yields at least one token, but may end before `max_tokens` or a stop id. Closing it aborts the request."""

    async def prompt_logprobs(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Logprobs]:
        """The logprobs of the prompt from its second token on. Only an engine with that ability is asked."""
        raise NotImplementedError
