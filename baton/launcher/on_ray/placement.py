"""Chooses the Ray host of each rank.

Ray's own strategies know nothing of pipeline stages, and leave a group that does not fit pending for ever. So the
hosts are chosen here, and Ray is only asked to reserve them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from baton.launcher.replicas import NoHostCapacity
from baton.launcher.settings import RayPlacementStrategy


@dataclass(frozen=True, order=True)
class RayResources:
    gpus: int = 0
    cpus: int = 0

    @classmethod
    def total(cls, parts: Iterable["RayResources"]) -> Self:
        parts = list(parts)
        return cls(sum(part.gpus for part in parts), sum(part.cpus for part in parts))

    def __sub__(self, other: "RayResources") -> "RayResources":
        return RayResources(self.gpus - other.gpus, self.cpus - other.cpus)

    def holds(self, other: "RayResources") -> bool:
        return other.gpus <= self.gpus and other.cpus <= self.cpus

    def __str__(self) -> str:
        amounts = [("CPU", self.cpus), *([("GPU", self.gpus)] if self.gpus else [])]
        return " and ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in amounts)


@dataclass(frozen=True)
class Raylet:
    id: str
    address: str
    total: RayResources


@dataclass(frozen=True)
class RayNodeDemand:
    ranks: Sequence[RayResources]
    tp: int
    first_address: str | None = None  # where rank 0 must be


def place(
    shapes: Sequence[RayNodeDemand], free: Mapping[Raylet, RayResources], placement: RayPlacementStrategy
) -> list[list[Raylet]]:
    """Returns, for each node, the raylet of each of its ranks. Raises `NoHostCapacity` unless all nodes fit."""
    needs = [RayResources.total(shape.ranks) for shape in shapes]
    left, chosen = dict(free), {}
    for index in sorted(range(len(shapes)), key=needs.__getitem__, reverse=True):  # largest node first
        chosen[index] = _place_node(shapes[index], left, placement)
        if len(chosen[index]) < len(shapes[index].ranks):
            ranks = sum(len(shape.ranks) for shape in shapes)
            offer = ", ".join(f"{room} on {raylet.address}" for raylet, room in free.items()) or "nothing"
            pinned = f", with rank 0 on {address}" if (address := shapes[index].first_address) else ""
            raise NoHostCapacity(
                f"Too few resources on Ray: {ranks} more {'rank needs' if ranks == 1 else 'ranks need'} "
                f"{RayResources.total(needs)}{pinned}, but beside --master-cpus it has {offer} free."
            )
    return [chosen[index] for index in range(len(shapes))]


def _place_node(
    shape: RayNodeDemand, free: dict[Raylet, RayResources], placement: RayPlacementStrategy
) -> list[Raylet]:
    """Places the ranks that fit. Ties go to the emptiest host, so that one host's failure takes few nodes."""
    chosen: list[Raylet] = []
    while waiting := shape.ranks[len(chosen) :]:
        allowed = [raylet for raylet in free if chosen or shape.first_address in (None, raylet.address)]
        fitting = {raylet: count for raylet in allowed if (count := _fitting(waiting, free[raylet]))}
        if not fitting:
            break
        in_stage = len(chosen) % shape.tp
        if placement is RayPlacementStrategy.SPREAD:
            of_stage, of_node = Counter(chosen[len(chosen) - in_stage :]), Counter(chosen)
            raylet, count = max(fitting, key=lambda each: (-of_stage[each], -of_node[each], free[each])), 1
        else:
            raylet = max(fitting, key=lambda each: (fitting[each], free[each]))
            count = fitting[raylet]
            split = (in_stage + count) % shape.tp
            if split < count and any(
                _fitting(waiting[count - split :], free[each]) >= shape.tp for each in free.keys() - {raylet}
            ):
                count -= split  # another host can hold all ranks of that pipeline stage
        free[raylet] -= RayResources.total(waiting[:count])
        chosen += [raylet] * count
    return chosen


def _fitting(ranks: Sequence[RayResources], room: RayResources) -> int:
    """How many of the first `ranks` fit in `room`."""
    return sum(left.holds(RayResources()) for left in accumulate(ranks, RayResources.__sub__, initial=room)) - 1
