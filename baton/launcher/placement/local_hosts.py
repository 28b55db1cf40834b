"""Nodes on this machine: one child process each, which starts its own ranks."""

import socket
from collections.abc import Sequence
from dataclasses import replace

from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.placement.kv_memory import kv_share
from baton.launcher.replicas import NodeCommand, Replica, RunningNode
from baton_common.settings import GPU_UTILIZATION, NodeSettings


class _LocalNode(ChildProcess):
    def __init__(self, child: ChildSpec, settings: NodeSettings) -> None:
        super().__init__(child)
        self.settings = settings
        self.closed = False

    def has_process(self, host: str, pid: int) -> bool:
        return (host, pid) == (socket.gethostname(), self.pid)

    def close(self) -> None:
        super().close()
        self.closed = True


class LocalHosts:
    def __init__(self, command: NodeCommand) -> None:
        self._command = command
        self._runs: dict[Replica, _LocalNode] = {}

    def require_room(self, arriving: Sequence[Replica], leaving: Sequence[Replica]) -> None:
        staying = [replica for replica in self._running() if replica not in leaving]
        divide_memory(arriving, [*staying, *arriving], self._held(staying))

    def start(self, arriving: Sequence[Replica], replicas: Sequence[Replica]) -> list[RunningNode]:
        shares = divide_memory(arriving, replicas, self._held(self._running()))
        for replica, settings in zip(arriving, shares, strict=True):
            self._runs[replica] = _LocalNode(self._command(replica.role, settings, []), settings)
        return [self._runs[replica] for replica in arriving]

    def _running(self) -> list[Replica]:
        self._runs = {replica: run for replica, run in self._runs.items() if not run.closed}
        return list(self._runs)

    def _held(self, replicas: Sequence[Replica]) -> list[float]:
        return [self._runs[replica].settings.kv_memory_fraction for replica in replicas if _uses_host_memory(replica)]


def divide_memory(
    arriving: Sequence[Replica], replicas: Sequence[Replica], held: Sequence[float]
) -> list[NodeSettings]:
    """A node on a card takes no more than is free there, so what others hold matters only in the host's memory."""

    def share_of(replica: Replica) -> NodeSettings:
        settings, fraction = replica.settings, replica.settings.kv_memory_fraction
        if _uses_host_memory(replica):
            fraction = kv_share(
                settings, held, sum(map(_uses_host_memory, arriving)), sum(map(_uses_host_memory, replicas))
            )
        sharers = max((sum(card in _cards(other) for other in replicas) for card in _cards(replica)), default=1)
        utilization = GPU_UTILIZATION if settings.gpu_memory_utilization is None else settings.gpu_memory_utilization
        return replace(settings, kv_memory_fraction=fraction, gpu_memory_utilization=utilization / sharers)

    return list(map(share_of, arriving))


def _uses_host_memory(replica: Replica) -> bool:
    return not all(device.startswith("cuda") for device in replica.devices)


def _cards(replica: Replica) -> set[str]:
    """A device without a number may be the first card."""
    return {device.partition(":")[2] or "0" for device in replica.devices if device != "cpu"}
