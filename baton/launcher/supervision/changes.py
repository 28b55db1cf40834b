"""The changes that a running cluster can go through: a resize, and a rolling update of its weights.

Each is a generator, in which a `yield` waits for the next iteration of the supervisor's loop.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic, sleep

from baton.launcher.placement.cluster_layout import PAIR, UNIFIED, ReplicaPlacer, can_serve
from baton.launcher.replicas import HostProvider, NoHostCapacity, SupervisedNode
from baton.launcher.supervision.replica_set import SupervisedNodeSet
from baton_common.errors import SetupError, first_line
from baton_common.protocol.scaling import RoleCounts

POLL_S = 0.1
_RESUME_WAIT_S = 60.0
_CAPACITY_WAIT_S = 3.0  # Ray takes a moment to show released resources as free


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
        sleep(POLL_S)
    return PAIR


def resize_steps(replica_set: SupervisedNodeSet, layout: ReplicaPlacer, counts: RoleCounts) -> Iterator[None]:
    """Surplus nodes stop first, to make room, unless the cluster cannot serve without them until new ones join."""
    surplus = _surplus(replica_set, counts)
    kept = [replica for replica in replica_set.replicas if replica not in surplus]
    wanted = kept + layout.add_replicas(kept, counts)
    if surplus and can_serve(node.role for replica in kept if (node := replica_set.joined_node(replica))):
        missing = [replica for replica in wanted if replica not in replica_set.nodes]
        replica_set.hosts.require_capacity(missing, [*surplus, *replica_set.stopping])
    else:
        yield from start_and_join(replica_set, wanted)
    yield from _retire(replica_set, surplus)
    yield from start_and_join(replica_set, wanted)


def update_steps(replica_set: SupervisedNodeSet, layout: ReplicaPlacer, fetch: Callable[[], int]) -> Iterator[None]:
    """Replaces each node with one of the weights that `fetch` downloads, and whose version it returns.

    The old node goes first, so that the new one has its memory, unless no other node would be left to serve.
    """
    fetched = Future[int]()
    threading.Thread(target=_fetch_into, args=(fetched, fetch), daemon=True).start()
    while not fetched.done():
        yield
    version = fetched.result()
    for old in sorted(replica_set.replicas, key=lambda replica: replica.role != "prefill"):
        new = replace(old, settings=replace(old.settings, weights_version=version))
        if not any(replica_set.joined_node(other) for other in replica_set.replicas if other is not old):
            yield from start_and_join(replica_set, [new])
        yield from _wait_until_unneeded(replica_set, old)
        yield from _retire(replica_set, [old])
        try:
            yield from start_and_join(replica_set, [new])
        except SetupError:
            if new in replica_set.replicas:
                yield from _retire(replica_set, [new])
            yield from start_and_join(replica_set, [replace(old)])
            raise
        layout.weights_version = version


def _wait_until_unneeded(replica_set: SupervisedNodeSet, replica: SupervisedNode) -> Iterator[None]:
    """If the node or the master is lost meanwhile, its requests get time to come back."""
    was_needed, wait_until = False, 0.0
    while True:
        if (node := replica_set.joined_node(replica)) and node.is_needed:
            was_needed, wait_until = True, 0.0
        elif was_needed and node is None and not wait_until:
            wait_until = monotonic() + _RESUME_WAIT_S
        elif monotonic() >= wait_until:
            return
        yield


def _fetch_into(fetched: Future[int], fetch: Callable[[], int]) -> None:
    try:
        fetched.set_result(fetch())
    except Exception as error:  # whatever a bad checkpoint trips over must not end the cluster
        fetched.set_exception(error if isinstance(error, SetupError) else SetupError(first_line(error)))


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


def start_and_join(replica_set: SupervisedNodeSet, replicas: list[SupervisedNode]) -> Iterator[None]:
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
