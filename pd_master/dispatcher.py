"""Gets every token log continued to its end. Events and the time go in, and actions come out.

Whatever goes wrong, the remedy is the same: abort the attempt on its nodes, count up, and put the log at
the head of the queue. Only the next position of the current attempt is ever appended, so nothing that an
earlier attempt still says can reach a client.
"""

import itertools
from collections import OrderedDict

from common.messages import Abort, Attempt, Drop, Event, Failed, Handoff, KvStatus, PromptScores, Report, Started, Token
from common.settings import MasterSettings
from pd_master.actions import Action, Deliver, Disconnect, FailedOver, HandoffBroke, PrefilledLocally, Send, Transferred
from pd_master.errors import RequestError, unenforceable
from pd_master.generation import Generation
from pd_master.phases import Phase, Trigger
from pd_master.registry import Member, Registry
from pd_master.routing import Route, find_route
from pd_master.selectors import Selector
from pd_master.token_log import TokenLog

_MAX_LOSSES_WITHOUT_TOKEN = 3  # more suggests that the request itself kills nodes


class Dispatcher:
    def __init__(self, boot_id: str, settings: MasterSettings, registry: Registry, select: Selector) -> None:
        self.boot_id = boot_id
        self.registry = registry
        self._settings = settings
        self._select = select
        self._log_ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._queue: OrderedDict[Generation, None] = OrderedDict()
        self._unstarted: set[Generation] = set()  # their attempt is in this queue or in a node's
        self._kv_deadlines: dict[Generation, float] = {}
        self._actions: list[Action] = []

    @property
    def queued(self) -> int:
        return len(self._unstarted)

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    # From clients.

    def submit(self, logs: list[TokenLog], now: float) -> list[Generation]:
        """The logs of one request, which are all taken or all refused."""
        if self.queued >= self._settings.max_queued_requests:
            raise RequestError(429, "queue_full", "The queue is full; try again shortly.")
        generations = [Generation(log, Attempt(self.boot_id, next(self._log_ids), 0), queued_at=now) for log in logs]
        for generation in generations:
            self._generations[generation.id] = generation
            self._unstarted.add(generation)
            self._queue[generation] = None
        self._dispatch()
        return generations

    def close(self, generation: Generation, choice: int) -> None:
        """Ends one choice, for a reason that only its text shows."""
        if generation.phase is Phase.ENDED or generation.log.answers.pop(choice, None) is None:
            return
        if generation.log.complete:
            self.cancel([generation])
        elif generation.phase is Phase.RUNNING and generation.route is not None:
            self._actions.append(Send(generation.route.writer, Drop(generation.attempt, choice)))

    def cancel(self, generations: list[Generation]) -> None:
        for generation in generations:
            if generation.phase is not Phase.ENDED:
                self._end(generation)
        self._dispatch()

    # From nodes.

    def join(self, member: Member) -> None:
        earlier = [known for known in self.registry if known.info.id == member.info.id]
        self.registry.add(member)
        self._lose(earlier)  # the node has given up a link that still looked open from here
        self._dispatch()

    def leave(self, member: Member) -> None:
        if member in self.registry:
            self._lose([member])
            self._dispatch()

    def hear(self, member: Member, report: Report, now: float) -> None:
        if member not in self.registry:
            return
        member.load, member.heard_at, member.busy = report.load, now, False
        for event in report.events:
            generation = self._generations.get(event.attempt.log)
            if generation is not None and generation.attempt == event.attempt and generation.id in member.assigned:
                self._handle(generation, member, event, now)
            else:  # an abort can overtake a reservation, so the node may hold something still
                self._actions.append(Send(member, Abort(event.attempt)))
        self._dispatch()

    # From the clock.

    def tick(self, now: float) -> None:
        self._lose([member for member in self.registry if now - member.heard_at > self._settings.node_timeout])
        for generation in [generation for generation, deadline in self._kv_deadlines.items() if now > deadline]:
            self._give_up_handoff(generation)
        self._dispatch()

    def _handle(self, generation: Generation, member: Member, event: Event, now: float) -> None:
        assert generation.route is not None
        match event:
            case Started():
                member.incoming.pop(generation.id, None)
                self._unstarted.discard(generation)
                if generation.started_at is None:
                    generation.started_at = now
            case Token():
                self._append(generation, event, now)
            case PromptScores():
                generation.log.record(event)
                self._actions.append(Deliver(generation, event))
                if generation.log.complete:
                    self._end(generation)
            case KvStatus(state="receiving"):
                if generation.phase is Phase.AWAITING_KV:
                    self._kv_deadlines[generation] = now + self._settings.handoff_timeout
            case KvStatus(state="ready"):
                generation.fire(Trigger.KV_READY)
                self._actions.append(Transferred(event.size_bytes, event.transport))
                self._pass_to_writer_if_ready(generation, now)
            case KvStatus(state="busy"):
                generation.route.writer.busy = True
                self._set_back(generation)
            case KvStatus(state="broken"):
                self._give_up_handoff(generation)
            case Failed(culprit="grammar"):
                self._end(generation, unenforceable(None, event.reason))
            case Failed():
                self._end(generation, RequestError(500, "generation_failed", f"Generation failed: {event.reason}."))

    def _append(self, generation: Generation, token: Token, now: float) -> None:
        if token.choice in generation.log.answers:  # a closed choice runs on until its node hears of it
            generation.log.append(token)
            self._actions.append(Deliver(generation, token))
        generation.losses_since_token, generation.last_token_at = 0, now
        generation.awaited.discard(token.choice)
        if generation.log.complete:
            self._end(generation)
        elif generation.awaited:
            return
        elif generation.outgrows_writer(token.position + 1):
            self._set_back(generation)
        else:
            generation.fire(Trigger.TOKEN)
            if generation.phase is Phase.AWAITING_KV:
                self._kv_deadlines[generation] = now + self._settings.handoff_timeout
            self._pass_to_writer_if_ready(generation, now)

    def _pass_to_writer_if_ready(self, generation: Generation, now: float) -> None:
        """Once both prefill's token and decode's word on the KV are in, in either order."""
        route = generation.route
        if generation.phase is Phase.RUNNING and route is not None and route.prefill is not None:
            assert generation.last_token_at is not None
            generation.transfer_s = now - generation.last_token_at
            generation.leave_prefill()
            self._kv_deadlines.pop(generation, None)
            self._actions.append(Send(route.writer, generation.order()))

    def _dispatch(self) -> None:
        """Strictly in order, so that a long log is not passed over for ever."""
        while self._queue:
            generation = next(iter(self._queue))
            try:
                route = find_route(generation.log, self.registry, self._select, may_hand_off=generation.may_hand_off)
            except RequestError as error:
                self._end(generation, error)
                continue
            if route is None:
                return
            del self._queue[generation]
            self._send(generation, route)

    def _send(self, generation: Generation, route: Route) -> None:
        generation.follow(route)
        handoff = None
        if route.prefill is not None:
            assert route.writer.info.kv_address is not None
            handoff = Handoff(route.writer.info.kv_address, self._settings.handoff, self._settings.handoff_timeout)
        elif route.writer.info.role == "decode":
            self._actions.append(PrefilledLocally())
        self._actions.append(Send(route.prefill or route.writer, generation.order(handoff)))

    def _lose(self, members: list[Member]) -> None:
        for member in members:
            self.registry.remove(member)
            self._actions.append(Disconnect(member))
        # Youngest first, since each goes to the head of the queue.
        for log_id in sorted({log_id for member in members for log_id in member.assigned}, reverse=True):
            generation = self._generations[log_id]
            generation.losses_since_token += 1
            if generation.losses_since_token >= _MAX_LOSSES_WITHOUT_TOKEN:
                self._end(generation, RequestError(500, "nodes_lost", "Several nodes were lost while on this request."))
            else:
                self._actions.append(FailedOver())
                self._set_back(generation)

    def _give_up_handoff(self, generation: Generation) -> None:
        generation.may_hand_off = False
        self._actions.append(HandoffBroke())
        self._set_back(generation)

    def _set_back(self, generation: Generation) -> None:
        generation.fire(Trigger.SETBACK)
        self._abort_attempt(generation)
        generation.attempt = generation.attempt._replace(number=generation.attempt.number + 1)
        self._unstarted.add(generation)
        self._queue[generation] = None
        self._queue.move_to_end(generation, last=False)

    def _end(self, generation: Generation, error: RequestError | None = None) -> None:
        generation.fire(Trigger.END)
        self._abort_attempt(generation)
        del self._generations[generation.id]
        self._queue.pop(generation, None)
        self._unstarted.discard(generation)
        if error is not None:
            self._actions.append(Deliver(generation, error))

    def _abort_attempt(self, generation: Generation) -> None:
        for member in generation.route.members if generation.route else []:
            if member in self.registry:
                self._actions.append(Send(member, Abort(generation.attempt)))
        generation.leave_route()
        self._kv_deadlines.pop(generation, None)
