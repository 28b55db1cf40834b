"""Ways to choose one of the nodes that could take a log."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from common.settings import SelectorName
from pd_master.registry import Member

Cost: TypeAlias = Callable[[Member], float]  # what the log would cost there; see `forecast`
Selector: TypeAlias = Callable[[Sequence[Member], Cost], Member]


class RoundRobin:
    """Takes whoever has waited longest for a turn, which stays fair as candidates come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: WeakKeyDictionary[Member, int] = WeakKeyDictionary()

    def __call__(self, candidates: Sequence[Member], cost: Cost) -> Member:
        chosen = min(candidates, key=lambda member: self._last_turn.get(member, 0))
        self._last_turn[chosen] = next(self._turns)
        return chosen


class LeastCost:
    """Equals take turns."""

    def __init__(self) -> None:
        self._among_equals = RoundRobin()

    def __call__(self, candidates: Sequence[Member], cost: Cost) -> Member:
        costs = list(map(cost, candidates))
        least = min(costs)
        return self._among_equals([each for each, own in zip(candidates, costs, strict=True) if own <= least], cost)


class LeastLoad(LeastCost):
    """Prefill nodes are compared by prompt tokens, and all others by streams."""

    def __call__(self, candidates: Sequence[Member], cost: Cost) -> Member:
        if all(member.info.role == "prefill" for member in candidates):
            return super().__call__(candidates, lambda member: sum(member.assigned.values()))
        # The master's own count is ahead of the node's report in a burst.
        return super().__call__(candidates, lambda member: max(len(member.assigned), member.load.running))


def create_selector(name: SelectorName, randomness: random.Random) -> Selector:
    selectors: dict[SelectorName, Selector] = {
        SelectorName.CACHE_AWARE: LeastCost(),
        SelectorName.LEAST_LOAD: LeastLoad(),
        SelectorName.ROUND_ROBIN: RoundRobin(),
        SelectorName.RANDOM: lambda candidates, cost: randomness.choice(candidates),
    }
    return selectors[name]
