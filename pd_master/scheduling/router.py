"""Chooses the nodes that prefill and decode a token log."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from baton_common.protocol.messages import CachedPrefix
from baton_common.settings import LocalPrefill, RoutingSettings, SelectorName
from pd_master.cluster.registry import NodeRecord, NodeRegistry, decoders_among
from pd_master.scheduling.cost_model import CostModel
from pd_master.scheduling.token_log import TokenLog

Cost: TypeAlias = Callable[[NodeRecord], float]  # what the log would cost there; see `cost_model`
Selector: TypeAlias = Callable[[Sequence[NodeRecord], Cost], NodeRecord]
_MAX_SESSIONS = 65536
_RECENT_LOGS = 16  # for each node


class RoundRobin:
    """Takes whoever has waited longest for a turn, which stays fair as candidates come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: WeakKeyDictionary[NodeRecord, int] = WeakKeyDictionary()

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        chosen = min(candidates, key=lambda node: self._last_turn.get(node, 0))
        self._last_turn[chosen] = next(self._turns)
        return chosen


class LeastCost:
    """Equals take turns."""

    def __init__(self) -> None:
        self._among_equals = RoundRobin()

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        costs = list(map(cost, candidates))
        least = min(costs)
        return self._among_equals([each for each, own in zip(candidates, costs, strict=True) if own <= least], cost)


class LeastLoad(LeastCost):
    """Prefill nodes are compared by prompt tokens, and all others by streams."""

    def __call__(self, candidates: Sequence[NodeRecord], cost: Cost) -> NodeRecord:
        if all(node.info.role == "prefill" for node in candidates):
            return super().__call__(candidates, lambda node: sum(node.assigned.values()))
        # The master's own count is ahead of the node's report in a burst.
        return super().__call__(candidates, lambda node: max(len(node.assigned), node.load.running))


def create_selector(name: SelectorName, randomness: random.Random) -> Selector:
    selectors: dict[SelectorName, Selector] = {
        SelectorName.CACHE_AWARE: LeastCost(),
        SelectorName.LEAST_LOAD: LeastLoad(),
        SelectorName.ROUND_ROBIN: RoundRobin(),
        SelectorName.RANDOM: lambda candidates, cost: randomness.choice(candidates),
    }
    return selectors[name]


@dataclass(frozen=True)
class Route:
    decoder: NodeRecord  # takes the log to its end
    prefill: NodeRecord | None = None  # computes the log so far, samples one token and hands the KV to the writer
    prefill_s: float = 0.0
    cached_prefix: CachedPrefix | None = None  # the writer's

    @property
    def prefiller(self) -> NodeRecord:
        return self.prefill or self.decoder

    @property
    def nodes(self) -> list[NodeRecord]:
        return [self.decoder] if self.prefill is None else [self.prefill, self.decoder]


@dataclass(frozen=True)
class CandidateNodes:
    decoders: list[NodeRecord]
    prefills: list[NodeRecord]

    @classmethod
    def of(cls, log: TokenLog, registry: NodeRegistry, numerics: str | None) -> "CandidateNodes":
        """If nodes of these numerics can finish the log, they alone are asked, since they give the very same tokens."""
        # Few open-ended logs get near the limit, so any node may take one, and gives it back if it outgrows the node.
        able = registry.fitting(log.next_length if log.open_ended else log.max_length)
        alike = [node for node in able if node.info.numerics == numerics]
        prefills = [node for node in registry.fitting(log.next_length) if node.info.role == "prefill"]
        if alike:
            prefills = [node for node in prefills if node.info.numerics == numerics]
        return cls(decoders_among(alike or able), prefills)


