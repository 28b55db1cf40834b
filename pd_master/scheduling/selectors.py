"""The policies of `--selector`, each of which picks one of several nodes."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from baton_common.settings import RoutingPolicyName
from pd_master.cluster.registry import NodeRecord

Cost: TypeAlias = Callable[[NodeRecord], float]  # what the token log would cost on a node; see `cost_model`
Selector: TypeAlias = Callable[[Sequence[NodeRecord], Cost], NodeRecord]


class RoundRobin:
    """Picks the node that has waited longest for a turn, which stays fair as candidates come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: WeakKeyDictionary[NodeRecord, int] = WeakKeyDictionary()

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        chosen = min(candidates, key=lambda node: self._last_turn.get(node, 0))
        self._last_turn[chosen] = next(self._turns)
        return chosen


class LeastCost:
    """Picks the cheapest node. Nodes of equal cost take turns."""

    def __init__(self) -> None:
        self._among_equals = RoundRobin()

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        costs = list(map(cost, candidates))
        least = min(costs)
        return self._among_equals([each for each, own in zip(candidates, costs, strict=True) if own <= least], cost)


class LeastLoad(LeastCost):
    """Prefill nodes are compared by prompt tokens, and all others by streams."""

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        if all(node.role == "prefill" for node in candidates):
            return super().__call__(candidates, lambda node: sum(node.assigned.values()))
        return super().__call__(candidates, lambda node: node.sequences)


def create_selector(name: RoutingPolicyName, randomness: random.Random) -> Selector:
    selectors: dict[RoutingPolicyName, Selector] = {
        RoutingPolicyName.CACHE_AWARE: LeastCost(),
        RoutingPolicyName.LEAST_LOAD: LeastLoad(),
        RoutingPolicyName.ROUND_ROBIN: RoundRobin(),
        RoutingPolicyName.RANDOM: lambda candidates, cost: randomness.choice(candidates),
    }
    return selectors[name]
