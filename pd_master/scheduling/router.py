"""Chooses the nodes that prefill and decode a token log."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from baton_common.protocol.messages import CachedPrefix
from baton_common.settings import LocalPrefillMode, RoutingPolicyName, RoutingSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry, decoders_among
from pd_master.scheduling.cost_model import RoutingCostModel
from pd_master.scheduling.token_log import TokenLog

Cost: TypeAlias = Callable[[NodeRecord], float]  # what the token log would cost on a node; see `cost_model`
Selector: TypeAlias = Callable[[Sequence[NodeRecord], Cost], NodeRecord]
_MAX_SESSIONS = 65536
_RECENT_LOGS = 16  # `recent_work_s` fades over this many routed logs per node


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


@dataclass(frozen=True)
class NodeRoute:
    decoder: NodeRecord
    # This node prefills the log, samples one token and hands the KV off. Without it, the decoder does its own prefill.
    remote_prefiller: NodeRecord | None = None
    prefill_s: float = 0.0
    cached_prefix: CachedPrefix | None = None  # what the decoder has cached, and so need not be sent

    @property
    def prefiller(self) -> NodeRecord:
        return self.remote_prefiller or self.decoder

    @property
    def nodes(self) -> list[NodeRecord]:
        return [self.decoder] if self.remote_prefiller is None else [self.remote_prefiller, self.decoder]


@dataclass(frozen=True)
class CandidateNodes:
    decoders: list[NodeRecord]
    prefillers: list[NodeRecord]

    @classmethod
    def of(cls, log: TokenLog, registry: NodeRegistry, numerics: str | None, version: int) -> "CandidateNodes":
        """Keeps to the given numerics class if one of its nodes can finish the log, since the tokens stay the same."""
        # Few open-ended logs get near the limit, so any node may take one, and gives it back if it outgrows the node.
        nodes = [node for node in registry.available(log.next_length) if node.info.weights_version == version]
        able = nodes if log.open_ended else [node for node in nodes if node.max_tokens >= log.max_length]
        alike = [node for node in able if node.info.numerics == numerics]
        prefillers = [node for node in nodes if node.role == "prefill"]
        if alike:
            prefillers = [node for node in prefillers if node.info.numerics == numerics]
        return cls(decoders_among(alike or able), prefillers)


class Router:
    def __init__(self, settings: RoutingSettings, registry: NodeRegistry, select: Selector) -> None:
        self._limits = settings.limits
        self._local_prefill_allowed = settings.local_prefill is LocalPrefillMode.AUTO
        self._registry = registry
        self._select = select
        self._sessions: OrderedDict[str, list[str]] = OrderedDict()  # the node ids of each session's last route

    def route(
        self, log: TokenLog, candidates: CandidateNodes, *, may_hand_off: bool, vacated: bool = False
    ) -> NodeRoute | None:
        """Returns None if every decoder is full. `vacated` says that a preemption has made room, not yet reported."""
        decoders = candidates.decoders
        prefillers = candidates.prefillers if may_hand_off and log.choices_identical else []
        ends_at_once = log.next_length == log.max_length  # only one token is wanted, so there is nothing to decode
        if prefillers and not vacated:
            room = log.next_length, len(log.outputs)
            decoders = [each for each in decoders if each.role != "decode" or each.has_room_for(*room)]
        if not decoders and not ends_at_once:
            return None
        costs = RoutingCostModel(log, self._limits, self._registry, self._sessions.get(log.session_id or "", ()))
        if prefillers and ends_at_once:
            local = [node for node in decoders if node.role == "unified" or self._prefills_locally(costs, node)]
            decoder, prefiller = self._select_prefiller(list(dict.fromkeys(prefillers + local)), costs), None
        else:
            decoder, prefiller = self._select_pair(decoders, prefillers, costs)
        route = NodeRoute(decoder, prefiller, costs.prefill_s(prefiller or decoder), costs.cached_prefix(decoder))
        self._remember(log, route, costs)
        return route

    def _select_prefiller(self, nodes: list[NodeRecord], costs: RoutingCostModel) -> NodeRecord:
        return self._select(nodes, lambda node: costs.adjusted_cost(node, costs.prefill_cost(node)))

    def _select_pair(
        self, decoders: list[NodeRecord], prefillers: list[NodeRecord], costs: RoutingCostModel
    ) -> tuple[NodeRecord, NodeRecord | None]:
        """Returns a decoder and its remote prefiller, if it needs one.

        The best prefiller is the same for every decoder that it reaches, so it is chosen first. A decode node that no
        prefiller reaches would stall its streams with a long prompt, so it gets one only as a last resort.
        """
        decode_nodes = [decoder for decoder in decoders if decoder.role == "decode"]
        cut_off = {node for node in decode_nodes if prefillers and not any(each.reaches(node) for each in prefillers)}
        decoders = [each for each in decoders if each not in cut_off or self._prefills_locally(costs, each)] or decoders
        prefillers = [each for each in prefillers if any(map(each.reaches, decode_nodes))]
        prefiller = self._select_prefiller(prefillers, costs) if prefillers else None
        remote_cost = costs.prefill_cost(prefiller) if prefiller else 0.0

        def plan_prefill(decoder: NodeRecord) -> tuple[float, NodeRecord | None]:
            if prefiller is None or decoder.role != "decode" or decoder in cut_off:
                return costs.prefill_cost(decoder), None
            handoff_cost = remote_cost + costs.handoff_cost(decoder)
            if self._prefills_locally(costs, decoder) and (local_cost := costs.prefill_cost(decoder)) <= handoff_cost:
                return local_cost, None
            return handoff_cost, prefiller

        def total_cost(decoder: NodeRecord) -> float:
            return costs.adjusted_cost(decoder, plan_prefill(decoder)[0] + costs.decode_cost(decoder))

        decoder = self._select(decoders, total_cost)
        _, sender = plan_prefill(decoder)
        if sender is not None and not sender.reaches(decoder):
            sender = self._select_prefiller([each for each in prefillers if each.reaches(decoder)], costs)
        return decoder, sender

    def _prefills_locally(self, costs: RoutingCostModel, decoder: NodeRecord) -> bool:
        return self._local_prefill_allowed and costs.suits_local_prefill(decoder)

    def _remember(self, log: TokenLog, route: NodeRoute, costs: RoutingCostModel) -> None:
        decay = 1 - 1 / (_RECENT_LOGS * len(self._registry))
        for node in self._registry:
            node.recent_work_s *= decay
        route.prefiller.recent_work_s += route.prefill_s
        if route.remote_prefiller is not None:
            route.decoder.recent_work_s += costs.handoff_cost(route.decoder)
        if log.session_id:
            self._sessions.pop(log.session_id, None)
            self._sessions[log.session_id] = [node.id for node in route.nodes]
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)
