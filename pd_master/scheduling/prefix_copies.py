"""Copies of cached prefixes from one node to another. Nothing depends on one, so a copy that fails is just dropped.

A *pull* fetches a prompt's prefix from the peer that has most of it, before the prompt's node is told to begin. A node
pulls for one prompt at a time, so of a burst with a common prefix only the first has to.

A *replica* is a running stream's KV in a second node's cache, so that a failover has little left to compute. A node
sends at most one a second, and only while neither end has another transfer. Only the pages that the second node lacks
travel, so it is the node that has most already: as a rule, the one that prefilled the prompt.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from baton_common.protocol.messages import AbortCommand, Attempt, CopyPrefixCommand, KvTransferStatus
from baton_common.settings import MasterSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.actions import Action, CopyPurpose, PrefixCopyObserved, SendToNode
from pd_master.scheduling.cost_model import RoutingCostModel
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.phases import DispatchPhase

_PULL_SLACK_S = 1.0
_PULL_REST_S = 30.0  # how long a node pulls nothing after a pull that took too long
_REPLICA_CHECK_S, _REPLICA_INTERVAL_S = 0.25, 1.0  # a copy takes milliseconds from both nodes, whatever its size
_REPLICA_INTERVAL_PER_TOKEN_S = 2e-5  # every copy names and hashes the whole log, so a long one must be rarer
_REPLICA_REST_S = 5.0  # how long a node is passed over for replicas, after a copy did not reach it
_LONG_STREAM_PAGES = 2  # a stream with less output than this may end before a replica has paid for itself
_LAG_SHARE = 0.25  # of the ITL SLO: a replica is brought up to date once computing what it lacks would take this long


@dataclass(frozen=True)
class _Copy:
    purpose: CopyPurpose
    generation: DispatchState
    source: NodeRecord
    target: NodeRecord
    due_at: float


class PrefixCopier:
    def __init__(
        self,
        settings: MasterSettings,
        registry: NodeRegistry,
        act: Callable[[Action], None],
        start: Callable[[DispatchState], None],
    ) -> None:
        self._settings, self._registry, self._act, self._start = settings, registry, act, start
        self._copies: dict[Attempt, _Copy] = {}
        self._awaiting_pull: dict[NodeRecord, deque[DispatchState]] = {}  # by the node that is to prefill them
        self._rests_until: dict[NodeRecord, float] = {}
        self._next_replica_at: dict[NodeRecord, float] = {}
        self._passed_over_until: dict[NodeRecord, float] = {}

    def __contains__(self, attempt: Attempt) -> bool:
        return attempt in self._copies

    def pull_then_start(self, generation: DispatchState, now: float) -> None:
        """Starts a generation that has just been routed: at once, or after a pull, whatever becomes of that."""
        assert generation.route is not None
        if self._costs(generation).pull_for(target := generation.route.prefiller) is None:
            self._start(generation)
        else:
            self._awaiting_pull.setdefault(target, deque()).append(generation)
            self.advance(now)

    def advance(self, now: float) -> None:
        """Gives each node that is not pulling its next pull. A prefix may have arrived meanwhile, or have gone."""
        for target, line in list(self._awaiting_pull.items()):
            while line and not any(copy.target is target and copy.purpose == "pull" for copy in self._copies.values()):
                if pull := self._costs(generation := line.popleft()).pull_for(target):
                    due_at = now + min(pull.compute_s + _PULL_SLACK_S, self._settings.handoff_timeout)
                    self._send(_Copy("pull", generation, pull.source, target, due_at), pull.tokens)
                else:
                    self._start(generation)
            if not line:
                del self._awaiting_pull[target]

    def replicate(self, source: NodeRecord, generations: Iterable[DispatchState], now: float) -> None:
        """If it is this node's turn, looks at the one of its streams whose replica is furthest behind."""
        if self._settings.no_kv_replication or now < self._next_replica_at.get(source, 0.0):
            return
        if source not in self._registry or source.load.draining or self._is_transferring(source):
            return
        self._next_replica_at[source] = now + _REPLICA_CHECK_S
        page_size = source.info.page_size
        streams = (each for each in generations if _is_long_stream(each, page_size))
        generation = max(streams, key=lambda each: len(each.log) - each.replicated_tokens, default=None)
        if generation is None or len(generation.log) - generation.replicated_tokens < page_size:
            return
        costs = self._costs(generation)
        tokens = costs.pooled_tokens(source)
        reachable = filter(source.can_copy_to, self._registry.available())
        targets = [
            node for node in reachable if node.max_tokens > tokens and now >= self._passed_over_until.get(node, 0.0)
        ]
        if not targets:
            return
        # A host's nodes die together. Of equals, one that decodes can continue the stream without a further transfer.
        target = max(
            targets,
            key=lambda node: (node.info.host != source.info.host, costs.pooled_tokens(node), node.role != "prefill"),
        )
        lag_s = costs.compute_s(target, min(costs.pooled_tokens(target), tokens), tokens)
        is_due = lag_s >= _LAG_SHARE * self._settings.itl_slo
        if is_due and self._is_transferring(target):
            return
        generation.replicated_tokens = len(generation.log) // page_size * page_size
        if is_due:
            self._next_replica_at[source] = now + _REPLICA_INTERVAL_S + _REPLICA_INTERVAL_PER_TOKEN_S * tokens
            self._send(_Copy("replica", generation, source, target, now + self._settings.handoff_timeout), tokens)

    def on_status(self, status: KvTransferStatus, now: float) -> None:
        copy = self._copies[status.attempt]
        if status.state == "ready":
            self._act(PrefixCopyObserved(copy.purpose, status.size_bytes))
        elif status.state in ("busy", "broken"):
            self._passed_over_until[copy.target] = now + _REPLICA_REST_S
        if status.state != "receiving":
            self._end(status.attempt, abort=status.state != "ready")

    def tick(self, now: float) -> None:
        for attempt, copy in list(self._copies.items()):
            if now > copy.due_at:
                if copy.purpose == "pull":
                    copy.target.pulls, self._rests_until[copy.target] = False, now + _PULL_REST_S
                self._passed_over_until[copy.target] = now + _REPLICA_REST_S
                self._end(attempt)
        for node in [node for node, until in self._rests_until.items() if now > until]:
            node.pulls = True
            del self._rests_until[node]

    def cancel(self, generation: DispatchState) -> None:
        """Drops the generation's copies, and does not start it."""
        if generation.route and generation in (line := self._awaiting_pull.get(generation.route.prefiller, deque())):
            line.remove(generation)
        for attempt in [attempt for attempt, copy in self._copies.items() if copy.generation is generation]:
            self._end(attempt, start=False)

    def forget(self, nodes: list[NodeRecord]) -> None:
        for attempt in [each for each, copy in self._copies.items() if copy.source in nodes or copy.target in nodes]:
            self._end(attempt)
        for node in nodes:
            self._next_replica_at.pop(node, None)
            self._passed_over_until.pop(node, None)

    def _costs(self, generation: DispatchState) -> RoutingCostModel:
        return RoutingCostModel(generation.log, self._settings.limits, self._registry)

    def _is_transferring(self, node: NodeRecord) -> bool:
        return bool(node.load.transfers) or any(node in (copy.source, copy.target) for copy in self._copies.values())

    def _send(self, copy: _Copy, tokens: int) -> None:
        attempt, log = copy.generation.new_attempt(), copy.generation.log
        self._copies[attempt] = copy
        prefix = log.shared_tokens[:tokens], len(log.prompt), log.kv_salt, log.media_items
        command = CopyPrefixCommand(attempt, *prefix, copy.target.info.kv_address, self._settings.handoff_timeout)
        self._act(SendToNode(copy.source, command))

    def _end(self, attempt: Attempt, *, abort: bool = True, start: bool = True) -> None:
        copy = self._copies.pop(attempt)
        for node in (copy.source, copy.target) if abort else ():
            if node in self._registry:
                self._act(SendToNode(node, AbortCommand(attempt)))
        if start and copy.purpose == "pull":
            self._start(copy.generation)


def _is_long_stream(generation: DispatchState, page_size: int) -> bool:
    log = generation.log
    return generation.phase is DispatchPhase.RUNNING and len(log) - len(log.prompt) >= _LONG_STREAM_PAGES * page_size
