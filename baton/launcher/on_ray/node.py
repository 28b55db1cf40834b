"""One node on Ray. Its own thread reserves, starts and watches it, so a slow host never blocks the launcher."""

import logging
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton import __version__
from baton.launcher.children import ChildExit, ChildSpec
from baton.launcher.on_ray.commands import RankAllocation, rank_commands
from baton.launcher.on_ray.placement import Raylet, RayResources
from baton.launcher.on_ray.rank_actor import RankActor
from baton.launcher.replicas import NodeCommand, SupervisedNode
from baton_common.errors import SetupError, first_line
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings

logger = logging.getLogger(__name__)

RESERVE_TIMEOUT_S = 20
_START_TIMEOUT_S = 120.0
_EXIT_GRACE_S = 3.0
_POLL_S = 0.1

_RemoteRank = ray.remote(RankActor)


class _RayNodeKilled(Exception):
    """Unwinds a node's thread after `kill`."""


def reserve(bundles: Sequence[tuple[Raylet, RayResources]]) -> Any:
    """Requests a placement group with these bundles. Ray removes the group when this process exits."""
    return ray.util.placement_group(
        [{"CPU": resources.cpus, "GPU": resources.gpus} for _, resources in bundles],
        bundle_label_selector=[{"ray.io/node-id": raylet.id} for raylet, _ in bundles],
    )


class RayNodeHandle:
    def __init__(
        self,
        replica: SupervisedNode,
        allocations: Sequence[RankAllocation],
        rendezvous: Address,
        security: SecuritySettings,
        command: NodeCommand,
    ) -> None:
        self.allocations = allocations
        self.closed = False
        self._replica, self._rendezvous, self._security, self._command = replica, rendezvous, security, command
        self._group = reserve([(allocation.raylet, allocation.resources) for allocation in allocations])
        self._actors: list[Any] = []
        self._processes: list[tuple[str, int]] = []
        self._draining, self._killed = threading.Event(), threading.Event()
        self._exit = 1, f"The {replica.role} node was stopped."
        self._socket, thread_end = socket.socketpair()
        self.fileno = self._socket.fileno
        self._thread = threading.Thread(target=self._run_thread, args=(thread_end,), name=replica.role, daemon=True)
        self._thread.start()

    def has_process(self, host: str, pid: int) -> bool:
        return (host, pid) in self._processes

    def terminate(self) -> None:
        (self._draining if self._processes else self._killed).set()

    def kill(self) -> None:
        self._killed.set()

    def wait(self) -> ChildExit:
        self._thread.join()
        return ChildExit(ChildSpec(self._replica.role, [], {}), *self._exit)

    def close(self) -> None:
        self.kill()
        self._thread.join(2 * _EXIT_GRACE_S)  # bounded, since Ray's head may be gone
        self._socket.close()
        self.closed = True

    def _run_thread(self, thread_end: socket.socket) -> None:
        with thread_end:
            try:
                self._start()
                self._exit = self._watch()
            except SetupError as error:
                self._exit = 1, str(error)
            except _RayNodeKilled:
                pass
            finally:
                self._release()

    def _start(self) -> None:
        role, hosts = self._replica.role, ", ".join(allocation.raylet.address for allocation in self.allocations)
        logger.info("starting a %s node on %s", role, hosts)
        self._results([self._group.ready()], RESERVE_TIMEOUT_S, f"reserve the {role} node's share of {hosts}")
        for index, allocation in enumerate(self.allocations):
            options = _RemoteRank.options(
                num_cpus=allocation.resources.cpus,
                num_gpus=allocation.resources.gpus,
                max_concurrency=2,  # `wait` occupies one thread for the rank's whole life
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            self._actors.append(options.remote())

        def results(calls: list[Any]) -> list[Any]:
            return self._results(calls, _START_TIMEOUT_S, f"start Baton on {hosts}")

        host_infos, rendezvous = results([actor.host_info.remote() for actor in self._actors]), None
        for allocation, host in zip(self.allocations, host_infos, strict=True):
            if host.version != __version__:
                raise SetupError(f"{allocation.raylet.address} has Baton {host.version}, and this host {__version__}.")
        if len(self._actors) > 1:
            (rendezvous,) = results([self._actors[0].open_rendezvous.remote(self._rendezvous, self._security)])
            if isinstance(rendezvous, SetupError):
                raise rendezvous
        children = rank_commands(self._replica, self.allocations, host_infos, rendezvous, self._command)
        pids = results([actor.start.remote(child) for actor, child in zip(self._actors, children, strict=True)])
        self._processes = [(host.hostname, pid) for host, pid in zip(host_infos, pids, strict=True)]

    def _watch(self) -> tuple[int, str]:
        """Waits until a rank exits, and returns its exit status and reason as the node's."""
        exits = [actor.wait.remote() for actor in self._actors]
        while not (exited := self._poll(exits, 1)):
            if self._draining.is_set():
                self._draining.clear()
                self._actors[0].terminate.remote()
        address = self.allocations[exits.index(exited[0])].raylet.address
        try:
            status, reason = ray.get(exited[0])
        except RayError:
            return 1, f"Ray lost a rank of a {self._replica.role} node on {address}."
        if status == 0:  # the other ranks may still be sending KV
            ray.wait(exits, num_returns=len(exits), timeout=_EXIT_GRACE_S)
        return status, f"On {address}: {reason}"

    def _results(self, calls: list[Any], timeout_s: float, action: str) -> list[Any]:
        deadline = monotonic() + timeout_s
        while len(self._poll(calls, len(calls))) < len(calls):
            if monotonic() > deadline:
                raise SetupError(f"Ray did not {action} within {timeout_s:g} s.")
        try:
            return list(ray.get(calls))
        except RayError as error:
            if "No module named 'baton" in str(error):
                raise SetupError(f"Ray could not {action}: install Baton in the Python that runs Ray there.") from error
            raise SetupError(
                f"Ray could not {action}: {first_line(getattr(error, 'cause', None) or error)}."
            ) from error

    def _poll(self, calls: list[Any], count: int) -> list[Any]:
        if self._killed.is_set():
            raise _RayNodeKilled
        return list(ray.wait(calls, num_returns=count, timeout=_POLL_S)[0])

    def _release(self) -> None:
        with suppress(RayError):
            if self._processes:
                kills = [actor.kill.remote() for actor in self._actors]
                ray.wait(kills, num_returns=len(kills), timeout=_EXIT_GRACE_S)
            for actor in self._actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._group)
