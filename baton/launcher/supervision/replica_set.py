"""Keeps a node running for each replica, and sees those out that are no longer wanted."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from time import monotonic

from baton.launcher.children import ChildExit
from baton.launcher.replicas import Hosts, NoCapacity, Replica, RunningNode
from baton.launcher.supervision.restart_backoff import RestartBackoff
from baton_common.protocol.scaling import JoinedNode, RoleCounts

log = logging.getLogger(__name__)

_GOODBYE_S = 10.0  # beyond --drain-timeout, which a frozen node does not keep


def log_restart(ended: ChildExit, delay_s: float) -> None:
    log.log(logging.ERROR if ended.status else logging.INFO, "%s It starts again in %g s.", ended.reason, delay_s)


class ReplicaSet:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.replicas: list[Replica] = []
        self.runs: dict[Replica, RunningNode] = {}  # those of the leaving too
        self.leaving: dict[Replica, float] = {}  # with the time at which each is killed
        self.roster: Sequence[JoinedNode] = ()
        self.untried: set[Replica] = set()  # no node of these has ever joined
        self.failures: dict[Replica, str] = {}  # why a replica's last node ended before it had joined
        self._ids: dict[Replica, str] = {}
        self._restarts = RestartBackoff[Replica]()
        self.homeless: set[Replica] = set()  # they wait for room

    @property
    def counts(self) -> RoleCounts:
        counts = Counter(replica.role for replica in self.replicas)
        return {"prefill": counts["prefill"], "decode": counts["decode"], "unified": counts["unified"]}

    def member(self, replica: Replica) -> JoinedNode | None:
        """Its node, if that takes work."""
        return next((node for node in self.roster if node.id == self._ids.get(replica) and not node.draining), None)

    def hear(self, roster: Sequence[JoinedNode]) -> None:
        self.roster = roster
        for replica in self.runs:  # a process whose engine has died comes back under a new id
            for node in roster:
                if self.runs[replica].has_process(node.host, node.pid):
                    self._ids[replica] = node.id
                    self.untried.discard(replica)

    def start(self, arriving: Sequence[Replica]) -> None:
        """All or none. They may be new replicas, or ones whose node has ended."""
        added = [replica for replica in arriving if replica not in self.replicas]
        self.runs |= zip(arriving, self.hosts.start(arriving, self.replicas + added), strict=True)
        self.replicas += added
        self.untried.update(added)
        self.homeless.difference_update(arriving)

    def retire(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        self._restarts.forget(replica)
        self.untried.discard(replica)
        self.homeless.discard(replica)
        if run := self.runs.get(replica):
            self.leaving[replica] = monotonic() + replica.settings.drain_timeout + _GOODBYE_S
            run.terminate()

    def reap(self, replica: Replica) -> None:
        """For a replica whose node has ended."""
        with closing(self.runs.pop(replica)) as run:
            ended = run.wait()
        had_joined = self._ids.pop(replica, None) is not None
        if self.leaving.pop(replica, None) is not None:
            return
        if not had_joined:
            self.failures[replica] = ended.reason
        if replica not in self.untried:  # or whoever added it is told, and gives it up
            log_restart(ended, self._restarts.schedule(replica, monotonic(), failed=ended.status != 0))

    def tend(self) -> None:
        for replica, deadline in self.leaving.items():
            if monotonic() > deadline:
                self.runs[replica].kill()
        for replica in self._restarts.take_due(monotonic()):
            if replica not in self.runs:
                self._restart(replica)

    def close(self) -> None:
        for run in self.runs.values():
            run.kill()
        for run in self.runs.values():
            run.close()

    def _restart(self, replica: Replica) -> None:
        try:
            self.start([replica])
        except NoCapacity as error:
            if replica not in self.homeless:
                log.warning("%s The %s node starts once there is room.", error, replica.role)
            self.homeless.add(replica)
            self._restarts.schedule(replica, monotonic(), failed=False)