class Router:
    def __init__(self, settings: RoutingSettings, registry: NodeRegistry, select: Selector) -> None:
        self._limits = settings.limits
        self._may_read_locally = settings.local_prefill is LocalPrefill.AUTO
        self._registry = registry
        self._select = select
        self._sessions: OrderedDict[str, list[str]] = OrderedDict()  # the ids of the nodes that each last had

    def route(
        self, log: TokenLog, candidates: CandidateNodes, *, may_hand_off: bool, vacated: bool = False
    ) -> Route | None:
        """None means that every decode node is full for now. Those that are `vacated` have room, whatever they said."""
        decoders, prefills = candidates.decoders, candidates.prefills if may_hand_off and log.undivided else []
        ends_at_once = log.next_length == log.max_length  # its one token leaves nothing for decode to do
        if prefills and not vacated:
            room = log.next_length, len(log.answers)
            decoders = [each for each in decoders if each.info.role != "decode" or each.has_room_for(*room)]
        if not decoders and not ends_at_once:
            return None
        cost_model = CostModel(log, self._limits, self._registry, self._sessions.get(log.session_id or "", ()))
        if prefills and ends_at_once:
            willing = [each for each in decoders if each.info.role == "unified" or self._is_short(cost_model, each)]
            decoder, prefill = self._reader_among(list(dict.fromkeys(prefills + willing)), cost_model), None
        else:
            decoder, prefill = self._pair_among(decoders, prefills, cost_model)
        route = Route(decoder, prefill, cost_model.work_s(prefill or decoder), cost_model.cached_prefix(decoder))
        self._remember(log, route, cost_model)
        return route

    def _reader_among(self, nodes: list[NodeRecord], cost_model: CostModel) -> NodeRecord:
        return self._select(nodes, lambda node: cost_model.weighed(node, cost_model.reading_cost(node)))

    def _pair_among(
        self, decoders: list[NodeRecord], prefills: list[NodeRecord], cost_model: CostModel
    ) -> tuple[NodeRecord, NodeRecord | None]:
        """The best prefill node is the same for every writer that it reaches, so it is chosen first.

        A decode node that none reaches would stall its streams with a long prompt, so it gets one as a last resort.
        """
        decodes = [decoder for decoder in decoders if decoder.info.role == "decode"]
        cut_off = {decoder for decoder in decodes if prefills and not any(each.reaches(decoder) for each in prefills)}
        decoders = [each for each in decoders if each not in cut_off or self._is_short(cost_model, each)] or decoders
        prefills = [each for each in prefills if any(map(each.reaches, decodes))]
        prefill = self._reader_among(prefills, cost_model) if prefills else None
        remote_cost = cost_model.reading_cost(prefill) if prefill else 0.0

        def way_to(decoder: NodeRecord) -> tuple[float, NodeRecord | None]:
            if prefill is None or decoder.info.role != "decode" or decoder in cut_off:
                return cost_model.reading_cost(decoder), None
            handoff_cost = remote_cost + cost_model.handoff_cost(decoder)
            if self._is_short(cost_model, decoder) and (local_cost := cost_model.reading_cost(decoder)) <= handoff_cost:
                return local_cost, None
            return handoff_cost, prefill

        decoder = self._select(
            decoders, lambda each: cost_model.weighed(each, way_to(each)[0] + cost_model.writing_cost(each))
        )
        _, sender = way_to(decoder)
        if sender is not None and not sender.reaches(decoder):
            sender = self._reader_among([each for each in prefills if each.reaches(decoder)], cost_model)
        return decoder, sender

    def _is_short(self, cost_model: CostModel, decoder: NodeRecord) -> bool:
        return self._may_read_locally and cost_model.is_short_on(decoder)

    def _remember(self, log: TokenLog, route: Route, cost_model: CostModel) -> None:
        kept = 1 - 1 / (_RECENT_LOGS * len(self._registry))
        for node in self._registry:
            node.recent_s *= kept
        route.prefiller.recent_s += route.prefill_s
        if route.prefill is not None:
            route.decoder.recent_s += cost_model.handoff_cost(route.decoder)
        if log.session_id:
            self._sessions.pop(log.session_id, None)
            self._sessions[log.session_id] = [node.info.id for node in route.nodes]
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)
