"""The launcher's main loop: it restarts the master and nodes that exit, and carries out the master's requests."""

import logging
import select
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NoReturn

from baton.launcher.children import ChildExit
from baton.launcher.placement.cluster_layout import ReplicaPlacer
from baton.launcher.replicas import AddedModelNode, SupervisedNode
from baton.launcher.supervision.changes import POLL_S, resize_steps, start_and_join, update_steps
from baton.launcher.supervision.master_process import MasterProcess
from baton.launcher.supervision.replica_set import SupervisedNodeSet
from baton_common.errors import SetupError
from baton_common.protocol.scaling import (
    LauncherMessage,
    NewWeights,
    NodeListMessage,
    ResizeMessage,
    ResizeResult,
    RetireModelMessage,
    RoleCounts,
    describe_counts,
)

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        master: MasterProcess,
        replica_set: SupervisedNodeSet,
        layout: ReplicaPlacer,
        added: SupervisedNodeSet,
        fetch_weights: Callable[[NewWeights], int],
    ) -> None:
        self._fetch_weights = fetch_weights
        self._master = master
        self._replica_set = replica_set
        self._added = added  # the nodes of --add-model, which no resize concerns
        self._layout = layout
        self._request: ResizeMessage | None = None

    def start(self, counts: RoleCounts, added: Sequence[SupervisedNode], is_ready: Callable[[], bool]) -> None:
        """Starts the nodes and waits until the cluster is ready. A failure now is likely a wrong flag, so it raises."""

        def steps() -> Iterator[None]:
            yield from resize_steps(self._replica_set, self._layout, counts)
            for replica in added:  # in turn, since each takes its part of the GPU memory that is left
                yield from start_and_join(self._added, [replica])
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
        steps = resize_steps(self._replica_set, self._layout, request.counts)
        if request.weights is None:
            logger.info("scaling to %s", describe_counts(request.counts))
        else:
            logger.info("updating to the weights of %r", request.weights.model)
            fetch = partial(self._fetch_weights, request.weights)
            steps = chain(steps, update_steps(self._replica_set, self._layout, fetch))
        try:
            for _ in steps:
                self._keep_running()
                if self._request is not request:
                    return
        except SetupError as error:
            for replica in list(self._replica_set.never_joined):
                self._replica_set.retire(replica)
            failure = f"{str(error).rstrip('.')}; the cluster has {describe_counts(self._replica_set.counts)}."
            logger.warning("cannot %s: %s", "update" if request.weights else "scale", failure)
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
            self._finish_request(f"A later `baton {'update' if request.weights else 'scale'}` has taken over.")
        self._request = replace(request, counts=counts)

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
        readable = {descriptor for descriptor, _ in poll.poll(1000 * POLL_S)}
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
