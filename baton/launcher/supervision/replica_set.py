"""Keeps a node running for each replica, and drains the nodes of replicas that have been removed."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from time import monotonic

from baton.launcher.children import ChildExit
from baton.launcher.replicas import HostProvider, NodeProcessHandle, NoHostCapacity, SupervisedNode
from baton.launcher.supervision.restart_backoff import RestartBackoff
from baton_common.protocol.scaling import ListedNode, RoleCounts

logger = logging.getLogger(__name__)

_EXIT_GRACE_S = 10.0  # a node is killed this long after --drain-timeout, which a frozen one ignores


def log_restart(ended: ChildExit, delay_s: float) -> None:
    logger.log(logging.ERROR if ended.status else logging.INFO, "%s It starts again in %g s.", ended.reason, delay_s)


class SupervisedNodeSet:
    def __init__(self, hosts: HostProvider) -> None:
        self.hosts = hosts
        self.replicas: list[SupervisedNode] = []
        self.nodes: dict[SupervisedNode, NodeProcessHandle] = {}  # includes the nodes that are stopping
        self.stopping: dict[SupervisedNode, float] = {}  # retired replicas, with the time at which each is killed
        self.joined: Sequence[ListedNode] = ()  # the master's latest list of nodes
        self.never_joined: set[SupervisedNode] = set()  # replicas of which no node has joined yet
        self.failures: dict[SupervisedNode, str] = {}  # why a replica's last node ended before it had joined
        self._ids: dict[SupervisedNode, str] = {}
        self._restarts = RestartBackoff[SupervisedNode]()
        self.awaiting_capacity: set[SupervisedNode] = set()

    @property
    def counts(self) -> RoleCounts:
        counts = Counter(replica.role for replica in self.replicas)
        return {"prefill": counts["prefill"], "decode": counts["decode"], "unified": counts["unified"]}

    def joined_node(self, replica: SupervisedNode) -> ListedNode | None:
        """The replica's node, if it has joined the master and is not draining."""
        return next((node for node in self.joined if node.id == self._ids.get(replica) and not node.draining), None)

    def update_joined(self, joined: Sequence[ListedNode]) -> None:
        self.joined = joined
        for replica in self.nodes:  # a process whose engine has died comes back under a new id
            for node in joined:
                if self.nodes[replica].has_process(node.host, node.pid):
                    self._ids[replica] = node.id
                    self.never_joined.discard(replica)

    def start(self, starting: Sequence[SupervisedNode]) -> None:
        """Starts a node for each replica, or raises and starts none. A replica may be new, or its node has exited."""
        added = [replica for replica in starting if replica not in self.replicas]
        self.nodes |= zip(starting, self.hosts.start(starting, self.replicas + added), strict=True)
        self.replicas += added
        self.never_joined.update(added)
        self.awaiting_capacity.difference_update(starting)

    def retire(self, replica: SupervisedNode) -> None:
        self.replicas.remove(replica)
        self._restarts.forget(replica)
        self.never_joined.discard(replica)
        self.awaiting_capacity.discard(replica)
        if node := self.nodes.get(replica):
            self.stopping[replica] = monotonic() + replica.settings.drain_timeout + _EXIT_GRACE_S
            node.terminate()

    def reap(self, replica: SupervisedNode) -> None:
        """Cleans up after the replica's node has exited, and schedules a restart if one is wanted."""
        with closing(self.nodes.pop(replica)) as node:
            ended = node.wait()
        had_joined = self._ids.pop(replica, None) is not None
        if self.stopping.pop(replica, None) is not None:
            return
        if not had_joined:
            self.failures[replica] = ended.reason
        if replica not in self.never_joined:  # otherwise the resize that added it fails, and retires it
            log_restart(ended, self._restarts.schedule(replica, monotonic(), failed=ended.status != 0))

    def check_deadlines(self) -> None:
        """Kills the stopping nodes that are past their deadline, and restarts the replicas that are due."""
        for replica, deadline in self.stopping.items():
            if monotonic() > deadline:
                self.nodes[replica].kill()
        for replica in self._restarts.take_due(monotonic()):
            if replica not in self.nodes:
                self._restart(replica)

    def close(self) -> None:
        for node in self.nodes.values():
            node.kill()
        for node in self.nodes.values():
            node.close()

    def _restart(self, replica: SupervisedNode) -> None:
        try:
            self.start([replica])
        except NoHostCapacity as error:
            if replica not in self.awaiting_capacity:
                logger.warning("%s The %s node starts once there is room.", error, replica.role)
            self.awaiting_capacity.add(replica)
            self._restarts.schedule(replica, monotonic(), failed=False)
