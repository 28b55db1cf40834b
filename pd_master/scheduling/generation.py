"""The dispatcher's state for one prompt of a request."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from baton_common.protocol.messages import Attempt, Command, Handoff, NodeInfo, SchedulingParams
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry, ReservedCapacity
from pd_master.scheduling.phases import DispatchPhase, PhaseChangeCause, next_phase
from pd_master.scheduling.router import CandidateNodes, NodeRoute
from pd_master.scheduling.token_log import TokenLog

Stage: TypeAlias = Literal["queue", "prefill", "transfer", "decode", "failover"]

_MAX_MARKS = 64  # beyond this, a timeline overwrites its last mark
_TENANT_RANKS = 64


class TimelineEntry(NamedTuple):
    stage: Stage
    node: str | None
    began_at: float


class GenerationTimeline:
    """The stages that a generation has gone through, for the live page."""

    def __init__(self, queued_at: float) -> None:
        self.marks = [TimelineEntry("queue", None, queued_at)]
        self._progressed_at = queued_at

    def enter(self, stage: Stage, node: str | None, now: float) -> None:
        """Entering the current stage again adds no mark, and only records the time of the latest progress."""
        self._progressed_at = now
        if (last := self.marks[-1]).stage != stage or last.node != node:
            del self.marks[_MAX_MARKS - 1 :]
            self.marks.append(TimelineEntry(stage, node, now))

    def fail_over(self) -> None:
        """The failover stage begins at the last sign of progress, however late the node's loss was noticed."""
        if self.marks[-1].stage != "queue":
            self.enter("failover", None, self._progressed_at)


@dataclass
class WeightsPin:
    """The version of the weights that answers all of one request's prompts."""

    version: int
    has_output: bool = False
    routed: int = 0  # how many of its generations are on nodes

    @classmethod
    def for_request(cls, logs: list[TokenLog], registry: NodeRegistry) -> "WeightsPin":
        if earlier := next(filter(None, (log.resumed_from for log in logs)), None):
            return cls(earlier.weights_version, has_output=True)
        return cls(registry.version_for_new_request(max((log.next_length for log in logs), default=0)))

    @property
    def may_change(self) -> bool:
        return not (self.has_output or self.routed)


