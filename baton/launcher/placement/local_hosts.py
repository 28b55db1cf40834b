"""`HostProvider` on this machine: each node is one child process, which starts its own ranks."""

import socket
from collections.abc import Sequence
from dataclasses import replace

from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.placement.kv_memory import kv_share
from baton.launcher.replicas import AddedModelNode, NodeCommand, NodeProcessHandle, SupervisedNode
from baton_common.settings import NodeSettings


class LocalNodeProcess(ChildProcess):
    def __init__(self, child: ChildSpec, settings: NodeSettings) -> None:
        super().__init__(child)
        self.settings = settings
        self.closed = False

    def has_process(self, host: str, pid: int) -> bool:
        return (host, pid) == (socket.gethostname(), self.pid)

    def close(self) -> None:
        super().close()
        self.closed = True


class LocalHostProvider:
    def __init__(self, command: NodeCommand) -> None:
        self._command = command
        self._nodes: dict[SupervisedNode, LocalNodeProcess] = {}

    def require_capacity(self, starting: Sequence[SupervisedNode], stopping: Sequence[SupervisedNode]) -> None:
        staying = [replica for replica in self._running() if replica not in stopping]
        divide_memory(starting, [*staying, *starting], self._held(staying))

    def start(self, starting: Sequence[SupervisedNode], replicas: Sequence[SupervisedNode]) -> list[NodeProcessHandle]:
        shares = divide_memory(starting, replicas, self._held(self._running()))
        for replica, settings in zip(starting, shares, strict=True):
            self._nodes[replica] = LocalNodeProcess(self._command(replica.role, settings, []), settings)
        return [self._nodes[replica] for replica in starting]

    def _running(self) -> list[SupervisedNode]:
        self._nodes = {replica: node for replica, node in self._nodes.items() if not node.closed}
        return list(self._nodes)

    def _held(self, replicas: Sequence[SupervisedNode]) -> list[float]:
        return [self._nodes[replica].settings.kv_memory_fraction for replica in replicas if _uses_host_memory(replica)]


def divide_memory(
    starting: Sequence[SupervisedNode], replicas: Sequence[SupervisedNode], held: Sequence[float]
) -> list[NodeSettings]:
    """The settings of each starting node, with its share of memory. `held` counts only for the host's memory.

    On a GPU the running nodes need no accounting, since a new node takes no more than it finds free there.
    """
    new_pools, pools = sum(map(_uses_host_memory, starting)), sum(map(_uses_host_memory, replicas))

    def share_of(replica: SupervisedNode) -> NodeSettings:
        settings, fraction = replica.settings, replica.settings.kv_memory_fraction
        if _uses_host_memory(replica):
            fraction = kv_share(settings, held, new_pools, pools)
        sharers = max((sum(gpu in _gpus(other) for other in replicas) for gpu in _gpus(replica)), default=1)
        twins = sum(_weights_of(other) == _weights_of(replica) for other in replicas)
        utilization = settings.gpu_share / sharers
        return replace(
            settings, kv_memory_fraction=fraction, gpu_memory_utilization=utilization, weight_sharers=max(1, twins)
        )

    return list(map(share_of, starting))


def _weights_of(replica: SupervisedNode) -> object:
    """Replicas for which this is equal hold the same weights on the same GPUs, and so share them."""
    if isinstance(replica, AddedModelNode) or not _gpus(replica):
        return replica
    return replica.devices, replica.settings.tp, replica.settings.weights_version


def _uses_host_memory(replica: SupervisedNode) -> bool:
    return not all(device.startswith("cuda") for device in replica.devices)


def _gpus(replica: SupervisedNode) -> set[str]:
    """The numbers of the replica's GPUs. A device without a number, such as `auto`, may be GPU 0."""
    return {device.partition(":")[2] or "0" for device in replica.devices if device != "cpu"}
