"""Picks the streams and prompts to move to another node, when the load turns out otherwise than routing had guessed.

Streams migrate off a node that has too many, or that should be prefilling instead. A move costs the stream one longer
gap, so only streams that are long enough to absorb that are moved.

A node that has run out of prompts takes one from the node with the longest backlog. If that has begun, the taker pulls
what is computed from the other's prefix cache, and so a long prompt is divided between the two.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.hybrid import AMPLE
from pd_master.scheduling.phases import DispatchPhase
from pd_master.scheduling.router import NodeRoute, Router

_LEAST_TOKENS = 20  # that a stream has had, and may yet have
_ROOMY, _OVERLOADED = 0.85, 1.5  # levels of `NodeRecord.step_fullness`, far enough apart that no stream moves back
# In ITL SLOs: the time between two moves off one node, so that reports show the last, and a backlog that is worth one.
_INTERVAL, _LONG_BACKLOG = 2.0, 4.0
_DONORS = 3  # that a taker looks at


class StreamMove(NamedTuple):
    generation: DispatchState
    targets: list[NodeRecord]


class PromptMove(NamedTuple):
    generation: DispatchState
    route: NodeRoute


class Rebalancer:
    def __init__(self, limits: SloLimits, registry: NodeRegistry, router: Router) -> None:
        self._limits, self._registry, self._router, self._hybrid = limits, registry, router, router.hybrid

    def prompt_for(self, taker: NodeRecord, generations: Mapping[int, DispatchState], now: float) -> PromptMove | None:
        """The donor's last prompt in line moves: its longest if some will be late, and otherwise its newest."""
        if (
            not self._hybrid
            or taker.role == "unified"
            or now < taker.sought_prompt_at + self._limits.itl_s
            or taker.backlog_s
        ):
            return None
        taker.sought_prompt_at, least_s = now, _LONG_BACKLOG * self._limits.itl_s
        donors = [each for each in self._registry if each.load.backlog_s > least_s and each.role != "unified"]
        for donor in sorted(donors, key=lambda each: -each.load.backlog_s)[:_DONORS]:
            prompts = [each for each in map(generations.__getitem__, donor.assigned) if _is_movable_prompt(each, donor)]
            if not prompts or donor.has_given_prompt or donor.shares_cores_with(taker):
                continue
            prompt = max(
                prompts, key=lambda each: (each.priority, len(each.log) if donor.load.late_s else each.queued_at)
            )
            candidates = partial(prompt.candidates, self._registry)
            is_under_way = prompt.started_at is not None and not donor.load.late_s
            if route := self._router.take_over(taker, prompt.log, donor, candidates, is_under_way=is_under_way):
                prompt.has_moved = donor.has_given_prompt = True
                return PromptMove(prompt, route)
        return None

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


def _is_movable_prompt(generation: DispatchState, node: NodeRecord) -> bool:
    """Media stay, since their encoding would be lost."""
    is_here = generation.route is not None and generation.route.prefiller is node
    is_prompt = generation.numerics is None and generation.id not in node.unacknowledged_s
    return (
        is_here and is_prompt and generation.may_hand_off and not (generation.has_moved or generation.log.media_items)
    )


def _is_decoding(generation: DispatchState, node: NodeRecord) -> bool:
    is_running = generation.phase is DispatchPhase.RUNNING and generation.id not in node.incoming
    return is_running and generation.last_token_node is not None


def _is_long(generation: DispatchState) -> bool:
    log = generation.log
    return len(log.prompt) + _LEAST_TOKENS <= len(log) <= log.max_length - _LEAST_TOKENS
