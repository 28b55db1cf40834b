"""The master's scheduler: it takes in events and the time, and returns the actions that bring each request to its end.

However a node or a transfer fails, the remedy is the same: abort the attempt on its nodes, start a new attempt, and
requeue the generation at the head of the queue. Only the next position of the current attempt is ever appended to a
token log, so nothing that an earlier attempt still reports can reach a client.
"""

import itertools
from dataclasses import replace
from functools import partial

from baton_common.protocol import messages
from baton_common.protocol.messages import AbortCommand, Event, KvTransferStatus, NodeReport, RoleName, SampledToken
from baton_common.settings import MasterSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry, decoders_among
from pd_master.cluster.role_balancer import RoleBalancer
from pd_master.errors import RequestError, error_from_failure, unavailable
from pd_master.scheduling import actions
from pd_master.scheduling.actions import Action, DeliverOutput, SendToNode
from pd_master.scheduling.backfill import DispatcherBackfill
from pd_master.scheduling.failover import decide_failover
from pd_master.scheduling.fair_queue import FairQueue
from pd_master.scheduling.first_tokens import FirstTokenHolder
from pd_master.scheduling.generation import DispatchState, WeightsPin
from pd_master.scheduling.kv_paths import KvPathMonitor
from pd_master.scheduling.migration import MigrationTracker, PendingMigration
from pd_master.scheduling.phases import DispatchPhase, PhaseChangeCause
from pd_master.scheduling.prefix_copies import PrefixCopier
from pd_master.scheduling.rebalancing import Rebalancer
from pd_master.scheduling.router import CandidateNodes, NodeRoute, Router
from pd_master.scheduling.selectors import Selector
from pd_master.scheduling.token_log import TokenLog
from pd_master.scheduling.waiting_queue import MasterWaitingQueue

# This bounds a round of backfill. A try fails if the room was just taken, or is on a node that the request cannot use.
_MAX_FAILED_BACKFILLS = 64
_OUTPUTS = SampledToken, messages.PromptLogprobs, messages.PooledVectors


