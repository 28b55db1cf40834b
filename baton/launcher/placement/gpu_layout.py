"""Chooses which nodes `baton serve` starts on this host's GPUs, and on which of them.

The candidates are a GPU for each node, two nodes on one GPU, and one unified node. A candidate is judged by assigning
its devices and shares of memory as the launcher will, and then sizing each KV pool as the node will. The first whose
pools are all ample wins. If there is none, smaller pools will do.

The nodes of a GPU share one copy of the weights. Yet two are put there unasked only if two copies would fit, since
`baton update` needs the old weights and the new side by side.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product

from baton.flags import flag_name
from baton.launcher.placement.cluster_layout import PAIR, UNIFIED, ReplicaPlacer
from baton.launcher.placement.local_hosts import divide_memory
from baton.launcher.settings import RoleParallelSettings
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import RoleName
from baton_common.protocol.scaling import RoleCounts, describe_counts
from baton_common.settings import Dtype, KernelBackendName, NodeSettings, Quantization
from baton_common.system.host import free_memory_bytes
from model_engine.backends import device_names, device_of, has_triton
from model_engine.backends.gpus import UsableGpu, automatic_gpus, survey_gpus
from model_engine.backends.interface import DeviceMemory
from model_engine.execution.gpu_footprint import GpuFootprint, gpu_footprint, transformers_footprint
from model_engine.execution.pool_sizing import DRIVER_BYTES, ample_tokens, describe_size, pool_size
from model_engine.models import model_family
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.weights import WeightLoader

logger = logging.getLogger(__name__)

_MAX_UTILIZATION = 0.97  # the highest --gpu-memory-utilization that an error message suggests


@dataclass(frozen=True)
class _RequestedGpuLayout:
    node: NodeSettings
    per_role: RoleParallelSettings
    counts: RoleCounts  # empty if the planner may choose them
    gpus: Sequence[UsableGpu]


@dataclass(frozen=True)
class _NodeGpuAssignment:
    node: NodeSettings
    counts: RoleCounts
    devices: list[tuple[RoleName, list[str]]]  # each node's role, and the devices of its ranks
    is_shared: bool  # some GPU holds more than one rank
    is_ample: bool  # every KV pool is as large as wanted


def fit_to_gpus(
    checkpoint: Checkpoint, node: NodeSettings, per_role: RoleParallelSettings, counts: RoleCounts
) -> tuple[NodeSettings, RoleCounts]:
    """Returns the node settings with their devices chosen, and the node counts. Counts that were given are kept."""
    names = device_names(node)
    if node.kernels is not KernelBackendName.CPU and "auto" in names and not automatic_gpus():
        # Name the CPU explicitly, or each node would probe the GPUs again and repeat the warning.
        names = ["cpu" if name == "auto" else name for name in names]
        node = replace(node, devices=",".join(names)) if node.devices else replace(node, device="cpu")
    wants_gpus = node.kernels is not KernelBackendName.CPU and any(name.startswith(("auto", "cuda")) for name in names)
    if not (wants_gpus and survey_gpus().usable):  # the node itself reports an unusable device
        return node, counts or _cpu_counts(checkpoint, node)

    planner, request = _GpuLayoutPlanner(checkpoint), _RequestedGpuLayout(node, per_role, counts, survey_gpus().usable)
    weights = describe_size(planner.footprint(node, ShardLayout()).weight_bytes)
    if (plan := planner.best(request)) is None:
        free = ", ".join(f"{describe_size(gpu.free_bytes)} on {gpu.device}" for gpu in request.gpus)
        raise SetupError(
            f"Too little GPU memory for {describe_counts(_candidate_counts(request)[-1])}: the weights "
            f"take {weights} on each GPU, each rank another 1.1 GB and its KV, and there is {free} free; "
            f"{', or '.join(_remedies(planner, request))}."
        )
    if not counts and plan.counts == UNIFIED:
        reason = f"one node has the GPU, since two copies of {weights} of weights would leave too little for KV"
    else:
        reason = "a GPU is shared" if plan.is_shared else "no GPU is shared"
    placement = ", ".join(f"{role} on {'+'.join(devices)}" for role, devices in plan.devices)
    logger.info("the layout is %s; %s", placement, reason)
    return plan.node, plan.counts


def _cpu_counts(checkpoint: Checkpoint, node: NodeSettings) -> RoleCounts:
    """CPU nodes share their weights, but each that runs through `transformers` has a copy of its own."""
    if model_family(checkpoint) is None:
        weights = WeightLoader(checkpoint, node.dtype, Quantization.NONE)
        size_bytes = transformers_footprint(checkpoint, weights, in_float32=node.dtype is Dtype.AUTO).weight_bytes
        if 3 * size_bytes > free_memory_bytes():  # the third is for the KV, and for loading
            logger.info(
                "the layout is one unified node, since each copy of the weights takes %s", describe_size(size_bytes)
            )
            return UNIFIED
    return PAIR


class _GpuLayoutPlanner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._footprint = cache(self._measure)

    def footprint(self, node: NodeSettings, shard: ShardLayout) -> GpuFootprint:
        in_float32 = node.kernels is KernelBackendName.REFERENCE or not has_triton()
        return self._footprint(node.dtype, node.quantization, shard, in_float32)

    def best(self, request: _RequestedGpuLayout) -> _NodeGpuAssignment | None:
        candidates = product(_candidate_counts(request), _device_choices(request))
        plans = [plan for counts, node in candidates if (plan := self._plan(request, node, counts))]
        # Where memory is short, a second copy of the weights is the worst use for it.
        return min(plans, key=lambda plan: (not plan.is_ample, not plan.is_ample and plan.is_shared), default=None)

    def _measure(self, dtype: Dtype, quantization: Quantization, shard: ShardLayout, in_float32: bool) -> GpuFootprint:
        weights = WeightLoader(self._checkpoint, dtype, quantization)
        return gpu_footprint(self._checkpoint, weights, shard, in_float32=in_float32)

    def _plan(self, request: _RequestedGpuLayout, node: NodeSettings, counts: RoleCounts) -> _NodeGpuAssignment | None:
        """Sizes the KV pools of one candidate. Returns None if a node would refuse to start."""
        gpus = {gpu.device: gpu for gpu in request.gpus}
        replicas = ReplicaPlacer(node, request.per_role).add_replicas([], counts)
        devices = [(replica.role, _devices_of(replica.settings)) for replica in replicas]
        use = Counter(device for _, own in devices for device in own if device in gpus)
        shared = [gpus[device] for device, ranks in use.items() if ranks > 1]
        # Nodes that start together each see the same memory as free, so their shares must add up to no more than that.
        free = (math.floor(100 * (gpu.free_bytes + DRIVER_BYTES) / gpu.total_bytes) / 100 for gpu in shared)
        asked = node.gpu_share
        node = replace(node, gpu_memory_utilization=min([asked, *free]))
        replicas = ReplicaPlacer(node, request.per_role).add_replicas([], counts)

        context, tokens = self._checkpoint.max_model_len, list[int]()
        for settings, (_, own) in zip(divide_memory(replicas, replicas, []), devices, strict=True):
            for rank, device in enumerate(own):
                if (gpu := gpus.get(device)) is None:
                    continue
                weight_bytes, state, shareable_bytes = self.footprint(
                    settings, ShardLayout(settings.tp, settings.pp, rank)
                )
                share = (settings.gpu_memory_utilization or 0) / own.count(device)
                of_rank, memory = (
                    replace(settings, gpu_memory_utilization=share),
                    DeviceMemory(*gpu[1:], shareable_bytes if request.counts else 0),
                )
                try:
                    tokens.append(pool_size(of_rank, state, context, weight_bytes, memory).pages * node.page_size)
                except SetupError:
                    return None
        wanted = max(ample_tokens(context), self._checkpoint.settings.max_model_len or 0)
        wanted = node.kv_tokens or min(wanted, node.max_num_seqs * context)
        return _NodeGpuAssignment(node, counts, devices, bool(shared), all(count >= wanted for count in tokens))


def _candidate_counts(request: _RequestedGpuLayout) -> list[RoleCounts]:
    if request.counts:
        return [request.counts]
    return [PAIR, UNIFIED] if request.per_role == RoleParallelSettings() else [PAIR]  # --prefill-tp etc. imply a pair


def _device_choices(request: _RequestedGpuLayout) -> Iterator[NodeSettings]:
    """Yields settings for all GPUs, emptiest first, and then for ever fewer, unless the operator named devices."""
    if request.node.devices is not None or request.node.device not in ("auto", "cuda"):
        yield request.node
        return
    # Free memory is rounded to gigabytes, so that GPUs that are about equal keep their order.
    names = [gpu.device for gpu in sorted(request.gpus, key=lambda gpu: -round(gpu.free_bytes / 1e9))]
    for count in range(len(names), 0, -1):
        yield replace(request.node, devices=",".join(names[:count]))


def _devices_of(node: NodeSettings) -> list[str]:
    devices = (device_of(node, rank) for rank in range(node.ranks))
    return ["cuda:0" if device == "cuda" else device for device in devices]


def _remedies(planner: _GpuLayoutPlanner, request: _RequestedGpuLayout) -> Iterator[str]:
    """Yields advice for an error message: the changes that make this model fit, then two that suit any model."""

    def fits(changed: _RequestedGpuLayout) -> bool:
        with suppress(SetupError):  # the model cannot be sharded that way
            return planner.best(changed) is not None
        return False

    node, alone = request.node, replace(request, per_role=RoleParallelSettings(), counts=UNIFIED)
    anywhere = replace(node, device="auto", devices=None)
    in_the_way = ["--device", "--devices"] if node.devices or node.device not in ("auto", "cuda") else []
    in_the_way += [flag_name(name) for name, value in asdict(request.per_role).items() if value]
    unless_named = f" without {' or '.join(in_the_way)}" if in_the_way else ""
    for tp in range(1, len(request.gpus) + 1):
        if fits(replace(alone, node=replace(anywhere, tp=tp, pp=1))):
            yield f"give --unified 1{f' --tp {tp}' * (tp > 1 or node.ranks > 1)}{unless_named}"
            break
    empty = [gpu._replace(free_bytes=gpu.total_bytes - DRIVER_BYTES) for gpu in request.gpus]
    if fits(replace(request, gpus=empty)):
        yield "stop the other programs on the GPU"
    changes = {
        "lower --kv-tokens": replace(node, kv_tokens=None),
        "give --dtype bfloat16": replace(node, dtype=Dtype.BFLOAT16),
        f"give --gpu-memory-utilization {_MAX_UTILIZATION}": replace(node, gpu_memory_utilization=_MAX_UTILIZATION),
    }
    yield from (remedy for remedy, changed in changes.items() if fits(replace(request, node=changed)))
    yield "serve a quantized GGUF file of it with --backend llama-cpp, which keeps on the GPU what fits"
    yield f"give --device cpu{' without --devices' * bool(node.devices)}"
