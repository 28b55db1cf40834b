"""One cluster under one load: the real dispatcher, simulated nodes, and the messages between them."""

import math
import random
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any, TypeAlias

from baton.bench.workload import BenchRequest
from baton.plan.case import SimulationCase
from baton.plan.simulator.clients import SimulatedClient, SimulatedLatencyTally, SimulatedPrompts
from baton.plan.simulator.clock import VirtualClock
from baton.plan.simulator.fast_forward import SkippedSimulationSteps
from baton.plan.simulator.node import LATENCY_S, SimulatedNode
from baton.plan.simulator.timed_engine import ANSWER_TOKEN_ID, FINGERPRINT
from baton.plan.simulator.transfer import SimulatedTransfer
from baton_common.protocol import messages
from baton_common.protocol.messages import Address, KvPortProbeResult, NodeInfo, NodeReport, RoleName, SampledToken
from baton_common.settings import MasterSettings
from kv_transfer.protocol import ReserveKvMessage
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDestination
from kv_transfer.send.sender import Notify
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.errors import RequestError
from pd_master.scheduling.actions import DeliverOutput, LocalPrefillObserved, RoleSwitchObserved, SendToNode
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.selectors import create_selector

Outcome: TypeAlias = dict[str, Any]

_MASTER, _TICK_S = "master", 1.0
_REQUESTS_PER_CHECK = 50


