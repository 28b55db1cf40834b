"""Gets every token log continued to its end. Events and the time go in, and actions come out.

Whatever goes wrong, the remedy is the same: abort the attempt on its nodes, count up, and put the log at
the head of the queue. Only the next position of the current attempt is ever appended, so nothing that an
earlier attempt still says can reach a client.
"""

import itertools
from dataclasses import replace

from baton_common.protocol.messages import (
    Abort,
    Attempt,
    AttemptFailed,
    AttemptQueued,
    AttemptStarted,
    DropChoice,
    EncoderInputWanted,
    Event,
    Handoff,
    KvProbeResult,
    KvStatus,
    NodeReport,
    PromptLogprobs,
    RoleName,
    SwitchRole,
    Token,
)
from baton_common.settings import MasterSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry, decoders_among
from pd_master.cluster.role_balancer import RoleBalancer
from pd_master.errors import RequestError, error_of, unavailable
from pd_master.scheduling.actions import (
    Action,
    DeliverOutput,
    DisconnectNode,
    FailedOver,
    HandoffBroke,
    KvTransferred,
    KvUnreachable,
    Migrated,
    PrefilledLocally,
    RoleSwitched,
    SendCommand,
)
from pd_master.scheduling.backfill import ClusterBackfill
from pd_master.scheduling.generation import Generation
from pd_master.scheduling.kv_paths import KvPathMonitor
from pd_master.scheduling.migration import Migration, Migrations
from pd_master.scheduling.phases import Phase, PhaseTrigger
from pd_master.scheduling.router import CandidateNodes, Route, Router, Selector
from pd_master.scheduling.token_log import TokenLog
from pd_master.scheduling.waiting_queue import WaitingQueue

_MAX_LOSSES_WITHOUT_TOKEN = 3  # more suggests that the request itself kills nodes
_MAX_FAILED_PASSES = 64  # in one go; others took the room first, or it is on a node that they cannot use


