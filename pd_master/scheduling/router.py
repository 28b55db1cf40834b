"""Chooses the nodes that prefill and decode a token log."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from baton_common.protocol.messages import CachedPrefix
from baton_common.settings import LocalPrefillMode, RoutingSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry, decoders_among
from pd_master.scheduling.cost_model import RoutingCostModel
from pd_master.scheduling.hybrid import FULL, HybridPolicy, NodePair
from pd_master.scheduling.selectors import Selector
from pd_master.scheduling.token_log import TokenLog

_LOCAL_COST_FACTOR = 0.7  # speeds are known only roughly, so a close call should avoid the handoff
_SOONER = 0.6  # a prompt moves if it then takes at most this share of the time that it would have
_MAX_SESSIONS = 65536
_RECENT_LOGS = 16  # `recent_work_s` fades over this many routed logs per node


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
    keepers: list[NodeRecord]  # the prefillers that could finish the log themselves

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
        return cls(
            decoders_among(alike or able), prefillers, [node for node in alike or able if node.role == "prefill"]
        )


class Router:
    def __init__(
        self, settings: RoutingSettings, registry: NodeRegistry, select: Selector, is_prefill_busy: Callable[[], bool]
    ) -> None:
        self._limits = settings.limits
        is_hybrid = settings.local_prefill is LocalPrefillMode.AUTO
        self.hybrid = HybridPolicy(settings.limits, registry, select, is_prefill_busy) if is_hybrid else None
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
        if is_split := prefillers and not vacated and all(node.role != "prefill" for node in decoders):
            decoders = _with_room(log, decoders)
        costs = RoutingCostModel(log, self._limits, self._registry, self._sessions.get(log.session_id or "", ()))
        if prefillers and ends_at_once:
            local = [node for node in decoders if node.role == "unified" or self._prefills_locally(costs, node)]
            pair: NodePair | None = NodePair(self._select_prefiller(list(dict.fromkeys(prefillers + local)), costs))
        else:
            pair = self._select_pair(decoders, prefillers, costs) if decoders else None
        if self.hybrid and is_split:
            pair = self.hybrid.choose(pair, decoders, _with_room(log, candidates.keepers), costs)
        return pair and self._remembered(log, pair, costs)

    def reroute(self, log: TokenLog, route: NodeRoute, candidates: Callable[[], CandidateNodes]) -> NodeRoute | None:
        """Returns a better route, if a handoff's decoder has filled up while the prompt waited for its prefiller."""
        if not self.hybrid or route.decoder.step_fullness(self._limits) <= FULL:
            return None
        nodes, costs = candidates(), RoutingCostModel(log, self._limits, self._registry)
        pair = self.hybrid.review(
            NodePair(route.decoder, route.prefiller), _with_room(log, nodes.decoders), nodes.keepers, costs
        )
        return pair and NodeRoute(*pair, route.prefill_s, costs.cached_prefix(pair.decoder))

    def take_over(
        self,
        node: NodeRecord,
        log: TokenLog,
        donor: NodeRecord,
        candidates: Callable[[], CandidateNodes],
        *,
        is_under_way: bool,
    ) -> NodeRoute | None:
        """Returns a route on which that node does the rest of the donor's prefill, if it would finish much sooner.

        A prefill that `is_under_way` waits for no other, and any other for the donor's whole backlog.
        """
        assert self.hybrid is not None
        costs = RoutingCostModel(log, self._limits, self._registry)
        left = costs.pooled_tokens(donor), len(log)
        within_s = _SOONER * min(donor.load.backlog_s, costs.compute_s(donor, *left) if is_under_way else math.inf)
        if costs.compute_s(node, *left) > within_s:  # which is quick to tell
            return None
        nodes = candidates()
        decoders, keepers = _with_room(log, nodes.decoders), _with_room(log, nodes.keepers)
        if node not in decoders + keepers or (prefill_s := costs.prefill_s(node)) > within_s:
            return None
        pair = NodePair(node)
        if log.choices_identical and log.next_length < log.max_length:
            pair = self.hybrid.pair_for(node, decoders, keepers, costs, self.hybrid.stream_nodes(costs.mean_position))
        return NodeRoute(*pair, prefill_s, costs.cached_prefix(pair.decoder))

    def _select_prefiller(self, nodes: list[NodeRecord], costs: RoutingCostModel) -> NodeRecord:
        return self._select(nodes, lambda node: costs.adjusted_cost(node, costs.prefill_cost(node)))

    def _select_pair(
        self, decoders: list[NodeRecord], prefillers: list[NodeRecord], costs: RoutingCostModel
    ) -> NodePair:
        """Chooses by role.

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
            if (
                self._prefills_locally(costs, decoder)
                and (local_cost := _LOCAL_COST_FACTOR * costs.prefill_cost(decoder)) <= handoff_cost
            ):
                return local_cost, None
            return handoff_cost, prefiller

        def total_cost(decoder: NodeRecord) -> float:
            return costs.adjusted_cost(decoder, plan_prefill(decoder)[0] + costs.decode_cost(decoder))

        decoder = self._select(decoders, total_cost)
        _, sender = plan_prefill(decoder)
        if sender is not None and not sender.reaches(decoder):
            sender = self._select_prefiller([each for each in prefillers if each.reaches(decoder)], costs)
        return NodePair(decoder, sender)

    def _prefills_locally(self, costs: RoutingCostModel, decoder: NodeRecord) -> bool:
        return self.hybrid is not None and costs.suits_local_prefill(decoder)

    def _remembered(self, log: TokenLog, pair: NodePair, costs: RoutingCostModel) -> NodeRoute:
        route = NodeRoute(*pair, costs.prefill_s(pair.prefiller or pair.decoder), costs.cached_prefix(pair.decoder))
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
        return route


def _with_room(log: TokenLog, nodes: list[NodeRecord]) -> list[NodeRecord]:
    """A unified node has a queue of its own for what does not fit yet."""
    return [node for node in nodes if node.role == "unified" or node.has_room_for(log.next_length, len(log.outputs))]
