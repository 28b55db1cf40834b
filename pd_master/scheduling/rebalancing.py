"""Picks the streams to migrate off a node that has too many, or that should be prefilling instead.

A request is routed before its prompt is computed, when the load that its stream will meet is only a guess. This mends
the bad guesses. A move costs the stream one longer gap, so only streams that are long enough to absorb that are moved.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.hybrid import AMPLE, HybridPolicy
from pd_master.scheduling.phases import DispatchPhase

_LEAST_TOKENS = 20  # that a stream has had, and may yet have
_ROOMY, _OVERLOADED = 0.85, 1.5  # levels of `NodeRecord.step_fullness`, far enough apart that no stream moves back
# In ITL SLOs: the time between two moves off one node, so that reports show the last, and a backlog that is worth one.
_INTERVAL, _LONG_BACKLOG = 2.0, 4.0


class StreamMove(NamedTuple):
    generation: DispatchState
    targets: list[NodeRecord]


class StreamRebalancer:
    def __init__(self, limits: SloLimits, registry: NodeRegistry, hybrid: HybridPolicy | None) -> None:
        self._limits, self._registry, self._hybrid = limits, registry, hybrid

    def after_role_switch(self, node: NodeRecord, generations: Iterable[DispatchState]) -> Iterator[StreamMove]:
        """A node that has switched to prefill gives up all its streams, since they would keep its chunks small."""
        streams = [each for each in generations if each.route and each.route.decoder is node]
        node.shedding = bool(streams)
        for stream in [each for each in streams if _is_decoding(each, node)]:
            decoders = stream.candidates(self._registry).decoders
            yield StreamMove(stream, [each for each in decoders if each.role != "prefill"])

    def under_load(self, node: NodeRecord, generations: Iterable[DispatchState], now: float) -> StreamMove | None:
        load, limits = node.load, self._limits
        is_due = now >= node.rebalanced_at + _INTERVAL * limits.itl_s
        if not (self._hybrid and is_due and load.decode_s) or node.role == "unified":
            return None
        is_overloaded = node.step_fullness(limits) > _OVERLOADED
        if not (is_overloaded or load.backlog_s):
            return None
        node.rebalanced_at = now
        movable = [each for each in generations if _is_decoding(each, node) and _is_long(each)]
        if (stream := max(movable, key=lambda each: each.log.max_length - len(each.log), default=None)) is None:
            return None
        candidates, choices = stream.candidates(self._registry), len(stream.log.outputs)

        def with_room(nodes: list[NodeRecord], level: float) -> list[NodeRecord]:
            added_s = {each: each.load.costs.decode_s(choices, choices * len(stream.log)) for each in nodes}
            return [each for each in nodes if each is not node and each.step_fullness(limits, added_s[each]) <= level]

        decoders = [each for each in candidates.decoders if each.role != "prefill"]
        if is_overloaded:
            keepers = [each for each in candidates.keepers if not each.shares_cores_with(node)]
            return StreamMove(stream, with_room(decoders, _ROOMY) or with_room(keepers, _ROOMY))
        if packed := self._hybrid.stream_nodes(0):
            targets = [each for each in decoders + candidates.keepers if each in packed]
            return None if node in packed else StreamMove(stream, with_room(targets, _ROOMY))
        if node.role == "prefill" and load.backlog_s > _LONG_BACKLOG * limits.itl_s:  # for the stream's own sake
            return StreamMove(stream, with_room([each for each in decoders if not each.backlog_s], AMPLE))
        return None


def _is_decoding(generation: DispatchState, node: NodeRecord) -> bool:
    is_running = generation.phase is DispatchPhase.RUNNING and generation.id not in node.incoming
    return is_running and generation.last_token_node is not None


def _is_long(generation: DispatchState) -> bool:
    log = generation.log
    return len(log.prompt) + _LEAST_TOKENS <= len(log) <= log.max_length - _LEAST_TOKENS
