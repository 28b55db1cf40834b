"""All that an adapter needs to write its engine's command."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import EXTERNAL_CONTEXT_TOKENS, GPU_UTILIZATION, BackendSettings, NodeSettings
from baton_common.system import nvidia

_SPARE_BYTES = 512 << 20  # of what is free on a card: the driver takes it before the engine counts


@dataclass(frozen=True)
class EngineCommand:
    words: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchConfig:
    program: Path
    checkpoint: Checkpoint
    node: NodeSettings
    backend: BackendSettings
    port: int
    api_key: str
    folder: Path  # private, and there until the engine is ready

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
        """Those that were named. Without any, the engine chooses."""
        names = [name.strip() for name in (self.node.devices or self.node.device).split(",")]
        if other := next((name for name in names if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name)), None):
            raise SetupError(f"With this back end a device is cpu or cuda:N, not {other!r}; it finds others itself.")
        return [name for name in names if name != "auto"]

    @cached_property
    def cards(self) -> list[nvidia.GpuMemory]:
        if "cpu" in self.devices:
            return []
        cards, numbers = nvidia.cards(), [int(name[5:]) for name in self.devices if ":" in name]
        if self.devices and max(numbers, default=0) >= len(cards):
            raise SetupError(f"There is no {self.devices[-1]}: nvidia-smi lists {len(cards)} GPUs for this process.")
        return [cards[number] for number in dict.fromkeys(numbers)] or cards

    @property
    def visible_cards(self) -> dict[str, str]:
        named = any(":" in name for name in self.devices)
        return {"CUDA_VISIBLE_DEVICES": ",".join(card.name for card in self.cards)} if named else {}

    @property
    def asked_utilization(self) -> float:
        return GPU_UTILIZATION if self.node.gpu_memory_utilization is None else self.node.gpu_memory_utilization

    @property
    def utilization(self) -> float:
        """No more than is free: a desktop takes a tenth of a small card, and an engine would refuse to start."""
        free = ((card.free_bytes - _SPARE_BYTES) / card.total_bytes for card in self.cards[: self.node.ranks])
        return max(0.01, round(min([self.asked_utilization, *free]), 3))


def flags(options: Mapping[str, object]) -> list[str]:
    """None and False leave a flag out, and True gives it no value."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return [word for name, value in given.items() for word in ([name] if value is True else [name, str(value)])]