class Simulation:
    def __init__(self, case: SimulationCase) -> None:
        self._case = case
        self._clock, self._prompts = VirtualClock(), SimulatedPrompts()
        self._tally = SimulatedLatencyTally(case.routing.limits, case.profile.spread)
        settings = MasterSettings(**asdict(case.routing), node_timeout=math.inf, handoff_timeout=math.inf)
        settings = replace(settings, auto_balance=case.split.balanced, no_kv_replication=True)  # no node dies
        select = create_selector(settings.selector, random.Random(0))
        registry = NodeRegistry(FINGERPRINT.config, FINGERPRINT.tokenizer)
        self._dispatcher = Dispatcher(_MASTER, settings, registry, select)
        self._clients: dict[int, tuple[DispatchState, SimulatedClient]] = {}  # by log id
        self._ticking = False
        self._facts = Counter[type]()
        self._nodes: list[SimulatedNode] = []  # by port
        for role in case.split.roles:
            self._start_node(role)
        for request in case.requests:
            self._clock.at(request.at_s, self._submit, request)

    def attains(self, share: float) -> bool:
        """Whether that share of the requests meets the SLOs. It stops as soon as too many have missed them."""
        requests, ttft_s = self._case.requests, self._case.routing.ttft_slo
        for request in requests[::_REQUESTS_PER_CHECK]:
            self._clock.run_until(request.at_s)
            silent = (client for _, client in self._clients.values() if client.first_at is None)
            late = sum(client.asked_at + ttft_s < request.at_s for client in silent)
            if self._tally.missed + late > (1 - share) * len(requests):
                return False
        return bool(self.run()["good_share"] >= share)

    def run(self) -> Outcome:
        case = self._case
        self._clock.run_until()
        assert not self._clients, "the simulated cluster came to a halt"
        return {
            "name": str(case.split),
            "nodes": case.split.nodes,
            **case.split._asdict(),
            "rate": case.rate,
            **self._tally.figures(len(case.requests)),
            "busiest_node": None if case.split.balanced else self._imbalance(),
            "local_prefills": self._facts[LocalPrefillObserved],
            "role_switches": self._facts[RoleSwitchObserved],
        }

    def _start_node(self, role: RoleName) -> None:
        profile, port = self._case.profile, len(self._nodes)
        simulated = SimulatedNode(self._clock, profile, role, self._transfer, self._on_skip, caching=self._case.caching)
        hosts = -(-self._case.split.nodes // profile.nodes_per_host)  # they take turns, so each has both roles
        for neighbour in self._nodes[port % hosts :: hosts]:
            neighbour.neighbours.append(simulated)
            simulated.neighbours.append(neighbour)
        info = NodeInfo(
            id=str(port),
            role=role,
            host="",
            pid=0,
            fingerprint=FINGERPRINT,
            numerics="",
            page_size=profile.page_size,
            max_tokens=simulated.node.engine.max_tokens,
            max_sequences=profile.max_num_seqs,
            pipeline=(),
            kv_address=Address("", port),
            chunk_tokens=profile.chunk_tokens,
            caching=self._case.caching,
            core_group=str(port % hosts),
        )
        self._nodes.append(simulated)
        self._max_tokens = info.max_tokens
        self._dispatcher.join(node := NodeRecord(info, simulated.node.load_for(_MASTER), 0.0))
        simulated.node.outbox.attach(_MASTER, partial(simulated.send, self._on_message, node))

    def _transfer(
        self, source: SimulatedNode, request: ReserveKvMessage, outgoing: OutgoingKv, to: KvDestination, notify: Notify
    ) -> SimulatedTransfer:
        ends = source, self._nodes[to.address.port]
        return SimulatedTransfer(self._clock, ends, request, outgoing, self._case.profile, notify)

    def _submit(self, request: BenchRequest) -> None:
        """A request that is too long, or finds the queue full, is never answered, and so counts as failed."""
        if request.prompt_tokens + request.output_tokens > self._max_tokens:
            return
        try:
            (generation,) = self._dispatcher.submit([self._prompts.log_for(request)], self._clock.now)
        except RequestError:
            return
        self._clients[generation.id] = generation, SimulatedClient(self._clock.now)
        if not self._ticking:
            self._ticking = True
            self._clock.every(_TICK_S, self._tick)
        self._act()

    def _on_message(self, node: NodeRecord, report: NodeReport) -> None:
        self._dispatcher.on_report(node, report, self._clock.now)
        self._act()

    def _on_skip(self, skip: SkippedSimulationSteps) -> None:
        tokens = [ANSWER_TOKEN_ID] * skip.steps
        for attempt in [sequence.attempt for sequence in skip.decodes]:
            if attempt.log_id in self._clients:
                generation, client = self._clients[attempt.log_id]
                if generation.attempt == attempt:
                    generation.log.outputs[0] += tokens
                    client.take(self._clock.now, skip.steps, skip.step_s)

    def _tick(self) -> bool:
        self._dispatcher.tick(self._clock.now)
        self._act()
        self._ticking = bool(self._clients)  # a trace may be idle for years
        return self._ticking

    def _act(self) -> None:
        for action in self._dispatcher.take_actions():
            if isinstance(action, SendToNode) and isinstance(action.command, messages.ProbeKvPorts):  # all paths work
                self._dispatcher.on_probe_result(action.node, KvPortProbeResult(action.command.node), self._clock.now)
            elif isinstance(action, SendToNode):
                simulated = self._nodes[int(action.node.id)]
                self._clock.after(LATENCY_S, simulated.post, partial(simulated.node.handle, action.command))
            elif isinstance(action, DeliverOutput):
                assert isinstance(action.item, SampledToken), action.item
                self._deliver(action.generation, action.item)
            else:
                self._facts[type(action)] += 1

    def _deliver(self, generation: DispatchState, token: SampledToken) -> None:
        _, client = self._clients[generation.id]
        client.take(self._clock.now)
        if token.position + 1 == generation.log.max_length:
            del self._clients[generation.id]
            self._tally.add(client, len(generation.log.prompt), generation.cached_tokens)

    def _imbalance(self) -> float:
        """The most tokens that a node computed, against the mean of its role."""
        by_role: dict[RoleName, list[int]] = {}
        for simulated in self._nodes:
            by_role.setdefault(simulated.node.role_name, []).append(simulated.scheduler.tokens_computed)
        return max((max(tokens) / fmean(tokens) for tokens in by_role.values() if any(tokens)), default=1.0)
