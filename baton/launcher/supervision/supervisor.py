"""The launcher's main loop: it restarts the master and nodes that exit, and carries out resize requests.

A resize is a generator, in which each `yield` waits for the next iteration of that loop.
"""

import logging
import select
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, sleep
from typing import NoReturn

from baton.launcher.children import ChildExit
from baton.launcher.placement.cluster_layout import PAIR, UNIFIED, ReplicaPlacer, can_serve
from baton.launcher.replicas import AddedModelNode, HostProvider, NoHostCapacity, SupervisedNode
from baton.launcher.supervision.master_process import MasterProcess
from baton.launcher.supervision.replica_set import SupervisedNodeSet
from baton_common.errors import SetupError
from baton_common.protocol.scaling import (
    LauncherMessage,
    NodeListMessage,
    ResizeMessage,
    ResizeResult,
    RetireModelMessage,
    RoleCounts,
    describe_counts,
)

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_CAPACITY_WAIT_S = 3.0  # Ray takes a moment to show released resources as free


class Supervisor:
    def __init__(
        self, master: MasterProcess, replica_set: SupervisedNodeSet, layout: ReplicaPlacer, added: SupervisedNodeSet
    ) -> None:
        self._master = master
        self._replica_set = replica_set
        self._added = added  # the nodes of --add-model, which no resize concerns
        self._layout = layout
        self._request: ResizeMessage | None = None

    def start(self, counts: RoleCounts, added: Sequence[SupervisedNode], is_ready: Callable[[], bool]) -> None:
        """Starts the nodes and waits until the cluster is ready. A failure now is likely a wrong flag, so it raises."""

        def steps() -> Iterator[None]:
            yield from _resize_steps(self._replica_set, self._layout, counts)
            for replica in added:  # in turn, since each takes its part of the GPU memory that is left
                yield from _start_and_join(self._added, [replica])
            while not is_ready():
                yield

        for _ in steps():
            if ended := self._poll():
                raise SetupError(ended.reason)
            if self._request:
                self._finish_request("The cluster is still starting.")

    def run(self) -> NoReturn:
        while True:
            if self._request:
                self._resize(self._request)
            else:
                self._keep_running()

    def _resize(self, request: ResizeMessage) -> None:
        logger.info("scaling to %s", describe_counts(request.counts))
        try:
            for _ in _resize_steps(self._replica_set, self._layout, request.counts):
                self._keep_running()
                if self._request is not request:
                    return
        except SetupError as error:
            for replica in list(self._replica_set.never_joined):
                self._replica_set.retire(replica)
            failure = f"{str(error).rstrip('.')}; the cluster has {describe_counts(self._replica_set.counts)}."
            logger.warning("cannot scale: %s", failure)
            self._finish_request(failure)
        else:
            self._finish_request(None)

    def _accept_request(self, request: ResizeMessage) -> None:
        """A valid request replaces one that is in progress, so a node that never joins cannot block resizing."""
        counts = (self._request.counts if self._request else self._replica_set.counts) | request.counts
        try:
            self._layout.check(counts)
        except SetupError as error:
            self._master.send_result(ResizeResult(request.request_id, self._replica_set.counts, str(error)))
            return
        if self._request:
            self._finish_request("A later `baton scale` has taken over.")
        self._request = ResizeMessage(request.request_id, counts)

    def _finish_request(self, failure: str | None) -> None:
        assert self._request is not None
        self._master.send_result(ResizeResult(self._request.request_id, self._replica_set.counts, failure))
        self._request = None

    def _keep_running(self) -> None:
        if ended := self._poll():
            self._master.restart_later(ended)
        self._master.restart_if_due()

    def _poll(self) -> ChildExit | None:
        """Waits briefly for events and handles them. Returns the master's exit, if it has exited."""
        master, node_sets, poll = self._master, (self._replica_set, self._added), select.poll()
        nodes = [(node_set, replica, node) for node_set in node_sets for replica, node in node_set.nodes.items()]
        for source in filter(None, [master.channel, master.process, *(node for _, _, node in nodes)]):
            poll.register(source.fileno(), select.POLLIN)
        readable = {descriptor for descriptor, _ in poll.poll(1000 * _POLL_S)}
        for message in master.messages():
            self._handle(message)
        for node_set, replica, node in nodes:
            if node.fileno() in readable:
                node_set.reap(replica)
        for node_set in node_sets:
            node_set.check_deadlines()
        if master.process is None or master.process.fileno() not in readable:
            return None
        self._handle(NodeListMessage(()))
        return master.reap()

    def _handle(self, message: LauncherMessage) -> None:
        match message:
            case NodeListMessage(nodes):
                self._replica_set.update_joined(nodes)
                self._added.update_joined(nodes)
            case ResizeMessage():
                self._accept_request(message)
            case RetireModelMessage(None):
                if self._request:
                    self._finish_request("The model has been drained.")
                for replica in list(self._replica_set.replicas):
                    self._replica_set.retire(replica)
            case RetireModelMessage(name):
                for replica in list(self._added.replicas):
                    if isinstance(replica, AddedModelNode) and replica.name == name:
                        self._added.retire(replica)