class Dispatcher:
    def __init__(self, boot_id: str, settings: MasterSettings, registry: NodeRegistry, select: Selector) -> None:
        self.boot_id = boot_id
        self.registry = registry
        self.balancer = RoleBalancer(registry, settings.limits)
        self._settings = settings
        self._limits = settings.limits
        self._router = Router(settings, registry, select)
        self._now = 0.0  # the latest time that it was told
        self._log_ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._waiting = WaitingQueue(settings.limits.overdue_s)
        self._backfill = ClusterBackfill(settings.limits, self._generations)
        self._migrations = Migrations(select, settings.limits, settings.handoff_timeout)
        self._kv_paths = KvPathMonitor(registry, settings.handoff_timeout)
        self._kv_deadlines: dict[Generation, float] = {}
        self._actions: list[Action] = []

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    # From clients.

    def require_room(self) -> None:
        if self.queued >= self._settings.max_queued_requests:
            raise RequestError(429, "queue_full", "The queue is full; try again shortly.")

    def submit(self, logs: list[TokenLog], now: float) -> list[Generation]:
        """The logs of one request, which are all taken or all refused."""
        self.require_room()
        self._now = now
        generations = [Generation(log, Attempt(self.boot_id, next(self._log_ids), 0), queued_at=now) for log in logs]
        for generation in generations:
            self._generations[generation.id] = generation
            self._waiting.add(generation)
        self._dispatch()
        return generations

    def close(self, generation: Generation, choice: int) -> None:
        """Ends one choice, for a reason that only its text shows."""
        if generation.phase is Phase.ENDED or generation.log.answers.pop(choice, None) is None:
            return
        if generation.log.complete:
            self.cancel([generation])
        elif generation.phase is Phase.RUNNING and generation.route is not None:
            self._actions.append(SendCommand(generation.route.decoder, DropChoice(generation.attempt, choice)))

    def cancel(self, generations: list[Generation], error: RequestError | None = None) -> None:
        for generation in generations:
            if generation.phase is not Phase.ENDED:
                self._end(generation, error)
        self._dispatch()

    def pause(self, generations: list[Generation]) -> None:
        """Takes them off their nodes until they are resumed."""
        for generation in generations:
            if generation.route is not None:
                self._set_back(generation)
            if generation.phase is Phase.QUEUED:
                generation.fire(PhaseTrigger.PAUSE)
                generation.stranded_at = None
                self._waiting.discard(generation)
        self._dispatch()

    def resume(self, generations: list[Generation]) -> None:
        for generation in generations:
            if generation.phase is Phase.PAUSED:
                generation.fire(PhaseTrigger.RESUME)
                self._waiting.add(generation)
        self._dispatch()

    # From operators.

    def switch(self, node: NodeRecord, role: RoleName) -> None:
        node.ordered_role = role
        self._actions.append(SendCommand(node, SwitchRole(role)))

    # From nodes.

    def join(self, node: NodeRecord) -> None:
        earlier = [known for known in self.registry if known.info.id == node.info.id]
        self.registry.add(node, streams_wait=bool(self._generations))
        self._waiting.recall_stranded()
        self._lose(earlier)  # the node has given up a link that still looked open from here
        self._dispatch()

    def leave(self, node: NodeRecord) -> None:
        if node in self.registry:
            self._lose([node])
            self._dispatch()

    def on_report(self, node: NodeRecord, report: NodeReport, now: float) -> None:
        if node not in self.registry:
            return
        self._now, role = now, node.info.role
        node.update(report, now)
        if node.info.role != role:
            self.registry.note_roles()
            self._actions.append(RoleSwitched(node))
        for event in report.events:
            generation = self._generations.get(event.attempt.log)
            if generation and generation.attempt == event.attempt and event.attempt.log in node.assigned:
                self._handle(generation, node, event, now)
            elif generation and (migration := self._migrations.get(generation)) and migration.attempt == event.attempt:
                self._handle_move(generation, migration, event)
            else:  # an abort can overtake a reservation, so the node may hold something still
                self._actions.append(SendCommand(node, Abort(event.attempt)))
        self._follow_kv_paths()
        self._dispatch()

    def on_probe_result(self, node: NodeRecord, result: KvProbeResult, now: float) -> None:
        self._kv_paths.on_probe_result(node, result, now)
        self._follow_kv_paths()

    # From the clock.

    def tick(self, now: float) -> None:
        self._now = now
        self.balancer.observe(now)
        if self._settings.auto_balance and (switch := self.balancer.choose_switch(now)):
            self.switch(*switch)
        self._lose([node for node in self.registry if now - node.heard_at > self._settings.node_timeout])
        for generation in [generation for generation, deadline in self._kv_deadlines.items() if now > deadline]:
            self._give_up_handoff(generation)
        self._kv_paths.tick(self._awaited_transfers().values(), now)
        self._follow_kv_paths()
        self._waiting.wake_rested()
        self._dispatch()
        wait_s = self._settings.failover_timeout
        for generation in self._waiting.stranded_for(self.registry.replacement_s if wait_s is None else wait_s, now):
            which = "node that is large enough" if self.registry.fitting(0) else "prefill, decode or unified node"
            self._end(generation, unavailable(f"No {which} is left to continue this request."))

    def _handle(self, generation: Generation, node: NodeRecord, event: Event, now: float) -> None:
        assert generation.route is not None
        match event:
            case Token():
                self._append(generation, node, event, now)
            case AttemptQueued():
                node.unacknowledged_s.pop(generation.id, None)
            case AttemptStarted():
                node.incoming.pop(generation.id, None)
                self._waiting.discard(generation)
                generation.note_start(node.info, event.position, now)
            case EncoderInputWanted():
                self._actions.append(SendCommand(node, generation.log.piece(event)))
            case PromptLogprobs():
                generation.log.record(event)
                self._actions.append(DeliverOutput(generation, event))
                if generation.log.complete:
                    self._end(generation)
            case KvStatus(state="receiving"):
                if generation.phase is Phase.AWAITING_KV:
                    self._kv_deadlines[generation] = now + self._settings.handoff_timeout
            case KvStatus(state="ready"):
                generation.fire(PhaseTrigger.KV_READY)
                self._kv_paths.note_commit(generation.route.prefiller, generation.route.decoder, now)
                self._actions.append(KvTransferred(event.size_bytes, event.transport))
                self._pass_to_writer_if_ready(generation, now)
            case KvStatus(state="busy"):
                generation.route.decoder.busy = True
                self._set_back(generation)
            case KvStatus(state="broken"):
                self._give_up_handoff(generation)
            case AttemptFailed():
                self._end(generation, error_of(event))

    def _handle_move(self, generation: Generation, migration: Migration, event: Event) -> None:
        match event:
            case KvStatus(state="ready") if generation.log.next_length <= migration.target.info.max_tokens:
                self._migrations.finish(generation)
                self._kv_paths.note_commit(migration.source, migration.target, self._now)
                self._abort_attempt(generation)
                generation.take_over(migration.attempt, migration.target, migration.room)
                migration.target.shedding |= migration.target.info.role == "prefill"  # it may have turned meanwhile
                self._actions += [KvTransferred(event.size_bytes, event.transport), Migrated()]
                self._actions.append(SendCommand(migration.target, generation.command(self._limits, self._now)))
            case KvStatus(state="busy"):
                migration.target.busy = True
                self._actions += self._migrations.cancel(generation)
            case KvStatus(state="broken"):
                self._actions.append(HandoffBroke(migration.target))
                self._kv_paths.note_break(migration.source, migration.target, self._now)
                self._set_back(generation)
            case KvStatus(state="empty" | "ready"):
                self._set_back(generation)

    def _append(self, generation: Generation, author: NodeRecord, token: Token, now: float) -> None:
        if token.choice in generation.log.answers:  # a closed choice runs on until its node hears of it
            generation.log.append(token)
            self._actions.append(DeliverOutput(generation, token, author.info.id))
        generation.note_token(author.info, now)
        generation.awaited.discard(token.choice)
        if generation.log.complete:
            self._end(generation)
        elif generation.awaited:
            return
        elif generation.outgrows_writer(token.position + 1):
            self._set_back(generation)
        elif generation.phase is not Phase.RUNNING:
            generation.fire(PhaseTrigger.TOKEN)
            if generation.phase is Phase.AWAITING_KV:
                self._kv_deadlines[generation] = now + self._settings.handoff_timeout
            self._pass_to_writer_if_ready(generation, now)

    def _pass_to_writer_if_ready(self, generation: Generation, now: float) -> None:
        """Once both prefill's token and decode's word on the KV are in, in either order."""
        route = generation.route
        if generation.phase is Phase.RUNNING and route is not None and route.prefill is not None:
            generation.leave_prefill(now)
            self._kv_deadlines.pop(generation, None)
            self._actions.append(SendCommand(route.decoder, generation.command(self._limits, now)))

    def _dispatch(self) -> None:
        """In order, up to the first log that finds no room. The rest may then pass it."""
        for node in [node for node in self.registry if node.load.draining or node.shedding]:
            (self._evacuate if node.load.draining else self._shed)(node)
        while generation := self._waiting.head(self._now):
            candidates = CandidateNodes.of(generation.log, self.registry, generation.numerics)
            if not candidates.decoders:
                self._waiting.strand(generation)
                continue
            generation.stranded_at = None
            route = self._router.route(generation.log, candidates, may_hand_off=generation.may_hand_off)
            if (route := route or self._recall_passers(generation, candidates)) is None:
                self._let_pass()
                return
            self._waiting.pass_on(generation)
            self._send(generation, route)

    def _recall_passers(self, waiter: Generation, candidates: CandidateNodes) -> Route | None:
        """The waiter is sent before the node has reported the room, or those that made it would take it back."""
        if (recall := self._backfill.review(waiter, candidates.decoders, self._now)) is None:
            return None
        for passer in recall.passers:
            self._set_back(passer)
        vacated = replace(candidates, decoders=[recall.node])
        return self._router.route(waiter.log, vacated, may_hand_off=waiter.may_hand_off, vacated=True)

    def _let_pass(self) -> None:
        nodes = [each for each in decoders_among(self.registry.fitting(0)) if each is not self._backfill.claimed]
        fitting = self._waiting.fitting(lambda width: max((each.longest_passer(width) for each in nodes), default=0))
        failures = 0
        for generation in fitting:
            log, candidates = generation.log, CandidateNodes.of(generation.log, self.registry, generation.numerics)
            roomy = [each for each in nodes if log.next_length <= each.longest_passer(len(log.answers))]
            candidates = replace(candidates, decoders=[each for each in candidates.decoders if each in roomy])
            if candidates.decoders:
                route = self._router.route(log, candidates, may_hand_off=generation.may_hand_off)
                assert route is not None
                generation.stranded_at = None
                self._waiting.pass_on(generation, in_turn=False)
                self._backfill.note_pass(generation, self._now)
                self._send(generation, route)
            elif (failures := failures + 1) == _MAX_FAILED_PASSES:
                return

    def _send(self, generation: Generation, route: Route) -> None:
        generation.follow(route)
        handoff, settings = None, self._settings
        if route.prefill is not None:
            handoff = Handoff(
                route.decoder.info.kv_address, settings.handoff, settings.handoff_timeout, route.cached_prefix
            )
        elif route.decoder.info.role == "decode":
            self._actions.append(PrefilledLocally())
        self._actions.append(SendCommand(route.prefiller, generation.command(self._limits, self._now, handoff)))

    def _evacuate(self, node: NodeRecord) -> None:
        """A handoff that has begun is left to finish, and so is a log that has nowhere else to go."""
        for generation in self._work_of([node]):
            decoders = CandidateNodes.of(generation.log, self.registry, generation.numerics).decoders
            if decoders and (generation in self._waiting or not node.info.moves_kv):
                self._set_back(generation)
            elif generation.phase is Phase.RUNNING and generation.id not in node.incoming:
                if target := self._migrations.target_without_kv(generation, node, decoders):
                    self._set_back(generation)
                    self._waiting.pass_on(generation)
                    self._send(generation, Route(target))
                else:
                    self._actions += self._migrations.start(generation, node, decoders)
        if not (node.assigned or node.load.running):  # other masters' work too, so that its leaving means the end
            self._lose([node])

    def _shed(self, node: NodeRecord) -> None:
        """A node that has turned to prefill passes its streams on, since they would keep its chunks small."""
        streams = [each for each in self._work_of([node]) if each.route and each.route.decoder is node]
        node.shedding = bool(streams)
        for generation in streams:
            if generation.phase is Phase.RUNNING and generation.last_author and generation.id not in node.incoming:
                decoders = CandidateNodes.of(generation.log, self.registry, generation.numerics).decoders
                self._actions += self._migrations.start(
                    generation, node, [w for w in decoders if w.info.role != "prefill"]
                )

    def _lose(self, nodes: list[NodeRecord]) -> None:
        for node in nodes:
            for generation in self._migrations.towards(node):
                self._migrations.finish(generation)
            self.registry.remove(node)
            self._kv_paths.forget(node)
            self._actions.append(DisconnectNode(node))
        for generation in self._work_of(nodes):
            self._fail_over(generation, nodes)

    def _fail_over(self, generation: Generation, lost: list[NodeRecord]) -> None:
        assert generation.route is not None
        prefill = generation.route.prefill
        if prefill is None or prefill in lost or generation not in self._waiting:  # or else no lost node has seen it
            generation.losses_since_token += 1
        if generation.losses_since_token == _MAX_LOSSES_WITHOUT_TOKEN:
            self._end(generation, RequestError(500, "nodes_lost", "Several nodes were lost while on this request."))
            return
        if generation.awaits_writers_first_token:  # or prefill's token would clear its record before each death
            generation.may_hand_off = False
        self._actions.append(FailedOver())
        generation.timeline.fail_over()
        self._set_back(generation)
        if generation.losses_since_token == _MAX_LOSSES_WITHOUT_TOKEN - 1:
            self._waiting.rest(generation)  # the nodes of one host go together, but are noticed one by one

    def _work_of(self, nodes: list[NodeRecord]) -> list[Generation]:
        """Youngest first, since each that is set back goes to the head of the queue."""
        log_ids = {log_id for node in nodes for log_id in node.assigned}
        return [self._generations[log_id] for log_id in sorted(log_ids, reverse=True)]

    def _give_up_handoff(self, generation: Generation) -> None:
        assert generation.route is not None
        generation.may_hand_off = False
        self._actions.append(HandoffBroke(generation.route.decoder))
        if generation.route.prefill is not None:
            self._kv_paths.note_break(generation.route.prefill, generation.route.decoder, self._now)
        self._set_back(generation)

    def _awaited_transfers(self) -> dict[Generation, tuple[NodeRecord, NodeRecord]]:
        """The source and the target of each, whether it has begun or still waits in prefill's queue."""
        return self._migrations.paths | {
            generation: (generation.route.prefiller, generation.route.decoder)
            for generation in self._generations.values()
            if generation.route and generation.phase in (Phase.PREFILLING, Phase.AWAITING_KV)
        }

    def _follow_kv_paths(self) -> None:
        """All that are bound for a path which has failed go another way now, and not each after its own timeout."""
        actions = self._kv_paths.take_actions()
        self._actions += actions
        if not any(isinstance(action, KvUnreachable) for action in actions):
            return
        for generation, (source, target) in reversed(self._awaited_transfers().items()):
            if source.reaches(target):
                continue
            if self._migrations.get(generation):
                self._actions += self._migrations.cancel(generation)
            else:
                self._set_back(generation)

    def _set_back(self, generation: Generation) -> None:
        generation.fire(PhaseTrigger.SETBACK)
        self._abort_attempt(generation)
        generation.attempt = generation.new_attempt()
        self._waiting.add(generation, first=True)

    def _end(self, generation: Generation, error: RequestError | None = None) -> None:
        generation.fire(PhaseTrigger.END)
        self._abort_attempt(generation)
        del self._generations[generation.id]
        self._backfill.discard(generation)
        self._waiting.discard(generation)
        if error is not None:
            self._actions.append(DeliverOutput(generation, error))

    def _abort_attempt(self, generation: Generation) -> None:
        for node in generation.route.nodes if generation.route else []:
            if node in self.registry:
                self._actions.append(SendCommand(node, Abort(generation.attempt)))
        self._actions += self._migrations.cancel(generation)
        generation.leave_route()
        self._kv_deadlines.pop(generation, None)
