"""`HostProvider` on Ray: tracks the cluster's free resources, and allocates them to the ranks of new nodes."""

from collections.abc import Sequence

import ray
from ray._private.state import available_resources_per_node  # a developer API, with no public counterpart

from baton.launcher.on_ray.commands import RankAllocation
from baton.launcher.on_ray.node import RESERVE_TIMEOUT_S, RayNodeHandle, reserve
from baton.launcher.on_ray.placement import Raylet, RayNodeDemand, RayResources, place
from baton.launcher.placement.kv_memory import kv_share
from baton.launcher.replicas import NodeCommand, NodeProcessHandle, SupervisedNode
from baton.launcher.settings import RaySettings
from baton_common.errors import SetupError
from baton_common.net.listeners import is_loopback, parse_address
from baton_common.protocol.messages import Address
from baton_common.settings import KernelBackendName, SecuritySettings


class RayHostProvider:
    def __init__(self, settings: RaySettings, bound: Address, security: SecuritySettings, command: NodeCommand) -> None:
        """`bound` is where the master listens."""
        self._settings, self._security, self._command = settings, security, command
        self._nodes: dict[SupervisedNode, RayNodeHandle] = {}
        raylets, own_id = _raylets(), ray.get_runtime_context().get_node_id()
        self._local = next(raylet for raylet in raylets if raylet.id == own_id)
        self._has_gpus = any(raylet.total.gpus for raylet in raylets)
        self._loopback = bound.host if is_loopback(bound.host) else None
        if self._loopback and (far := [raylet.address for raylet in raylets if not self._is_here(raylet)]):
            raise SetupError(
                f"Ray has other hosts, such as {far[0]}, which cannot reach a master on {bound.host}; "
                f"give --host {self._local.address}."
            )
        self.master_address = bound._replace(host=self._local.address) if bound.host in ("0.0.0.0", "::") else bound
        # A host that offers Ray no CPUs runs no ranks, so the master needs no reservation there.
        self._for_master = RayResources(cpus=settings.master_cpus if self._local.total.cpus else 0)
        if self._for_master.cpus:
            self._reserve_for_master()

    def require_capacity(self, starting: Sequence[SupervisedNode], stopping: Sequence[SupervisedNode]) -> None:
        self._plan(starting, stopping)

    def start(self, starting: Sequence[SupervisedNode], replicas: Sequence[SupervisedNode]) -> list[NodeProcessHandle]:
        for replica, allocations in zip(starting, self._plan(starting, []), strict=True):
            rendezvous = _rendezvous(replica) or Address(allocations[0].advertise, 0)
            self._nodes[replica] = RayNodeHandle(replica, allocations, rendezvous, self._security, self._command)
        return [self._nodes[replica] for replica in starting]

    def _reserve_for_master(self) -> None:
        local, wanted = self._local, self._for_master
        if not (local.total.holds(wanted) and reserve([(local, wanted)]).wait(RESERVE_TIMEOUT_S)):
            free = _resources(available_resources_per_node().get(local.id, {}))
            raise SetupError(
                f"Too few resources on Ray: --master-cpus is {wanted.cpus}, but {local.address} has {free} free."
            )

    def _plan(
        self, starting: Sequence[SupervisedNode], stopping: Sequence[SupervisedNode]
    ) -> list[list[RankAllocation]]:
        self._nodes = {replica: node for replica, node in self._nodes.items() if not node.closed}
        nodes = self._nodes.items()
        staying = [each for replica, node in nodes if replica not in stopping for each in node.allocations]
        freeing = [each for replica, node in nodes if replica in stopping for each in node.allocations]
        free = self._free(staying, freeing)
        shapes = [self._shape(replica, {raylet.address for raylet in free}) for replica in starting]
        placed = place(shapes, free, self._settings.ray_placement)
        ranks = [list(zip(raylets, shape.ranks, strict=True)) for raylets, shape in zip(placed, shapes, strict=True)]
        new_pools = [raylet.address for node in ranks for raylet, needs in node if not needs.gpus]

        def allocate(replica: SupervisedNode, device: str, raylet: Raylet, needs: RayResources) -> RankAllocation:
            held = [each.kv_share for each in staying if each.raylet.address == raylet.address and each.kv_share]
            count = new_pools.count(raylet.address)
            share = 0.0 if needs.gpus else kv_share(replica.settings, held, count, len(held) + count)
            reserved = self._for_master.cpus if raylet == self._local else 0
            return RankAllocation(raylet, needs, device, self._loopback or raylet.address, share, reserved)

        return [
            [allocate(replica, device, *rank) for device, rank in zip(self._devices(replica), node, strict=True)]
            for replica, node in zip(starting, ranks, strict=True)
        ]

    def _free(self, staying: Sequence[RankAllocation], freeing: Sequence[RankAllocation]) -> dict[Raylet, RayResources]:
        """The free resources of each raylet. Ray's figures lag, so they are capped by the total less our own share."""
        available, free = available_resources_per_node(), {}
        for raylet in _raylets():
            if self._loopback and not self._is_here(raylet):  # a host that joined later cannot reach the master
                continue
            ours = [allocation.resources for allocation in staying if allocation.raylet == raylet]
            not_ours = raylet.total - RayResources.total([*ours, self._for_master] if raylet == self._local else ours)
            freed = [allocation.resources for allocation in freeing if allocation.raylet == raylet]
            reported = RayResources.total([_resources(available.get(raylet.id, {})), *freed])
            free[raylet] = RayResources(min(not_ours.gpus, reported.gpus), min(not_ours.cpus, reported.cpus))
        return free

    def _shape(self, replica: SupervisedNode, addresses: set[str]) -> RayNodeDemand:
        ranks = [
            RayResources(int(device == "cuda"), replica.settings.threads or 1) for device in self._devices(replica)
        ]
        rendezvous = _rendezvous(replica)
        first_address = rendezvous.host if rendezvous and rendezvous.host in addresses else None
        return RayNodeDemand(ranks, replica.settings.tp, first_address)

    def _devices(self, replica: SupervisedNode) -> list[str]:
        automatic = "cuda" if self._has_gpus and replica.settings.kernels is not KernelBackendName.CPU else "cpu"
        return [automatic if device == "auto" else device for device in replica.devices]

    def _is_here(self, raylet: Raylet) -> bool:
        return raylet.address == self._local.address or is_loopback(raylet.address)


def _rendezvous(replica: SupervisedNode) -> Address | None:
    text = replica.settings.tp_master_addr
    return parse_address(text, "--tp-master-addr") if text and replica.settings.ranks > 1 else None


def _raylets() -> list[Raylet]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    raylets = [Raylet(node["NodeID"], node["NodeManagerAddress"], _resources(node["Resources"])) for node in alive]
    return sorted(raylets, key=lambda raylet: (raylet.address, raylet.id))


def _resources(amounts: dict[str, float]) -> RayResources:
    return RayResources(int(amounts.get("GPU", 0)), int(amounts.get("CPU", 0)))
