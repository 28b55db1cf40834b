"""Decides whether CPU nodes are pinned to NUMA domains, and pins or interleaves a rank's process.

Whoever starts the nodes decides once, by turning `--numa auto` into a list of domains, from which each rank is given
one. A rank that still finds `auto` interleaves its memory. The decision holds for nodes that are added later, since
nodes divide cores only with those of the same affinity, so pinned and unpinned ones would compete for them.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from baton.launcher.placement.cluster_layout import ReplicaPlacer
from baton.launcher.replicas import SupervisedNode
from baton.launcher.settings import RoleParallelSettings
from baton_common.checkpoint import Checkpoint
from baton_common.protocol.scaling import RoleCounts
from baton_common.settings import Dtype, NodeSettings, Quantization
from baton_common.system import numa
from baton_common.system.host import free_memory_bytes, usable_cores
from model_engine.backends import device_of
from model_engine.execution.gpu_footprint import gpu_footprint
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.weights import WeightLoader

logger = logging.getLogger(__name__)

_LEAST_CORES_RATIO = 0.75  # of the smallest domain to the largest, since ranks wait for the slowest of them
_BYTES_PER_WEIGHT = {Quantization.INT4: 0.75, Quantization.INT8: 1.25, Dtype.FLOAT32: 4.0}  # with scales, rounded up


def fit_to_domains(
    checkpoint: Checkpoint, node: NodeSettings, per_role: RoleParallelSettings, counts: RoleCounts
) -> NodeSettings:
    """Returns the settings with all domains in place of `--numa auto`, if these nodes should be pinned to them."""
    if not (domains := _automatic_domains(node)):
        return node
    pinned = replace(node, numa=",".join(str(domain.number) for domain in domains))
    replicas = ReplicaPlacer(pinned, per_role).add_replicas([], counts)
    if any(device_of(each.settings, rank) != "cpu" for each in replicas for rank in range(each.settings.ranks)):
        return node
    if problem := _cores_problem(node, replicas, domains) or _room_problem(checkpoint, node, replicas, domains):
        logger.info("not pinning to NUMA domains, since %s", problem)
        return node
    return pinned


def domain_of(node: NodeSettings, rank: int) -> numa.NumaDomain | None:
    """The domain that --numa names for this rank. Raises if the host has no such domain."""
    numbers = numa.named_domains(node.numa)
    return numa.require_domain(numbers[rank % len(numbers)]) if numbers else None


def place_process(node: NodeSettings, rank: int) -> NodeSettings:
    """Pins or interleaves this process, and returns its settings with the cores that it then has.

    Call it before the model loads, but after the other ranks have started, or they would inherit this one's domain.
    """
    domain = domain_of(node, rank)
    if (device := device_of(node, rank)) != "cpu":
        if domain:
            logger.warning("--numa has no effect on %s", device)
        return node
    try:
        if domain:
            numa.pin(domain)
            cores = min(domain.cores, node.cores or usable_cores())
            logger.info("running on NUMA domain %d, with %d of the host's cores", domain.number, cores)
            return replace(node, cores=cores)
        if domains := _automatic_domains(node):
            numa.interleave(domains)
            numbers = ", ".join(str(each.number) for each in domains)
            logger.info("running on NUMA domains %s, with memory interleaved", numbers)
    except OSError as error:
        level = logging.WARNING if domain else logging.INFO
        logger.log(level, "running without NUMA placement, which the system refuses (%s)", error.strerror)
    return node


def _automatic_domains(node: NodeSettings) -> list[numa.NumaDomain]:
    """The domains for `--numa auto`: none if there is just one, the calls are refused, or numactl has set a policy."""
    domains = numa.usable_domains() if node.numa == "auto" else []
    return domains if len(domains) > 1 and numa.policy_domains() == [] else []


def _cores_problem(
    node: NodeSettings, replicas: Sequence[SupervisedNode], domains: Sequence[numa.NumaDomain]
) -> str | None:
    # Each role must reach every domain, or its nodes could not borrow the cores that the other role leaves idle.
    for role, ranks in Counter(each.role for each in replicas for _ in range(each.settings.ranks)).items():
        if ranks % len(domains):
            return f"the {role} processes ({ranks}) do not divide evenly over {len(domains)} domains"
    cores = [domain.cores for domain in domains]
    if min(cores) < _LEAST_CORES_RATIO * max(cores):
        return "they differ too much in usable cores"
    if (node.cores or usable_cores()) < sum(cores):
        return "--cores or a CPU limit allows only some of their cores"
    if (node.threads or 0) > min(cores):
        return "--threads is more than a domain's cores"
    return None


def _room_problem(
    checkpoint: Checkpoint, node: NodeSettings, replicas: Sequence[SupervisedNode], domains: Sequence[numa.NumaDomain]
) -> str | None:
    """A domain has one packed file for each distinct shard on it. They must fit in what the KV pools leave."""
    files = {
        (number, ShardLayout(each.settings.tp, each.settings.pp, rank))
        for each in replicas
        for rank, number in enumerate(numa.named_domains(each.settings.numa))
    }
    copy_bytes, share = _packed_bytes(checkpoint, node), 1 - node.kv_memory_fraction
    needs = [sum(copy_bytes / shard.ranks for number, shard in files if number == each.number) for each in domains]
    is_short = any(need > share * domain.free_bytes for need, domain in zip(needs, domains, strict=True))
    if is_short or sum(needs) > share * free_memory_bytes():
        return "their copies of the weights would not fit in memory beside the KV pools"

    folder = checkpoint.settings.cache_folder.absolute() / "weights"
    disk = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
    if sum(needs) > disk.free + sum(file.stat().st_size for file in folder.glob("*-numa*[0-9]")):  # reused or evicted
        return "their copies of the weights would not fit in --cache-dir"
    return None


def _packed_bytes(checkpoint: Checkpoint, node: NodeSettings) -> float:
    """An estimate of the packed weights' size."""
    if node.quantization is Quantization.NONE and node.dtype is Dtype.AUTO and not checkpoint.quantization:
        return sum(file.stat().st_size for file in checkpoint.weight_files)
    weights = WeightLoader(checkpoint, node.dtype, node.quantization)
    count = gpu_footprint(checkpoint, weights, ShardLayout(), in_float32=True).weight_bytes / 4  # of weights
    return count * (_BYTES_PER_WEIGHT.get(node.quantization) or _BYTES_PER_WEIGHT.get(node.dtype, 2.0))