def pair_or_unified(hosts: HostProvider, layout: ReplicaPlacer) -> RoleCounts:
    """A prefill and a decode node, unless only a unified one fits. If neither fits, starting the pair says why."""

    def fits(counts: RoleCounts) -> bool:
        try:
            hosts.require_capacity(layout.add_replicas([], counts), [])
        except NoHostCapacity:
            return False
        return True

    deadline = monotonic() + _CAPACITY_WAIT_S
    while not fits(PAIR):
        if monotonic() > deadline:
            return UNIFIED if fits(UNIFIED) else PAIR
        sleep(_POLL_S)
    return PAIR


def _resize_steps(replica_set: SupervisedNodeSet, layout: ReplicaPlacer, counts: RoleCounts) -> Iterator[None]:
    """Surplus nodes stop first, to make room, unless the cluster cannot serve without them until new ones join."""
    surplus = _surplus(replica_set, counts)
    kept = [replica for replica in replica_set.replicas if replica not in surplus]
    wanted = kept + layout.add_replicas(kept, counts)
    if surplus and can_serve(node.role for replica in kept if (node := replica_set.joined_node(replica))):
        missing = [replica for replica in wanted if replica not in replica_set.nodes]
        replica_set.hosts.require_capacity(missing, [*surplus, *replica_set.stopping])
    else:
        yield from _start_and_join(replica_set, wanted)
    yield from _retire(replica_set, surplus)
    yield from _start_and_join(replica_set, wanted)


def _surplus(replica_set: SupervisedNodeSet, counts: RoleCounts) -> list[SupervisedNode]:
    """The replicas to retire: first those not serving, then those whose node has switched role, then the newest."""

    def keep_rank(replica: SupervisedNode) -> tuple[bool, bool, bool]:
        node = replica_set.joined_node(replica)
        return replica in replica_set.nodes, node is not None, node is not None and node.role == replica.role

    ranked = sorted(replica_set.replicas, key=keep_rank, reverse=True)
    by_role = {role: [replica for replica in ranked if replica.role == role] for role in counts}
    return [replica for role, count in counts.items() for replica in by_role[role][count:]]


def _retire(replica_set: SupervisedNodeSet, replicas: list[SupervisedNode]) -> Iterator[None]:
    ids = {node.id for replica in replicas if (node := replica_set.joined_node(replica))}
    for replica in replicas:
        replica_set.retire(replica)
    while replica_set.stopping or any(node.id in ids for node in replica_set.joined):
        yield


def _start_and_join(replica_set: SupervisedNodeSet, replicas: list[SupervisedNode]) -> Iterator[None]:
    """Waits until each replica's node has joined. Raises if one exits before that, or finds no capacity."""
    replica_set.failures.clear()
    yield from _start(replica_set, replicas)
    while not all(map(replica_set.joined_node, replicas)):
        yield
        if reason := next(filter(None, map(replica_set.failures.get, replicas)), None):
            raise SetupError(reason)
        if not replica_set.awaiting_capacity.isdisjoint(replicas):
            yield from _start(replica_set, replicas)


def _start(replica_set: SupervisedNodeSet, replicas: list[SupervisedNode]) -> Iterator[None]:
    deadline = monotonic() + _CAPACITY_WAIT_S
    while True:
        try:
            return replica_set.start([replica for replica in replicas if replica not in replica_set.nodes])
        except NoHostCapacity:
            if monotonic() > deadline:
                raise
        yield
