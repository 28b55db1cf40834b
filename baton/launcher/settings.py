"""The flags that only `baton serve` has."""

from dataclasses import dataclass
from enum import StrEnum

from baton_common.settings import setting


class RayPlacementStrategy(StrEnum):
    PACK = "pack"
    SPREAD = "spread"


@dataclass(frozen=True)
class RoleParallelSettings:
    prefill_tp: int | None = setting(None, "--tp for the prefill nodes only.", min=1, max=256)
    prefill_pp: int | None = setting(None, "--pp for the prefill nodes only.", min=1, max=256)
    decode_tp: int | None = setting(None, "--tp for the decode nodes only.", min=1, max=256)
    decode_pp: int | None = setting(None, "--pp for the decode nodes only.", min=1, max=256)


@dataclass(frozen=True)
class RaySettings:
    ray_address: str | None = setting(None, "Run the nodes on this Ray cluster.", metavar="auto|HOST:PORT")
    ray_placement: RayPlacementStrategy = setting(
        RayPlacementStrategy.PACK, "Put a node's ranks on as few hosts as possible, or as many."
    )
    master_cpus: int = setting(1, "Cores of this host that Ray and the nodes leave to the master.", min=0)
