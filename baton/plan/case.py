"""The input of one simulation: a load, a speed profile, and a split of the nodes into roles."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from baton.bench.workload import BenchRequest
from baton.plan.profile import SpeedProfile
from baton_common.errors import SetupError
from baton_common.protocol.messages import RoleName
from baton_common.settings import RoutingSettings

MAX_NODES = 1024


class RoleSplit(NamedTuple):
    prefill: int = 0
    decode: int = 0
    unified: int = 0
    balanced: bool = False  # with --auto-balance, these counts are only the initial ones

    @classmethod
    def parse(cls, text: str) -> "RoleSplit":
        if match := re.fullmatch(r"([1-9][0-9]{0,3})(?:\+([1-9][0-9]{0,3}))?", text.replace(" ", "")):
            split = cls(int(match[1]), int(match[2])) if match[2] else cls(unified=int(match[1]))
            if split.nodes <= MAX_NODES:
                return split
        raise SetupError(
            f"--split takes PREFILL+DECODE or a number of unified nodes, up to {MAX_NODES}, not {text!r:.50}."
        )

    @classmethod
    def all_of(cls, nodes: int) -> list["RoleSplit"]:
        return [cls(unified=nodes), *(cls(prefill, nodes - prefill) for prefill in range(1, nodes))]

    @classmethod
    def even(cls, nodes: int) -> "RoleSplit":
        return cls(nodes // 2, nodes - nodes // 2) if nodes > 1 else cls(unified=1)

    @property
    def nodes(self) -> int:
        return self.prefill + self.decode + self.unified

    @property
    def roles(self) -> list[RoleName]:
        counts: dict[RoleName, int] = {"prefill": self.prefill, "decode": self.decode, "unified": self.unified}
        return [role for role, count in counts.items() for _ in range(count)]

    def __str__(self) -> str:
        if self.unified:
            return f"{self.unified} unified"
        return f"{self.nodes} auto-balanced" if self.balanced else f"{self.prefill}+{self.decode}"


@dataclass(frozen=True)
class SimulationCase:
    split: RoleSplit
    rate: float | None
    requests: list[BenchRequest]
    profile: SpeedProfile
    routing: RoutingSettings
    caching: bool = True
