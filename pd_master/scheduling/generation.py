"""A token log while the cluster works on it: where it is, and what it has been through."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from baton_common.protocol.messages import Attempt, Generate, Handoff, NodeInfo, SchedulingParams
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import Capacity, NodeRecord
from pd_master.scheduling.phases import Phase, PhaseTrigger, next_phase
from pd_master.scheduling.router import Route
from pd_master.scheduling.token_log import TokenLog

Stage: TypeAlias = Literal["queue", "prefill", "transfer", "decode", "failover"]

_MAX_MARKS = 64  # after that the last is overwritten


class StageStart(NamedTuple):
    stage: Stage
    node: str | None
    began_at: float


class Timeline:
    def __init__(self, queued_at: float) -> None:
        self.marks = [StageStart("queue", None, queued_at)]
        self._progressed_at = queued_at

    def enter(self, stage: Stage, node: str | None, now: float) -> None:
        """Entering the current stage again only shows progress."""
        self._progressed_at = now
        if (last := self.marks[-1]).stage != stage or last.node != node:
            del self.marks[_MAX_MARKS - 1 :]
            self.marks.append(StageStart(stage, node, now))

    def fail_over(self) -> None:
        """The time is lost from the last sign of progress on, however late the loss was noticed."""
        if self.marks[-1].stage != "queue":
            self.enter("failover", None, self._progressed_at)


@dataclass(eq=False)
class Generation:
    log: TokenLog
    attempt: Attempt
    queued_at: float
    phase: Phase = Phase.QUEUED
    route: Route | None = None  # the nodes that hold something for the current attempt
    awaited: set[int] = field(default_factory=set)  # the choices for which prefill's token has yet to come
    may_hand_off: bool = True
    losses_since_token: int = 0
    last_author: NodeInfo | None = None  # the node that made its latest token
    stranded_at: float | None = None  # since when no node has been left for it
    _attempts: int = 1

    # For the metrics and the request's log line.
    nodes: dict[str, NodeInfo] = field(default_factory=dict)  # by id; the writer is the last of a route's
    started_at: float | None = None
    cached_tokens: int = 0  # of the prompt, on the node that began it
    last_token_at: float | None = None
    transfer_s: float | None = None  # how long the KV was awaited after prefill's token
    timeline: Timeline = field(init=False)

    def __post_init__(self) -> None:
        self.timeline = Timeline(self.queued_at)

    @property
    def id(self) -> int:
        return self.attempt.log

    @property
    def numerics(self) -> str | None:
        return self.last_author.numerics if self.last_author else None

    @property
    def awaits_writers_first_token(self) -> bool:
        """Whether the writer has taken over from prefill, and has made no token yet."""
        if self.phase is not Phase.RUNNING or self.route is None or self.last_author is None:
            return False
        return self.last_author.role == "prefill" != self.route.decoder.info.role

    def new_attempt(self) -> Attempt:
        self._attempts += 1
        return self.attempt._replace(number=self._attempts - 1)

    def outgrows_writer(self, length: int) -> bool:
        """Whether a choice of that length may go on, but not on the node that it is on."""
        return self.route is not None and self.route.decoder.info.max_tokens <= length < self.log.max_length

    def command(self, limits: SloLimits, now: float, handoff: Handoff | None = None) -> Generate:
        assert self.route is not None
        scheduling = SchedulingParams(limits, self.log.priority, max(0.0, now - self.queued_at))
        return self.log.command(self.attempt, self.route.decoder.info.max_tokens, handoff, scheduling)

    def note_start(self, node: NodeInfo, position: int, now: float) -> None:
        if self.started_at is None:
            self.started_at, self.cached_tokens = now, min(position, len(self.log.prompt))
        if self.last_author is None:
            self.timeline.enter("prefill", node.id, now)

    def note_token(self, author: NodeInfo, now: float) -> None:
        assert self.route is not None
        self.losses_since_token, self.last_token_at, self.last_author = 0, now, author
        self.timeline.enter("transfer" if self.route.prefill else "decode", self.route.decoder.info.id, now)

    def fire(self, trigger: PhaseTrigger) -> None:
        self.phase = next_phase(self.phase, trigger)

    def follow(self, route: Route) -> None:
        self.fire(PhaseTrigger.RUN if route.prefill is None else PhaseTrigger.HAND_OFF)
        self.route = route
        route.prefiller.unacknowledged_s[self.id] = route.prefill_s
        for node in route.nodes:
            node.assigned[self.id] = len(self.log)
            self.nodes[node.info.id] = node.info
        if route.prefill is not None:
            self.awaited = set(self.log.answers)
        if route.decoder.info.role == "decode":
            route.decoder.incoming[self.id] = route.decoder.room_for(len(self.log) + 1, len(self.log.answers))

    def take_over(self, attempt: Attempt, decoder: NodeRecord, room: Capacity) -> None:
        """Goes on with a writer to which its KV has been moved."""
        self.fire(PhaseTrigger.SETBACK)
        self.attempt = attempt
        self.follow(Route(decoder))
        decoder.incoming[self.id] = room

    def leave_prefill(self, now: float) -> None:
        assert self.route is not None
        assert self.route.prefill is not None
        assert self.last_token_at is not None
        self.transfer_s = now - self.last_token_at
        self.timeline.enter("decode", self.route.decoder.info.id, now)
        del self.route.prefill.assigned[self.id]
        self.route = Route(self.route.decoder)

    def leave_route(self) -> None:
        for node in self.route.nodes if self.route else []:
            del node.assigned[self.id]
            node.incoming.pop(self.id, None)
            node.unacknowledged_s.pop(self.id, None)
        self.route = None
        self.awaited.clear()