class Dispatcher:
    def __init__(self, boot_id: str, settings: MasterSettings, registry: NodeRegistry, select: Selector) -> None:
        self.boot_id = boot_id
        self.registry = registry
        self.balancer = RoleBalancer(registry, settings.limits)
        self._settings = settings
        self._limits = settings.limits
        self._router = Router(settings, registry, select, self.balancer.is_prefill_busy)
        self._now = 0.0  # the latest time that a caller gave
        self._log_ids = itertools.count()
        self._generations: dict[int, DispatchState] = {}
        self._unstarted = MasterWaitingQueue(settings.limits)
        self._fair_queue = FairQueue(
            settings.limits.overdue_s,
            self._generations,
            self._unstarted,
            lambda each: each.candidates(registry).decoders,
        )
        self._backfill = DispatcherBackfill(settings.limits, self._generations)
        self._migrations = MigrationTracker(select, settings.limits, settings.handoff_timeout)
        self._kv_paths = KvPathMonitor(registry, settings.handoff_timeout)
        self._kv_deadlines: dict[DispatchState, float] = {}  # when each handoff that awaits its KV times out
        self._actions: list[Action] = []
        self._copies = PrefixCopier(settings, registry, lambda action: self._actions.append(action), self._start)
        self._outputs = FirstTokenHolder(settings.limits, lambda action: self._actions.append(action))
        self._rebalancer = Rebalancer(settings.limits, registry, self._router)

    @property
    def queued(self) -> int:
        return len(self._unstarted) + len(self._fair_queue)

    def take_actions(self) -> list[Action]:
        taken, self._actions = self._actions, []
        return taken

    # Calls from clients.

    def require_queue_space(self, tenant: str = "") -> None:
        limit = self._settings.max_queued_requests
        if self.queued >= limit and self._fair_queue.has_its_share(tenant, limit - len(self._unstarted)):
            raise RequestError(429, "queue_full", "The queue is full; try again shortly.")

    def submit(self, logs: list[TokenLog], now: float) -> list[DispatchState]:
        """Queues the token logs of one request, one for each prompt. Either all are accepted, or none is."""
        self.require_queue_space(logs[0].tenant if logs else "")
        self._now = now
        weights = WeightsPin.for_request(logs, self.registry)
        attempts = (messages.Attempt(self.boot_id, log_id, 0) for log_id in self._log_ids)
        generations = [DispatchState(log, next(attempts), now, weights) for log in logs]
        for generation in generations:
            self._generations[generation.id] = generation
            self._enqueue(generation)
        self._dispatch()
        return generations

    def close_choice(self, generation: DispatchState, choice: int) -> None:
        """Ends one choice for a reason that nodes cannot see in its tokens, such as a stop string."""
        if generation.phase is DispatchPhase.ENDED or generation.log.outputs.pop(choice, None) is None:
            return
        if generation.log.complete:
            self.cancel([generation])
        elif generation.phase is DispatchPhase.RUNNING and generation.route is not None:
            self._actions.append(
                SendToNode(generation.route.decoder, messages.DropChoiceCommand(generation.attempt, choice))
            )

    def cancel(self, generations: list[DispatchState], error: RequestError | None = None) -> None:
        for generation in generations:
            if error is None:
                self._outputs.discard(generation)
            if generation.phase is not DispatchPhase.ENDED:
                self._end(generation, error)
        self._dispatch()

    def pause(self, generations: list[DispatchState]) -> None:
        """Takes the generations off their nodes, and keeps them out of the queue until `resume`."""
        for generation in generations:
            if generation.route is not None:
                self._requeue(generation)
            if generation.phase is DispatchPhase.QUEUED:
                generation.fire(PhaseChangeCause.PAUSE)
                generation.unschedulable_since = None
                self._unstarted.discard(generation)
                self._fair_queue.discard(generation)
        self._dispatch()

    def resume(self, generations: list[DispatchState]) -> None:
        for generation in generations:
            if generation.phase is DispatchPhase.PAUSED:
                generation.fire(PhaseChangeCause.RESUME)
                self._enqueue(generation)
        self._dispatch()

    # Calls from operators.

    def switch_role(self, node: NodeRecord, role: RoleName) -> None:
        node.requested_role = role
        self._actions.append(SendToNode(node, messages.SwitchRoleCommand(role)))

    def is_needed(self, node: NodeRecord) -> bool:
        """Whether it is the last node with old weights, and requests of any master have yet to finish on those."""
        if not self.registry.is_last_of_old_weights(node):
            return False
        pins = (generation.weights for generation in self._generations.values())
        return bool(node.load.running) or any(pin.version == node.info.weights_version for pin in pins)

    # Calls from nodes.

    def join(self, node: NodeRecord) -> None:
        earlier = [known for known in self.registry if known.id == node.id]
        self.registry.add(node, {generation.weights.version for generation in self._generations.values()})
        self._unstarted.requeue_unschedulable()
        self._remove_nodes(earlier)  # a node may reconnect before the master has seen its old link close
        self._dispatch()

    def leave(self, node: NodeRecord) -> None:
        if node in self.registry:
            self._remove_nodes([node])
            self._dispatch()

    def on_report(self, node: NodeRecord, report: NodeReport, now: float) -> None:
        if node not in self.registry:
            return
        self._now, role = now, node.role
        node.update(report, now)
        if node.role != role:
            self.registry.note_roles()
            self._actions.append(actions.RoleSwitchObserved(node))
        for event in report.events:
            generation = self._generations.get(event.attempt.log_id)
            if generation and generation.attempt == event.attempt and event.attempt.log_id in node.assigned:
                self._handle_event(generation, node, event, now)
            elif generation and (migration := self._migrations.get(generation)) and migration.attempt == event.attempt:
                self._handle_migration_event(generation, migration, event)
            elif isinstance(event, KvTransferStatus) and event.attempt in self._copies:
                self._copies.on_status(event, now)
            else:  # the attempt is stale, but its abort may have overtaken its KV reservation, so abort it again
                self._actions.append(SendToNode(node, AbortCommand(event.attempt)))
        self._avoid_failed_kv_paths()
        self._outputs.release_due(now)
        self._dispatch()
        self._rebalance(node)
        self._copies.replicate(node, map(self._generations.__getitem__, node.assigned), now)

    def on_probe_result(self, node: NodeRecord, result: messages.KvPortProbeResult, now: float) -> None:
        self._kv_paths.on_probe_result(node, result, now)
        self._avoid_failed_kv_paths()

    # Calls from the clock.

    def tick(self, now: float) -> None:
        self._now = now
        self.balancer.observe(now)
        if self._settings.auto_balance and (switch := self.balancer.choose_switch(now)):
            self.switch_role(*switch)
        self._remove_nodes([node for node in self.registry if now - node.heard_at > self._settings.node_timeout])
        for generation in [generation for generation, deadline in self._kv_deadlines.items() if now > deadline]:
            self._give_up_handoff(generation)
        self._copies.tick(now)
        self._outputs.release_due(now)
        self._kv_paths.tick(self._awaited_transfers().values(), now)
        self._avoid_failed_kv_paths()
        self._unstarted.end_backoffs()
        self._unstarted.put_late_last(now)
        self._release_room_of_overtaken()
        self._dispatch()
        for node in self.registry.available():
            self._take_prompt(node)
        wait_s = self._settings.failover_timeout
        for generation in self._unstarted.expired(self.registry.replacement_s if wait_s is None else wait_s, now):
            which = "node that is large enough" if self.registry.available() else "prefill, decode or unified node"
            if self.registry.available(generation.log.max_length):
                which = "node with the weights that it began on"
            self._end(generation, unavailable(f"No {which} is left to continue this request."))

    # Events of an attempt.

    def _handle_event(self, generation: DispatchState, node: NodeRecord, event: Event, now: float) -> None:
        assert generation.route is not None
        generation.weights.has_output |= isinstance(event, _OUTPUTS)
        match event:
            case SampledToken():
                self._append_token(generation, node, event, now)
            case messages.AttemptQueued():
                node.unacknowledged_s.pop(generation.id, None)
            case messages.AttemptStarted():
                node.incoming.pop(generation.id, None)
                self._unstarted.discard(generation)
                generation.note_start(node.info, event.position, now)
            case messages.EncoderInputWanted():
                self._actions.append(SendToNode(node, generation.log.encoder_input(event)))
            case messages.PromptLogprobs():
                generation.log.record_prompt_logprobs(event)
                self._outputs.deliver(DeliverOutput(generation, event))
                if generation.log.complete:
                    self._end(generation)
            case messages.PooledVectors():
                self._outputs.deliver(DeliverOutput(generation, event, node.id))
                self._end(generation)
            case KvTransferStatus(state="receiving"):
                if generation.phase is DispatchPhase.AWAITING_KV:
                    self._kv_deadlines[generation] = now + self._settings.handoff_timeout
                elif generation.may_reroute:
                    self._reroute(generation)
            case KvTransferStatus(state="ready"):
                generation.fire(PhaseChangeCause.KV_READY)
                self._kv_paths.note_commit(generation.route.prefiller, generation.route.decoder, now)
                self._actions.append(actions.TransferObserved(event.size_bytes, event.transport))
                self._start_decode_if_ready(generation, now)
            case KvTransferStatus(state="busy"):
                generation.route.decoder.busy = True
                self._requeue(generation)
            case KvTransferStatus(state="broken"):
                self._give_up_handoff(generation)
            case messages.AttemptFailed():
                self._end(generation, error_from_failure(event))

    def _handle_migration_event(self, generation: DispatchState, migration: PendingMigration, event: Event) -> None:
        match event:
            case KvTransferStatus(state="ready") if generation.log.next_length <= migration.target.max_tokens:
                self._migrations.finish(generation)
                self._kv_paths.note_commit(migration.source, migration.target, self._now)
                self._abort_attempt(generation)
                generation.finish_migration(migration.attempt, migration.target, migration.capacity)
                # The target may itself have switched to prefill during the copy.
                migration.target.shedding |= migration.target.role == "prefill" and migration.target_role != "prefill"
                self._actions.append(actions.TransferObserved(event.size_bytes, event.transport))
                self._actions.append(actions.MigrationObserved())
                self._actions.append(SendToNode(migration.target, generation.command(self._limits, self._now)))
            case KvTransferStatus(state="busy"):
                migration.target.busy = True
                self._actions += self._migrations.cancel(generation)
            case KvTransferStatus(state="broken"):
                self._actions.append(actions.HandoffBreakObserved(migration.target))
                self._kv_paths.note_break(migration.source, migration.target, self._now)
                self._requeue(generation)
            case KvTransferStatus(state="empty" | "ready"):
                self._requeue(generation)

    def _append_token(self, generation: DispatchState, node: NodeRecord, token: SampledToken, now: float) -> None:
        if (
            token.choice in generation.log.outputs
        ):  # a closed choice runs on until its node gets the `DropChoiceCommand`
            self._outputs.hold_if_useful(generation, now)
            generation.log.append(token)
            self._outputs.deliver(DeliverOutput(generation, token, node.id))
        generation.note_token(node.info, now)
        generation.awaited_choices.discard(token.choice)
        if generation.log.complete:
            self._end(generation)
        elif generation.awaited_choices:
            return
        elif generation.outgrows_decoder(token.position + 1):
            self._requeue(generation)
        elif generation.phase is not DispatchPhase.RUNNING:
            generation.fire(PhaseChangeCause.TOKEN)
            if generation.phase is DispatchPhase.AWAITING_KV:
                self._kv_deadlines[generation] = now + self._settings.handoff_timeout
            self._start_decode_if_ready(generation, now)

    def _start_decode_if_ready(self, generation: DispatchState, now: float) -> None:
        """The decoder starts once the prefiller's token and the KV have both arrived, in either order."""
        route = generation.route
        if generation.phase is DispatchPhase.RUNNING and route is not None and route.remote_prefiller is not None:
            generation.finish_handoff(now)
            if self._outputs.release(generation):
                generation.last_token_at = now
            self._kv_deadlines.pop(generation, None)
            self._actions.append(SendToNode(route.decoder, generation.command(self._limits, now)))

    # Dispatch.

    def _enqueue(self, generation: DispatchState) -> None:
        (self._fair_queue if generation.log.tenant else self._unstarted).add(generation)

    def _dispatch(self) -> None:
        """Sends waiting generations to nodes in order until one is blocked, and then backfills with later ones."""
        for node in [node for node in self.registry if node.load.draining or node.shedding]:
            (self._drain if node.load.draining else self._shed)(node)
        self._copies.advance(self._now)
        self._admit_newcomers()
        while generation := self._unstarted.head(self._now) or self._admit_fitting():
            candidates = generation.candidates(self.registry)
            if not candidates.decoders:
                self._unstarted.mark_unschedulable(generation)
                continue
            generation.unschedulable_since = None
            route = self._router.route(generation.log, candidates, may_hand_off=generation.may_hand_off)
            if (route := route or self._preempt_backfilled(generation, candidates)) is None:
                self._dispatch_backfill()
                return
            self._unstarted.mark_sent(generation)
            self._send(generation, route)

    def _release_room_of_overtaken(self) -> None:
        """A node puts late prompts last, so the room that is kept for them would shut out those that can be in time."""
        for node in [node for node in self.registry if node.incoming]:
            for generation in map(self._generations.__getitem__, list(node.incoming)):
                is_late = generation.numerics is None and self._now - generation.queued_at > self._limits.ttft_s
                if (
                    is_late
                    and generation.route
                    and generation in self._unstarted
                    and generation.route.prefiller.load.late_s
                ):
                    del node.incoming[generation.id]

    def _admit_newcomers(self) -> None:
        while newcomer := self._fair_queue.release_newcomer(self._now):
            for victim in newcomer.victims:
                self._requeue(victim)
                self._unstarted.discard(victim)
                self._fair_queue.put_back(victim, self._now)
            self._unstarted.add(newcomer.generation)

    def _admit_fitting(self) -> DispatchState | None:
        if generation := self._fair_queue.release_fitting(self._now):
            self._unstarted.add(generation)
        return generation

    def _preempt_backfilled(self, blocked: DispatchState, candidates: CandidateNodes) -> NodeRoute | None:
        """Routes `blocked` without waiting for the node's report, or the preempted ones would take the room back."""
        if (preemption := self._backfill.review(blocked, candidates.decoders, self._now)) is None:
            return None
        for generation in preemption.victims:
            self._requeue(generation)
        vacated = replace(candidates, decoders=[preemption.node])
        return self._router.route(blocked.log, vacated, may_hand_off=blocked.may_hand_off, vacated=True)

    def _dispatch_backfill(self) -> None:
        nodes = [node for node in decoders_among(self.registry.available()) if node is not self._backfill.claimed_node]

        def max_tokens(choices: int) -> int:
            return max((node.max_backfill_tokens(choices) for node in nodes), default=0)

        failures = 0
        for generation in self._unstarted.fitting(max_tokens):
            log, candidates = generation.log, generation.candidates(self.registry)
            roomy = [each for each in nodes if log.next_length <= each.max_backfill_tokens(len(log.outputs))]
            candidates = replace(candidates, decoders=[each for each in candidates.decoders if each in roomy])
            if candidates.decoders:
                route = self._router.route(log, candidates, may_hand_off=generation.may_hand_off)
                assert route is not None
                generation.unschedulable_since = None
                self._unstarted.mark_sent(generation, in_turn=False)
                self._backfill.note_backfill(generation, self._now)
                self._send(generation, route)
            elif (failures := failures + 1) == _MAX_FAILED_BACKFILLS:
                return

    def _send(self, generation: DispatchState, route: NodeRoute) -> None:
        generation.assign(route)
        self._copies.pull_then_start(generation, self._now)

    def _reroute(self, generation: DispatchState) -> None:
        """Its decoder has reserved pages, so the prefill is about to begin: the last moment to choose another."""
        assert generation.route is not None
        generation.may_reroute = False
        candidates = partial(generation.candidates, self.registry)
        if route := self._router.reroute(generation.log, generation.route, candidates):
            self._restart_on(generation, route, in_turn=False)

    def _restart_on(self, generation: DispatchState, route: NodeRoute, *, in_turn: bool) -> None:
        self._requeue(generation)
        self._unstarted.mark_sent(generation, in_turn=in_turn)
        self._send(generation, route)

    def _start(self, generation: DispatchState) -> None:
        route = generation.route
        assert route is not None
        handoff, mode, timeout_s = None, self._settings.handoff, self._settings.handoff_timeout
        if route.remote_prefiller is not None:
            generation.awaited_choices = set(generation.log.outputs)
            handoff = messages.Handoff(route.decoder.info.kv_address, mode, timeout_s, route.cached_prefix)
        elif route.decoder.role == "decode":
            self._actions.append(actions.LocalPrefillObserved())
        self._actions.append(SendToNode(route.prefiller, generation.command(self._limits, self._now, handoff)))

    # Taking work off a live node. rebalancing.py and migration.py decide what goes where.

    def _drain(self, node: NodeRecord) -> None:
        """Empties a node that is leaving. A handoff under way may finish, and so may work with nowhere else to go."""
        for generation in self._generations_on([node]):
            decoders = generation.candidates(self.registry).decoders
            if decoders and (generation in self._unstarted or not node.info.transfers_kv):
                self._requeue(generation)
            elif generation.phase is DispatchPhase.RUNNING and generation.id not in node.incoming:
                if target := self._migrations.target_without_kv(generation, node, decoders):
                    self._restart_on(generation, NodeRoute(target), in_turn=True)
                else:
                    self._actions += self._migrations.start(generation, node, decoders)
        if not (node.assigned or node.load.running):  # `running` includes other masters' work, which must be gone too
            self._remove_nodes([node])

    def _shed(self, node: NodeRecord) -> None:
        for generation, targets in self._rebalancer.after_role_switch(node, self._generations_on([node])):
            self._actions += self._migrations.start(generation, node, targets)

    def _rebalance(self, node: NodeRecord) -> None:
        if node in self.registry and not node.load.draining:
            generations = map(self._generations.__getitem__, node.assigned)
            if move := self._rebalancer.under_load(node, generations, self._now):
                self._actions += self._migrations.start(move.generation, node, move.targets)
            self._take_prompt(node)

    def _take_prompt(self, node: NodeRecord) -> None:
        if move := self._rebalancer.prompt_for(node, self._generations, self._now):
            self._restart_on(*move, in_turn=False)

    # Lost nodes and failed transfers.

    def _remove_nodes(self, nodes: list[NodeRecord]) -> None:
        for node in nodes:
            for generation in self._migrations.towards(node):
                self._migrations.finish(generation)
            self.registry.remove(node)
            self._kv_paths.forget(node)
            self._actions.append(actions.DisconnectNode(node))
        for generation in self._generations_on(nodes):
            self._fail_over(generation, nodes)
        self._copies.forget(nodes)

    def _fail_over(self, generation: DispatchState, lost: list[NodeRecord]) -> None:
        decision = decide_failover(generation, lost, started=generation not in self._unstarted)
        outcome, generation.losses_since_token, generation.may_hand_off = decision
        if outcome == "fail":
            message = "Several nodes were lost in a row while running this request, so it is not retried again."
            self._end(generation, RequestError(500, "nodes_lost", message))
            return
        self._actions.append(actions.FailoverObserved())
        generation.timeline.fail_over()
        self._requeue(generation)
        if outcome == "retry_after_backoff":
            self._unstarted.back_off(generation)

    def _generations_on(self, nodes: list[NodeRecord]) -> list[DispatchState]:
        """Returns the youngest first, so that requeueing each at the head of the queue keeps their order."""
        log_ids = {log_id for node in nodes for log_id in node.assigned}
        return [self._generations[log_id] for log_id in sorted(log_ids, reverse=True)]

    def _give_up_handoff(self, generation: DispatchState) -> None:
        assert generation.route is not None
        generation.may_hand_off = False
        self._actions.append(actions.HandoffBreakObserved(generation.route.decoder))
        if generation.route.remote_prefiller is not None:
            self._kv_paths.note_break(generation.route.remote_prefiller, generation.route.decoder, self._now)
        self._requeue(generation)

    def _awaited_transfers(self) -> dict[DispatchState, tuple[NodeRecord, NodeRecord]]:
        """Returns the source and target of each KV transfer that is under way or still in a prefiller's queue."""
        return self._migrations.paths | {
            generation: (generation.route.prefiller, generation.route.decoder)
            for generation in self._generations.values()
            if generation.route and generation.phase in (DispatchPhase.PREFILLING, DispatchPhase.AWAITING_KV)
        }

    def _avoid_failed_kv_paths(self) -> None:
        """Reroutes all the transfers on a failed KV path at once, so that each need not wait for its own timeout."""
        path_actions = self._kv_paths.take_actions()
        self._actions += path_actions
        if not any(isinstance(action, actions.KvPathDownEvent) for action in path_actions):
            return
        for generation, (source, target) in reversed(self._awaited_transfers().items()):
            if source.reaches(target):
                continue
            if self._migrations.get(generation):
                self._actions += self._migrations.cancel(generation)
            else:
                self._requeue(generation)

    # Ending an attempt.

    def _requeue(self, generation: DispatchState) -> None:
        generation.fire(PhaseChangeCause.REQUEUE)
        self._abort_attempt(generation)
        generation.attempt = generation.new_attempt()
        self._unstarted.add(generation, first=True)

    def _end(self, generation: DispatchState, error: RequestError | None = None) -> None:
        generation.fire(PhaseChangeCause.END)
        self._abort_attempt(generation)
        del self._generations[generation.id]
        self._backfill.discard(generation)
        self._fair_queue.discard(generation)
        self._unstarted.discard(generation)
        if error is not None:
            self._outputs.deliver(DeliverOutput(generation, error))

    def _abort_attempt(self, generation: DispatchState) -> None:
        for node in generation.route.nodes if generation.route else []:
            if node in self.registry:
                self._actions.append(SendToNode(node, AbortCommand(generation.attempt)))
        self._actions += self._migrations.cancel(generation)
        self._copies.cancel(generation)
        self._outputs.release(generation)
        generation.unassign()
        self._kv_deadlines.pop(generation, None)
