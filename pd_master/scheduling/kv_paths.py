"""Finds out which nodes can send KV to which. A path is one sender and one receiver.

The master may not reach the KV ports itself, and a path can fail from one sender only, so it asks the senders to probe.
A path is probed while a transfer waits on it, unless it has just been seen to work. Besides, each node is probed by
one of its senders every few seconds, so an idle cluster's probes grow with its nodes and not with their pairs.

A failed probe alone proves little, since either host may have been stopped or starved meanwhile. So only time in which
both ends kept reporting to the master counts against a path. A path on which probes pass, while every transfer
breaks, is also avoided for a while.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from baton_common.protocol.messages import KvPortProbeResult, ProbeKvPorts
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.actions import Action, KvPathDownEvent, KvPathUpEvent, SendToNode

_PROBE_TIMEOUT_S = 4.0  # TCP sends a lost SYN again after one second and after three
# The next three are multiples of the probe timeout.
_SILENCE_LIMIT = 0.75  # a path that is unanswered for this long is unreachable
_FRESH_FOR = 0.25  # a path that worked this recently needs no probe
_ROUTINE_INTERVAL = 1.25
_MAX_COUNTED_GAP_S = 1.0  # a longer gap between two reports means a stalled host, not a failed path


@dataclass(eq=False)
class _KvPath:
    source: NodeRecord
    target: NodeRecord
    probing: bool = False
    probed_at: float = -math.inf
    worked_at: float = -math.inf
    error: str | None = None  # why the latest probe failed
    unanswered_s: float = 0.0
    counted_at: float = 0.0  # when `unanswered_s` was last brought up to date
    breaking_since: float | None = None  # the first broken transfer since the last committed one
    unused_until: float = -math.inf

    @property
    def unreachable(self) -> bool:
        return self.source in self.target.unreachable_from


class KvPathMonitor:
    """Maintains each node's `unreachable_from` and `reached_from`, so that the router avoids failed paths."""

    def __init__(self, registry: NodeRegistry, handoff_timeout_s: float) -> None:
        self._registry = registry
        self._handoff_timeout_s = handoff_timeout_s
        self._timeout_s = min(_PROBE_TIMEOUT_S, handoff_timeout_s)
        self._paths: dict[NodeRecord, dict[NodeRecord, _KvPath]] = {}  # by target and source
        self._unanswered: dict[_KvPath, None] = {}  # paths with an unanswered probe that still count as reachable
        self._routine: dict[NodeRecord, tuple[float, int]] = {}  # by target: its next probe's time and sender index
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def tick(self, in_use: Iterable[tuple[NodeRecord, NodeRecord]], now: float) -> None:
        """`in_use` has the source and the target of each transfer that is awaited."""
        for path in list(self._unanswered):
            self._evaluate(path, now)
        for source, target in in_use:
            if now - (path := self._path(source, target)).worked_at > _FRESH_FOR * self._timeout_s:
                self._probe(path, now)
        nodes = [node for node in self._registry if node.info.transfers_kv]
        prefillers = [node for node in nodes if node.role == "prefill"]
        for index, target in enumerate(nodes):
            due_at, turn = self._routine.get(target, (now, index + 1))
            senders = prefillers if prefillers and target.role == "decode" else nodes
            if now >= due_at and senders != [target]:
                turn += senders[turn % len(senders)] is target
                self._routine[target] = now + _ROUTINE_INTERVAL * self._timeout_s, turn + 1
                self._probe(self._path(senders[turn % len(senders)], target), now)
            if (failed := self._unreachable_paths(target)) and not any(path.probing for path in failed):
                self._probe(min(failed, key=lambda path: path.probed_at), now)

    def on_probe_result(self, source: NodeRecord, result: KvPortProbeResult, now: float) -> None:
        target = next((node for node in self._paths if node.id == result.node), None)
        if target is None or (path := self._paths[target].get(source)) is None:
            return
        path.probing, path.error = False, result.error
        if result.error is None:
            self._note_success(path, now)

    def note_commit(self, source: NodeRecord, target: NodeRecord, now: float) -> None:
        path = self._path(source, target)
        path.breaking_since = None
        self._note_success(path, now)

    def note_break(self, source: NodeRecord, target: NodeRecord, now: float) -> None:
        """Transfers that break together may share one transient fault, so only a much later break counts."""
        path = self._path(source, target)
        if path.breaking_since is None:
            path.breaking_since = now
        elif now - path.breaking_since >= self._handoff_timeout_s / 2 and not path.unreachable:
            path.unused_until = now + self._handoff_timeout_s
            self._mark_unreachable(path, "its transfers keep breaking", now)

    def forget(self, node: NodeRecord) -> None:
        self._paths.pop(node, None)
        self._routine.pop(node, None)
        for target, paths in self._paths.items():
            paths.pop(node, None)
            target.unreachable_from.discard(node)
            target.reached_from.discard(node)
        self._unanswered = {path: None for path in self._unanswered if node not in (path.source, path.target)}
        self._actions = [each for each in self._actions if not (isinstance(each, SendToNode) and each.node is node)]

    def _path(self, source: NodeRecord, target: NodeRecord) -> _KvPath:
        paths = self._paths.setdefault(target, {})
        if source not in paths:
            paths[source] = _KvPath(source, target)
        return paths[source]

    def _unreachable_paths(self, target: NodeRecord) -> list[_KvPath]:
        return [path for path in self._paths[target].values() if path.unreachable] if target.unreachable_from else []

    def _probe(self, path: _KvPath, now: float) -> None:
        if path.probing:
            return
        path.probing, path.probed_at, info = True, now, path.target.info
        if not path.unreachable and path not in self._unanswered:
            path.unanswered_s, path.counted_at, path.error = 0.0, now, None
            self._unanswered[path] = None
        addresses = dict.fromkeys([info.kv_address, *(rank.kv_address for stage in info.pipeline for rank in stage)])
        self._actions.append(SendToNode(path.source, ProbeKvPorts(info.id, tuple(addresses), self._timeout_s)))

    def _evaluate(self, path: _KvPath, now: float) -> None:
        if min(path.source.heard_at, path.target.heard_at) > path.counted_at:
            path.unanswered_s += min(now - path.counted_at, _MAX_COUNTED_GAP_S, _FRESH_FOR * self._timeout_s)
            path.counted_at = now
        if path.error is not None and path.unanswered_s >= _SILENCE_LIMIT * self._timeout_s:
            self._mark_unreachable(path, path.error, now)
        else:
            self._probe(path, now)

    def _mark_unreachable(self, path: _KvPath, reason: str, now: float) -> None:
        """Also has the other prefillers probe the target now, so that none finds out at a request's expense."""
        source, target = path.source, path.target
        self._unanswered.pop(path, None)
        target.unreachable_from.add(source)
        target.reached_from.clear()
        self._actions.append(KvPathDownEvent(source, target, reason))
        for sender in self._registry if target.role == "decode" else ():
            if sender.role == "prefill" and sender not in target.unreachable_from:
                self._probe(self._path(sender, target), now)

    def _note_success(self, path: _KvPath, now: float) -> None:
        if now < path.unused_until:
            return
        source, target = path.source, path.target
        path.worked_at = now
        self._unanswered.pop(path, None)
        target.reached_from.add(source)
        if path.unreachable:
            target.unreachable_from.remove(source)
            self._actions.append(KvPathUpEvent(source, target))
            for other in self._unreachable_paths(target):
                self._probe(other, now)
