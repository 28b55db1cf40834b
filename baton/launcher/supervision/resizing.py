"""The steps from one size of a cluster to another. Each `yield` waits for the supervisor's next turn."""

from collections.abc import Iterator
from time import monotonic, sleep

from baton.launcher.placement.cluster_layout import PAIR, UNIFIED, ClusterLayout, can_serve
from baton.launcher.replicas import Hosts, NoCapacity, Replica
from baton.launcher.supervision.replica_set import ReplicaSet
from baton_common.errors import SetupError
from baton_common.protocol.scaling import RoleCounts

_PATIENCE_S = 3.0  # Ray takes a moment to show what was given back as free
_POLL_S = 0.1


def pair_or_unified(hosts: Hosts, layout: ClusterLayout) -> RoleCounts:
    """One unified node if only that finds room. If nothing does, the start of the pair will say what is short."""

    def fits(counts: RoleCounts) -> bool:
        try:
            hosts.require_room(layout.add_replicas([], counts), [])
        except NoCapacity:
            return False
        return True

    deadline = monotonic() + _PATIENCE_S
    while not fits(PAIR):
        if monotonic() > deadline:
            return UNIFIED if fits(UNIFIED) else PAIR
        sleep(_POLL_S)
    return PAIR


def resize(fleet: ReplicaSet, layout: ClusterLayout, counts: RoleCounts) -> Iterator[None]:
    """Nodes leave first and so make room, unless the cluster needs them until the new ones are there."""
    surplus = _surplus(fleet, counts)
    kept = [replica for replica in fleet.replicas if replica not in surplus]
    wanted = kept + layout.add_replicas(kept, counts)
    if surplus and can_serve(node.role for replica in kept if (node := fleet.member(replica))):
        fleet.hosts.require_room(
            [replica for replica in wanted if replica not in fleet.runs], [*surplus, *fleet.leaving]
        )
    else:
        yield from _fill(fleet, wanted)
    yield from _retire(fleet, surplus)
    yield from _fill(fleet, wanted)


def _surplus(fleet: ReplicaSet, counts: RoleCounts) -> list[Replica]:
    """First go the replicas that serve nobody, then those whose nodes have changed their role, then the newest."""

    def claim(replica: Replica) -> tuple[bool, bool, bool]:
        node = fleet.member(replica)
        return replica in fleet.runs, node is not None, node is not None and node.role == replica.role

    ranked = sorted(fleet.replicas, key=claim, reverse=True)
    return [
        replica for role, count in counts.items() for replica in [each for each in ranked if each.role == role][count:]
    ]


def _retire(fleet: ReplicaSet, replicas: list[Replica]) -> Iterator[None]:
    ids = {node.id for replica in replicas if (node := fleet.member(replica))}
    for replica in replicas:
        fleet.retire(replica)
    while fleet.leaving or any(node.id in ids for node in fleet.roster):
        yield


def _fill(fleet: ReplicaSet, replicas: list[Replica]) -> Iterator[None]:
    """Until each has a node that has joined. Raises when one ends before that, or finds no room."""
    fleet.failures.clear()
    yield from _start(fleet, replicas)
    while not all(map(fleet.member, replicas)):
        yield
        if reason := next(filter(None, map(fleet.failures.get, replicas)), None):
            raise SetupError(reason)
        if not fleet.homeless.isdisjoint(replicas):
            yield from _start(fleet, replicas)


def _start(fleet: ReplicaSet, replicas: list[Replica]) -> Iterator[None]:
    deadline = monotonic() + _PATIENCE_S
    while True:
        try:
            return fleet.start([replica for replica in replicas if replica not in fleet.runs])
        except NoCapacity:
            if monotonic() > deadline:
                raise
        yield
