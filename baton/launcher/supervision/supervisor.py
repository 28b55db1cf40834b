"""The launcher's loop: it waits for whatever ends or asks, and does what is due."""

import logging
import select
from collections.abc import Callable, Iterator
from typing import NoReturn

from baton.launcher.children import ChildExit
from baton.launcher.placement.cluster_layout import ClusterLayout
from baton.launcher.supervision.master_process import MasterProcess
from baton.launcher.supervision.replica_set import ReplicaSet
from baton.launcher.supervision.resizing import resize
from baton_common.errors import SetupError
from baton_common.protocol.scaling import NodeList, ResizeRequest, ResizeResult, RoleCounts, describe_counts

log = logging.getLogger(__name__)

_TURN_MS = 100


class Supervisor:
    def __init__(self, master: MasterProcess, fleet: ReplicaSet, layout: ClusterLayout) -> None:
        self._master = master
        self._fleet = fleet
        self._layout = layout
        self._wish: ResizeRequest | None = None

    def start(self, counts: RoleCounts, is_ready: Callable[[], bool]) -> None:
        """Raises if the master ends or a node cannot join, since that was most likely set up wrongly."""

        def steps() -> Iterator[None]:
            yield from resize(self._fleet, self._layout, counts)
            while not is_ready():
                yield

        for _ in steps():
            if ended := self._turn():
                raise SetupError(ended.reason)
            if self._wish:
                self._answer("The cluster is still starting.")

    def run(self) -> NoReturn:
        while True:
            if self._wish:
                self._grant(self._wish)
            else:
                self._keep_running()

    def _grant(self, wish: ResizeRequest) -> None:
        log.info("scaling to %s", describe_counts(wish.counts))
        try:
            for _ in resize(self._fleet, self._layout, wish.counts):
                self._keep_running()
                if self._wish is not wish:
                    return
        except SetupError as error:
            for replica in list(self._fleet.untried):
                self._fleet.retire(replica)
            obstacle = f"{str(error).rstrip('.')}; the cluster has {describe_counts(self._fleet.counts)}."
            log.warning("cannot scale: %s", obstacle)
            self._answer(obstacle)
        else:
            self._answer(None)

    def _consider(self, wish: ResizeRequest) -> None:
        """A later wish takes over, so a node that never joins holds nothing up."""
        counts = (self._wish.counts if self._wish else self._fleet.counts) | wish.counts
        try:
            self._layout.check(counts)
        except SetupError as error:
            self._master.answer(ResizeResult(wish.ticket, self._fleet.counts, str(error)))
            return
        if self._wish:
            self._answer("A later `baton scale` has taken over.")
        self._wish = ResizeRequest(wish.ticket, counts)

    def _answer(self, obstacle: str | None) -> None:
        assert self._wish is not None
        self._master.answer(ResizeResult(self._wish.ticket, self._fleet.counts, obstacle))
        self._wish = None

    def _keep_running(self) -> None:
        if ended := self._turn():
            self._master.restart_later(ended)
        self._master.tend()

    def _turn(self) -> ChildExit | None:
        """Returns the master's end, if it has come."""
        master, fleet, poll = self._master, self._fleet, select.poll()
        for source in filter(None, [master.line, master.run, *fleet.runs.values()]):
            poll.register(source.fileno(), select.POLLIN)
        readable = {descriptor for descriptor, _ in poll.poll(_TURN_MS)}
        for message in master.messages():
            if isinstance(message, NodeList):
                fleet.hear(message.nodes)
            else:
                self._consider(message)
        for replica in [replica for replica, run in fleet.runs.items() if run.fileno() in readable]:
            fleet.reap(replica)
        fleet.tend()
        if master.run is None or master.run.fileno() not in readable:
            return None
        fleet.hear(())
        return master.reap()
