"""Builds the command line of each rank from the resources that Ray has allocated to its node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.launcher.children import ChildSpec
from baton.launcher.on_ray.placement import Raylet, RayResources
from baton.launcher.replicas import NodeCommand, SupervisedNode
from baton_common.protocol.messages import Address


@dataclass(frozen=True)
class RankAllocation:
    """The host, device and share of memory that are reserved for one rank."""

    raylet: Raylet
    resources: RayResources
    device: str
    advertise: str
    kv_share: float
    reserved_cores: int  # cores of the rank's host that are kept for the master


@dataclass(frozen=True)
class RayHostInfo:
    """What a rank's actor reports about its host."""

    version: str
    hostname: str
    cores: int
    gpus: Sequence[str]  # the ids of the GPUs that Ray has assigned to this rank


def rank_commands(
    replica: SupervisedNode,
    allocations: Sequence[RankAllocation],
    host_infos: Sequence[RayHostInfo],
    rendezvous: Address | None,
    command: NodeCommand,
) -> list[ChildSpec]:
    """Each rank sees all of its node's GPUs on its host, which NCCL needs for peer-to-peer copies."""
    visible: dict[str, list[str]] = {allocation.raylet.address: [] for allocation in allocations}
    devices = []
    for allocation, host in zip(allocations, host_infos, strict=True):
        gpus = visible[allocation.raylet.address]
        devices.append(f"cuda:{len(gpus)}" if host.gpus else allocation.device)
        gpus += host.gpus
    settings, children = replica.settings, []
    utilization = settings.gpu_share
    for rank, (allocation, host) in enumerate(zip(allocations, host_infos, strict=True)):
        cores = max(1, min(host.cores, allocation.raylet.total.cpus) - allocation.reserved_cores)
        advertise = Address(allocation.advertise, 0)
        own = replace(
            settings,
            device=devices[rank],
            devices=",".join(devices),
            cores=min(cores, settings.cores or cores),
            advertise=str(advertise),
            tp_master_addr=rendezvous and str(rendezvous),
            kv_memory_fraction=allocation.kv_share,
            gpu_memory_utilization=utilization,
        )
        child = command(replica.role, own, [f"--rank={rank}"] if rendezvous else [])
        visible_gpus = {"CUDA_VISIBLE_DEVICES": ",".join(visible[allocation.raylet.address])}
        children.append(replace(child, environment={**child.environment, **visible_gpus}))
    return children
