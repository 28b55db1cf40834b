"""The command of each rank, from what Ray has given its node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.launcher.children import ChildSpec
from baton.launcher.on_ray.placement import Raylet, Resources
from baton.launcher.replicas import NodeCommand, Replica
from baton_common.protocol.messages import Address
from baton_common.settings import GPU_UTILIZATION


@dataclass(frozen=True)
class RankAllocation:
    """What is set aside for one rank."""

    raylet: Raylet
    resources: Resources
    device: str
    advertise: str
    kv_share: float
    reserved_cores: int  # of its host, for the master


@dataclass(frozen=True)
class HostInfo:
    """What a rank's actor finds on its host."""

    version: str
    hostname: str
    cores: int
    gpus: Sequence[str]  # the rank's own


def rank_commands(
    replica: Replica,
    berths: Sequence[RankAllocation],
    sites: Sequence[HostInfo],
    rendezvous: Address | None,
    command: NodeCommand,
) -> list[ChildSpec]:
    """A rank sees all the cards that its node has on its host, which NCCL needs to copy directly between them."""
    visible: dict[str, list[str]] = {berth.raylet.address: [] for berth in berths}
    devices = []
    for berth, site in zip(berths, sites, strict=True):
        cards = visible[berth.raylet.address]
        devices.append(f"cuda:{len(cards)}" if site.gpus else berth.device)
        cards += site.gpus
    settings, children = replica.settings, []
    utilization = GPU_UTILIZATION if settings.gpu_memory_utilization is None else settings.gpu_memory_utilization
    for rank, (berth, site) in enumerate(zip(berths, sites, strict=True)):
        cores = max(1, min(site.cores, berth.raylet.total.cpus) - berth.reserved_cores)
        advertise = Address(berth.advertise, 0)
        own = replace(
            settings,
            device=devices[rank],
            devices=",".join(devices),
            cores=min(cores, settings.cores or cores),
            advertise=str(advertise),
            tp_master_addr=rendezvous and str(rendezvous),
            kv_memory_fraction=berth.kv_share,
            gpu_memory_utilization=utilization,
        )
        child = command(replica.role, own, [f"--rank={rank}"] if rendezvous else [])
        cards_seen = {"CUDA_VISIBLE_DEVICES": ",".join(visible[berth.raylet.address])}
        children.append(replace(child, environment={**child.environment, **cards_seen}))
    return children
