"""When a request's route leaves the roles: `--local-prefill auto`.

While a cluster has room, roles hold: prompts go to prefill nodes, and streams are spared their long steps. But a
strict split wastes whichever side is idle. So once a prompt would queue, or the decode nodes begin to fill, every node
competes for the whole request, as unified nodes do. A decode node then prefills in its streams' slack, and a prefill
node keeps the stream.

Two cases call for a handoff all the same. If the ITL SLO is tight, a single stream shrinks all of a node's chunks. So
while prefill is busy, streams are packed onto as few nodes as will hold them, decode nodes first, and every other node
hands its streams to those: the split follows the load, request by request. And a prefill node that shares its cores
with a decode node keeps no stream, since two batches would read the weights twice where one reads them once.

Whether a decoder can take a stream is known only when the prompt's turn comes, so the choice is reviewed then.
"""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.cost_model import RoutingCostModel
from pd_master.scheduling.selectors import Selector

_QUEUEING_SHARE = 0.03  # of the TTFT SLO: a prompt that has others ahead of it and would take longer is said to queue
# Levels of `NodeRecord.step_fullness`. Step limits have a margin for jitter, so a little over 1 still meets the SLO.
AMPLE, _PACKED, FULL = 0.25, 1.1, 1.25
_PREFILLING_SHARE = 1 / 3  # of the nodes, which must have a backlog right now
_SPARE_NODES = 0.25  # for the streams that are on their way
_LEAST_PACKED_STREAMS = 5  # that a node must hold on average. With fewer, one long context would make the rest late.


class NodePair(NamedTuple):
    decoder: NodeRecord
    prefiller: NodeRecord | None = None  # None if the decoder does its own prefill


class HybridPolicy:
    """`decoders` and `keepers` are the nodes that have pages for the stream; keepers are prefill nodes."""

    def __init__(
        self, limits: SloLimits, registry: NodeRegistry, select: Selector, is_prefill_busy: Callable[[], bool]
    ) -> None:
        self._limits, self._registry, self._select, self._is_prefill_busy = limits, registry, select, is_prefill_busy

    def stream_nodes(self, position: int) -> set[NodeRecord]:
        """The fewest nodes that hold all the streams, or none unless keeping the others free of streams would pay.

        The order of the nodes is fixed, so all masters choose the same ones.
        """
        nodes = sorted(self._registry.available(), key=attrgetter("id"))
        decoders, prefillers = ([each for each in nodes if each.role == role] for role in ("decode", "prefill"))
        if not (prefillers and self._is_prefill_busy()):
            return set()
        # That is a mean over some time. Once the prompts turn short, it would pack a flood of streams onto few nodes.
        if sum(each.backlog_s > self._limits.itl_s for each in nodes) < _PREFILLING_SHARE * len(nodes):
            return set()
        if not prefillers[-1].prefill_budget(self._limits).is_slowed_by_streams(position):
            return set()
        groups = {each.info.core_group for each in decoders} - {None}
        spare = [each for each in prefillers[:-1] if each.info.core_group not in groups]
        fullness = sum(each.step_fullness(self._limits) for each in decoders + prefillers)
        streams = sum(each.load.running - each.load.waiting for each in decoders + prefillers)
        if streams < _LEAST_PACKED_STREAMS * fullness:
            return set()
        return set((decoders + spare)[: math.ceil(fullness / _PACKED + _SPARE_NODES)])

    def choose(
        self, by_role: NodePair | None, decoders: list[NodeRecord], keepers: list[NodeRecord], costs: RoutingCostModel
    ) -> NodePair | None:
        nodes = keepers + [each for each in decoders if each.role == "unified" or not costs.needs_encoder(each)]
        packed = self.stream_nodes(costs.mean_position) if by_role and by_role.prefiller else set()
        if not nodes or (by_role and not packed and self._roles_hold(by_role, costs)):
            return by_role
        node = self._select(nodes, costs.unified_cost)
        return (
            self.pair_for(node, decoders, keepers, costs, packed) if by_role and by_role.prefiller else NodePair(node)
        )

    def pair_for(
        self,
        node: NodeRecord,
        decoders: list[NodeRecord],
        keepers: list[NodeRecord],
        costs: RoutingCostModel,
        packed: set[NodeRecord],
    ) -> NodePair:
        """Decides whether a node that is to prefill a log keeps its stream. `packed` are the `stream_nodes`."""
        takers = _takers(node, decoders) if node.role == "prefill" else []
        if not any(map(node.shares_cores_with, takers)):
            hands_off = packed and node not in packed and node.role != "unified"
            takers = [each for each in decoders + keepers if each in packed and node.reaches(each)] if hands_off else []
            takers = [each for each in takers if costs.step_fullness(each) <= FULL]
        return NodePair(self._select(takers, costs.decode_cost), node) if takers else NodePair(node)

    def review(
        self, pair: NodePair, decoders: list[NodeRecord], keepers: list[NodeRecord], costs: RoutingCostModel
    ) -> NodePair | None:
        """Returns a better pair for a handoff whose decoder is full by now."""
        decoder, prefiller = pair
        assert prefiller is not None
        packed = self.stream_nodes(costs.mean_position)
        takers = [each for each in decoders + keepers if each in packed] if packed else _takers(prefiller, decoders)
        others = [each for each in takers if each not in pair and prefiller.reaches(each)]
        if roomy := [each for each in others if costs.step_fullness(each) <= FULL]:
            return NodePair(self._select(roomy, costs.step_fullness), prefiller)
        is_emptier = costs.step_fullness(prefiller) < decoder.step_fullness(self._limits)
        may_keep = prefiller in decoders + keepers and not prefiller.shares_cores_with(decoder)
        return NodePair(prefiller) if is_emptier and may_keep else None

    def _roles_hold(self, pair: NodePair, costs: RoutingCostModel) -> bool:
        decoder, prefiller = pair
        if (first := prefiller or decoder).role != "prefill":
            return True
        if first.backlog_s and first.backlog_s + costs.prefill_s(first) > _QUEUEING_SHARE * self._limits.ttft_s:
            return False
        return prefiller is None or not decoder.load.decode_s or costs.step_fullness(decoder) <= AMPLE


def _takers(prefiller: NodeRecord, decoders: list[NodeRecord]) -> list[NodeRecord]:
    return [each for each in decoders if each.role == "decode" and prefiller.reaches(each)]
