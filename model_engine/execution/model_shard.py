"""One rank's part of a model, loaded on its device. A node of one rank has it all."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import Implementation, ModelFingerprint
from baton_common.settings import Dtype, KernelBackendName, NodeSettings
from model_engine.backends import create_backend, device_of, load_or_fall_back
from model_engine.backends.core_share import CoreShare
from model_engine.cache.state import LayerCacheSpec
from model_engine.execution.build_digest import build_digest
from model_engine.execution.gpu_footprint import transformers_footprint
from model_engine.execution.pipeline_stage import PipelineStage
from model_engine.execution.pool_sizing import KvPoolSize, pool_size
from model_engine.models import model_family
from model_engine.models.interface import Model, ModelBuilder
from model_engine.models.lora import LoraAdapters
from model_engine.models.scope import WeightScope
from model_engine.parallel.communicator import Communicator
from model_engine.weights import WeightLoader

logger = logging.getLogger(__name__)

_NEED_A_FAMILY = "tp", "pp", "quantization", "kv_cache_dtype", "cpu_isa"


@dataclass(frozen=True, slots=True)
class ShardInfo:
    """What the leader must know of each rank's shard."""

    fingerprint: ModelFingerprint
    numerics: str
    device: str
    chunk_tokens: int
    step_tokens: int  # see `pool_size`
    implementation: Implementation
    layers: tuple[int, int]  # from, and up to
    weight_bytes: int
    state: tuple[LayerCacheSpec, ...]
    room: KvPoolSize  # the largest pool that fits beside its weights

    def bytes_with_room(self, page_size: int) -> int:
        """Of its weights and that pool."""
        counts = (self.room.count_for(spec) * (page_size if spec.kind == "pages" else 1) for spec in self.state)
        return self.weight_bytes + sum(count * spec.size_bytes for count, spec in zip(counts, self.state, strict=True))


class ModelShard:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: NodeSettings,
        comm: Communicator,
        cores: CoreShare | None = None,
        build_mtp_head: ModelBuilder | None = None,
        drafter_bytes: int = 0,
    ) -> None:
        """With `build_mtp_head` it is that head, and not the model."""
        self._build_mtp_head, self._drafter_bytes = build_mtp_head, drafter_bytes
        load_or_fall_back(partial(self._load, checkpoint, comm, cores), settings)

    def _load(
        self, checkpoint: Checkpoint, comm: Communicator, cores: CoreShare | None, settings: NodeSettings
    ) -> None:
        family, layout, context = model_family(checkpoint), comm.layout, checkpoint.max_model_len
        settings = settings if family else settings_for_transformers(checkpoint, settings)
        name = f"-tp{layout.tp}-pp{layout.pp}-rank{layout.rank}" if layout.ranks > 1 else ""
        weights = WeightLoader(
            checkpoint, settings.dtype, settings.quantization, "-mtp" if self._build_mtp_head else name
        )
        self._checkpoint, self._comm = checkpoint, comm
        cache_folder = checkpoint.settings.cache_folder
        self._backend = backend = create_backend(settings, weights, cache_folder, layout.rank, cores)
        kv_dtype = settings.kv_cache_dtype.value
        adapters = LoraAdapters(checkpoint.settings, backend)
        if family:
            scope = WeightScope(adapters.backend, weights.names, comm, kv_dtype)
            build = self._build_mtp_head or family.build
            self.model = model = adapters.applied(build(checkpoint.config, scope, context), checkpoint.config)
            memory = backend.memory()
            if layout.leads and layout.pp == 1:
                warn_of_unused(weights, model, has_all_experts=layout.tp == 1)
        else:
            from model_engine.models.transformers_decoder import TransformersDecoder

            in_float32 = settings.dtype is Dtype.AUTO and backend.device == "cpu"
            estimate = transformers_footprint(checkpoint, weights, in_float32=in_float32)
            memory, least = backend.memory(), replace(settings, kv_tokens=2)
            pool_size(least, [], context, estimate.weight_bytes, memory)  # refuses what cannot fit
            decoder = TransformersDecoder(checkpoint, backend, Dtype.FLOAT32 if in_float32 else settings.dtype)
            self.model = model = decoder.model
        weight_bytes = backend.weight_bytes + model.own_bytes
        step_tokens = layout.pp * max(settings.chunk_tokens or backend.chunk_tokens, model.bidirectional_tokens)
        memory = memory._replace(taken_bytes=self._drafter_bytes)
        room = pool_size(settings, model.state, context, weight_bytes, memory, step_tokens)
        backend.load_weights()
        if not family:
            decoder.check()

        # The embeddings of the other models look at the token ids on the host.
        self.can_run_ahead = backend.is_asynchronous and family is not None and not model.side_width
        arithmetic = backend.numerics if family else f"transformers/{backend.numerics}{'/float32' * in_float32}"
        digests = checkpoint.config_digest, checkpoint.tokenizer_digest, weights.digest + adapters.digest
        self.info = ShardInfo(
            ModelFingerprint(*digests, weights.precision, kv_dtype=kv_dtype, adapters=adapters.names),
            f"{arithmetic}/kv-{kv_dtype}/{build_digest()}",
            backend.device,
            backend.chunk_tokens,
            step_tokens,
            "baton" if family else "transformers",
            (model.numbers.start, model.numbers.stop),
            weight_bytes,
            tuple(model.state),
            room,
        )

    def with_pool(self, size: KvPoolSize) -> PipelineStage:
        backend = self._backend
        pool = backend.kv_storage({spec: backend.store(spec, size.count_for(spec)) for spec in self.model.state})
        hidden = self._checkpoint.config.get_text_config().hidden_size + self.model.side_width
        return PipelineStage(self.model, backend, pool, self._comm, hidden, self._checkpoint.vocab_size)


def settings_for_transformers(checkpoint: Checkpoint, settings: NodeSettings) -> NodeSettings:
    """Refuses the flags that need a file of Baton's for the model, and picks kernels that work on torch's tensors."""
    plain = NodeSettings()
    changed = [name for name in _NEED_A_FAMILY if getattr(settings, name) != getattr(plain, name)]
    changed += ["lora_modules"] * bool(checkpoint.settings.lora_modules)
    if flags := [f"--{name.replace('_', '-')}" for name in changed] + ["--kernels cpu"] * (settings.kernels == "cpu"):
        raise SetupError(f"{checkpoint.name} runs through its class in transformers, which does not take {flags[0]}.")
    on_cpu = settings.kernels is KernelBackendName.AUTO and device_of(settings, 0) == "cpu"
    return replace(settings, kernels=KernelBackendName.REFERENCE) if on_cpu else settings


def warn_of_unused(weights: WeightLoader, model: Model, *, has_all_experts: bool) -> None:
    own = (name for name in weights.unused if has_all_experts or ".experts." not in name)
    if unused := [name for name in own if not name.startswith(model.unused_prefixes)]:
        logger.warning("the config leaves %d tensors unused, such as %s; answers may be wrong", len(unused), unused[0])
