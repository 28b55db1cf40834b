"""A token log while the cluster works on it: where it is, and what it has been through."""

from dataclasses import dataclass, field

from common.latency import Limits
from common.messages import Attempt, Continue, Handoff, NodeInfo, Urgency
from pd_master.phases import Phase, Trigger, next_phase
from pd_master.registry import Member, Room
from pd_master.routing import Route
from pd_master.timeline import Timeline
from pd_master.token_log import TokenLog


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
        return self.last_author.role == "prefill" != self.route.writer.info.role

    def new_attempt(self) -> Attempt:
        self._attempts += 1
        return self.attempt._replace(number=self._attempts - 1)

    def outgrows_writer(self, length: int) -> bool:
        """Whether a choice of that length may go on, but not on the node that it is on."""
        return self.route is not None and self.route.writer.info.max_tokens <= length < self.log.max_length

    def order(self, limits: Limits, now: float, handoff: Handoff | None = None) -> Continue:
        assert self.route is not None
        urgency = Urgency(limits, self.log.priority, max(0.0, now - self.queued_at))
        return self.log.order(self.attempt, self.route.writer.info.max_tokens, handoff, urgency)

    def note_start(self, node: NodeInfo, position: int, now: float) -> None:
        if self.started_at is None:
            self.started_at, self.cached_tokens = now, min(position, len(self.log.prompt))
        if self.last_author is None:
            self.timeline.enter("prefill", node.id, now)

    def note_token(self, author: NodeInfo, now: float) -> None:
        assert self.route is not None
        self.losses_since_token, self.last_token_at, self.last_author = 0, now, author
        self.timeline.enter("transfer" if self.route.prefill else "decode", self.route.writer.info.id, now)

    def fire(self, trigger: Trigger) -> None:
        self.phase = next_phase(self.phase, trigger)

    def follow(self, route: Route) -> None:
        self.fire(Trigger.RUN if route.prefill is None else Trigger.HAND_OFF)
        self.route = route
        route.reader.unacknowledged_s[self.id] = route.reading_s
        for member in route.members:
            member.assigned[self.id] = len(self.log)
            self.nodes[member.info.id] = member.info
        if route.prefill is not None:
            self.awaited = set(self.log.answers)
        if route.writer.info.role == "decode":
            route.writer.incoming[self.id] = route.writer.room_for(len(self.log) + 1, len(self.log.answers))

    def take_over(self, attempt: Attempt, writer: Member, room: Room) -> None:
        """Goes on with a writer to which its KV has been moved."""
        self.fire(Trigger.SETBACK)
        self.attempt = attempt
        self.follow(Route(writer))
        writer.incoming[self.id] = room

    def leave_prefill(self, now: float) -> None:
        assert self.route is not None
        assert self.route.prefill is not None
        assert self.last_token_at is not None
        self.transfer_s = now - self.last_token_at
        self.timeline.enter("decode", self.route.writer.info.id, now)
        del self.route.prefill.assigned[self.id]
        self.route = Route(self.route.writer)

    def leave_route(self) -> None:
        for member in self.route.members if self.route else []:
            del member.assigned[self.id]
            member.incoming.pop(self.id, None)
            member.unacknowledged_s.pop(self.id, None)
        self.route = None
        self.awaited.clear()