@dataclass(eq=False)
class DispatchState:
    """Where and how a prompt is being run, whereas its `TokenLog` holds what is generated. Nodes never see this."""

    log: TokenLog
    attempt: Attempt
    queued_at: float
    weights: WeightsPin = field(default_factory=lambda: WeightsPin(0))
    phase: DispatchPhase = DispatchPhase.QUEUED
    route: NodeRoute | None = None  # the nodes that hold something for the current attempt
    awaited_choices: set[int] = field(default_factory=set)  # the choices that still await the prefiller's token
    may_hand_off: bool = True
    may_reroute: bool = True  # only once, so that it is sure to start
    has_moved: bool = False  # to a node that had no prompts, which also happens only once
    losses_since_token: int = 0  # how many nodes were lost under it since its latest token; see failover.py
    last_token_node: NodeInfo | None = None
    unschedulable_since: float | None = None  # set while no node in the cluster can run it
    tenant_rank: int = 0  # higher the more its tenant was running when it left the fair queue
    replicated_tokens: int = 0  # the log's length when a second node was last seen to have its KV, or was sent it
    _attempts: int = 1

    # These feed the metrics and the request's log line.
    nodes: dict[str, NodeInfo] = field(default_factory=dict)  # by id; a route's decoder follows its prefiller
    started_at: float | None = None
    cached_tokens: int = 0  # the prefix cache hit of the first attempt to start
    last_token_at: float | None = None
    transfer_s: float | None = None  # how long the KV was awaited after the prefiller's token
    timeline: GenerationTimeline = field(init=False)

    def __post_init__(self) -> None:
        self.timeline = GenerationTimeline(self.queued_at)

    @property
    def id(self) -> int:
        return self.attempt.log_id

    @property
    def numerics(self) -> str | None:
        node = self.last_token_node or self.log.resumed_from
        return node.numerics if node else None

    def candidates(self, registry: NodeRegistry) -> CandidateNodes:
        """The nodes that could run it. If there are none, it takes other weights while it still may."""
        log, weights = self.log, self.weights
        candidates = CandidateNodes.of(log, registry, self.numerics, weights.version)
        if candidates.decoders or not weights.may_change:
            return candidates
        weights.version = registry.version_for_new_request(log.next_length if log.open_ended else log.max_length)
        return CandidateNodes.of(log, registry, self.numerics, weights.version)

    def new_attempt(self) -> Attempt:
        self._attempts += 1
        return self.attempt._replace(number=self._attempts - 1)

    @property
    def priority(self) -> int:
        """The log's priority, and then its rank among the tenants."""
        return self.log.priority * _TENANT_RANKS + self.tenant_rank

    def outgrows_decoder(self, length: int) -> bool:
        """Whether a choice of that length is unfinished, but has reached its decoder's context limit."""
        return self.route is not None and self.route.decoder.max_tokens <= length < self.log.max_length

    def command(self, limits: SloLimits, now: float, handoff: Handoff | None = None) -> Command:
        assert self.route is not None
        silent_s = 0.0 if self.last_token_at is None else max(0.0, now - self.last_token_at)
        scheduling = SchedulingParams(limits, self.priority, max(0.0, now - self.queued_at), silent_s)
        return self.log.command(self.attempt, self.route.decoder.max_tokens, handoff, scheduling)

    def note_start(self, node: NodeInfo, position: int, now: float) -> None:
        if self.started_at is None:
            self.started_at, self.cached_tokens = now, min(position, len(self.log.prompt))
        if self.last_token_node is None:
            self.timeline.enter("prefill", node.id, now)

    def note_token(self, node: NodeInfo, now: float) -> None:
        assert self.route is not None
        self.losses_since_token, self.last_token_at, self.last_token_node = 0, now, node
        self.timeline.enter("transfer" if self.route.remote_prefiller else "decode", self.route.decoder.id, now)

    def fire(self, trigger: PhaseChangeCause) -> None:
        self.phase = next_phase(self.phase, trigger)

    def assign(self, route: NodeRoute) -> None:
        self.fire(PhaseChangeCause.RUN if route.remote_prefiller is None else PhaseChangeCause.HAND_OFF)
        self.route, self.replicated_tokens = route, 0
        self.weights.routed += 1
        route.prefiller.unacknowledged_s[self.id] = route.prefill_s
        for node in route.nodes:
            node.assigned[self.id] = len(self.log)
            self.nodes[node.id] = node.info
        if route.decoder.role == "decode" or (
            route.decoder.role == "prefill" and self.log.next_length < self.log.max_length
        ):
            route.decoder.incoming[self.id] = route.decoder.capacity_for(len(self.log) + 1, len(self.log.outputs))

    def finish_migration(self, attempt: Attempt, decoder: NodeRecord, capacity: ReservedCapacity) -> None:
        """Continues under a new attempt on the decoder that has received its KV."""
        self.fire(PhaseChangeCause.REQUEUE)
        self.attempt = attempt
        self.assign(NodeRoute(decoder))
        decoder.incoming[self.id] = capacity

    def finish_handoff(self, now: float) -> None:
        assert self.route is not None
        assert self.route.remote_prefiller is not None
        assert self.last_token_at is not None
        self.transfer_s = now - self.last_token_at
        self.timeline.enter("decode", self.route.decoder.id, now)
        del self.route.remote_prefiller.assigned[self.id]
        self.route = NodeRoute(self.route.decoder)

    def unassign(self) -> None:
        for node in self.route.nodes if self.route else []:
            del node.assigned[self.id]
            node.incoming.pop(self.id, None)
            node.unacknowledged_s.pop(self.id, None)
        self.weights.routed -= self.route is not None
        self.route = None
        self.awaited_choices.clear()
