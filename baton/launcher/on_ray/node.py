"""One node on Ray. A thread of its own takes it from the reservation to its end, so no host holds the launcher up."""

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
from baton.launcher.on_ray.placement import Raylet, Resources
from baton.launcher.on_ray.rank_actor import RankActor
from baton.launcher.replicas import NodeCommand, Replica
from baton_common.errors import SetupError, first_line
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings

log = logging.getLogger(__name__)

RESERVE_TIMEOUT_S = 20
_START_TIMEOUT_S = 120.0
_GOODBYE_S = 3.0
_POLL_S = 0.1

_RemoteRank = ray.remote(RankActor)


class _Killed(Exception):
    pass


def reserve(bundles: Sequence[tuple[Raylet, Resources]]) -> Any:
    """A placement group, which Ray removes when this process ends."""
    return ray.util.placement_group(
        [{"CPU": resources.cpus, "GPU": resources.gpus} for _, resources in bundles],
        bundle_label_selector=[{"ray.io/node-id": raylet.id} for raylet, _ in bundles],
    )


class RayNode:
    def __init__(
        self,
        replica: Replica,
        berths: Sequence[RankAllocation],
        rendezvous: Address,
        security: SecuritySettings,
        command: NodeCommand,
    ) -> None:
        self.berths = berths
        self.closed = False
        self._replica, self._rendezvous, self._security, self._command = replica, rendezvous, security, command
        self._group = reserve([(berth.raylet, berth.resources) for berth in berths])
        self._actors: list[Any] = []
        self._processes: list[tuple[str, int]] = []
        self._draining, self._killed = threading.Event(), threading.Event()
        self._ending = 1, f"The {replica.role} node was stopped."
        self._line, far_end = socket.socketpair()
        self.fileno = self._line.fileno
        self._thread = threading.Thread(target=self._live, args=(far_end,), name=replica.role, daemon=True)
        self._thread.start()

    def has_process(self, host: str, pid: int) -> bool:
        return (host, pid) in self._processes

    def terminate(self) -> None:
        (self._draining if self._processes else self._killed).set()

    def kill(self) -> None:
        self._killed.set()

    def wait(self) -> ChildExit:
        self._thread.join()
        return ChildExit(ChildSpec(self._replica.role, [], {}), *self._ending)

    def close(self) -> None:
        self.kill()
        self._thread.join(2 * _GOODBYE_S)  # Ray's head may be gone
        self._line.close()
        self.closed = True

    def _live(self, far_end: socket.socket) -> None:
        with far_end:
            try:
                self._start()
                self._ending = self._watch()
            except SetupError as error:
                self._ending = 1, str(error)
            except _Killed:
                pass
            finally:
                self._release()

    def _start(self) -> None:
        hosts = ", ".join(berth.raylet.address for berth in self.berths)
        log.info("starting a %s node on %s", self._replica.role, hosts)
        self._results(
            [self._group.ready()], RESERVE_TIMEOUT_S, f"reserve the {self._replica.role} node's share of {hosts}"
        )
        for index, berth in enumerate(self.berths):
            options = _RemoteRank.options(
                num_cpus=berth.resources.cpus,
                num_gpus=berth.resources.gpus,
                max_concurrency=2,  # one call waits for the rank's end
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            self._actors.append(options.remote())

        def results(calls: list[Any]) -> list[Any]:
            return self._results(calls, _START_TIMEOUT_S, f"start Baton on {hosts}")

        sites, rendezvous = results([actor.survey.remote() for actor in self._actors]), None
        for berth, site in zip(self.berths, sites, strict=True):
            if site.version != __version__:
                raise SetupError(f"{berth.raylet.address} has Baton {site.version}, and this host {__version__}.")
        if len(self._actors) > 1:
            (rendezvous,) = results([self._actors[0].open_rendezvous.remote(self._rendezvous, self._security)])
            if isinstance(rendezvous, SetupError):
                raise rendezvous
        children = rank_commands(self._replica, self.berths, sites, rendezvous, self._command)
        pids = results([actor.start.remote(child) for actor, child in zip(self._actors, children, strict=True)])
        self._processes = [(site.hostname, pid) for site, pid in zip(sites, pids, strict=True)]

    def _watch(self) -> tuple[int, str]:
        """The first rank to end says why the node has."""
        ends = [actor.wait.remote() for actor in self._actors]
        while not (ended := self._poll(ends, 1)):
            if self._draining.is_set():
                self._draining.clear()
                self._actors[0].terminate.remote()
        address = self.berths[ends.index(ended[0])].raylet.address
        try:
            status, reason = ray.get(ended[0])
        except RayError:
            return 1, f"Ray lost a rank of a {self._replica.role} node on {address}."
        if status == 0:  # the others may still be handing KV over
            ray.wait(ends, num_returns=len(ends), timeout=_GOODBYE_S)
        return status, f"On {address}: {reason}"

    def _results(self, calls: list[Any], timeout_s: float, aim: str) -> list[Any]:
        deadline = monotonic() + timeout_s
        while len(self._poll(calls, len(calls))) < len(calls):
            if monotonic() > deadline:
                raise SetupError(f"Ray did not {aim} within {timeout_s:g} s.")
        try:
            return list(ray.get(calls))
        except RayError as error:
            if "No module named 'baton" in str(error):
                raise SetupError(f"Ray could not {aim}: install it in the Python that runs Ray there.") from error
            raise SetupError(f"Ray could not {aim}: {first_line(getattr(error, 'cause', None) or error)}.") from error

    def _poll(self, calls: list[Any], count: int) -> list[Any]:
        if self._killed.is_set():
            raise _Killed
        return list(ray.wait(calls, num_returns=count, timeout=_POLL_S)[0])

    def _release(self) -> None:
        with suppress(RayError):
            if self._processes:
                kills = [actor.kill.remote() for actor in self._actors]
                ray.wait(kills, num_returns=len(kills), timeout=_GOODBYE_S)
            for actor in self._actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._group)
