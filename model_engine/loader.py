"""Builds an engine from a checkpoint and a node's settings."""

import logging
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import KernelBackendName, ModelSettings, NodeSettings, Quantization, SpeculativeMethod
from model_engine.backends import device_of, share_cores
from model_engine.backends.core_share import CoreShare
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.sliding_window import WindowPool
from model_engine.engine import Engine
from model_engine.execution.model_runner import ModelRunner
from model_engine.execution.model_shard import ModelShard, ShardInfo
from model_engine.execution.pool_sizing import KvPoolSize
from model_engine.models import model_family
from model_engine.models.interface import ModelBuilder
from model_engine.models.layers.mtp import NoMtpHead
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.followers import FollowerRanks
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.draft_model import DraftModel
from model_engine.speculation.hidden_states import HiddenStates
from model_engine.speculation.mtp_drafter import MtpDrafter
from model_engine.speculation.prompt_lookup import PromptLookup
from model_engine.speculation.speculator import Drafter, Speculator

logger = logging.getLogger(__name__)


_WARM_UP_TOKENS = 12
_DRAFT_KV_TOKENS = 32768  # drafting pays only while streams are few
_SHARED_VOCABULARY = 0.99  # models of one family may differ in a few special tokens


def load_engine(
    checkpoint: Checkpoint,
    settings: NodeSettings,
    comm: Communicator | None = None,
    followers: FollowerRanks | None = None,
) -> Engine:
    comm, cores = comm or Communicator(), share_cores(settings, checkpoint.settings.cache_folder)
    # What drafts is loaded first, so that the KV pool is sized from the memory that it leaves.
    drafter, hidden_states = _load_drafter(checkpoint, settings, comm.layout.rank, cores)
    taken_bytes = drafter.shard.bytes_with_room(settings.page_size) if isinstance(drafter, DraftModel) else 0
    own = ModelShard(checkpoint, settings, comm, cores, drafter_bytes=taken_bytes)
    engine = _engine_of(own, checkpoint, settings, comm, followers or FollowerRanks(), cores)
    return replace(
        engine,
        speculator=Speculator(drafter, engine.scheduler) if drafter else None,
        hidden_states=hidden_states,
        runs_ahead=engine.runs_ahead and not isinstance(drafter, DraftModel),
    )


def _load_drafter(
    checkpoint: Checkpoint, settings: NodeSettings, rank: int, cores: CoreShare
) -> tuple[Drafter | None, HiddenStates | None]:
    lookup = None if settings.speculative is SpeculativeMethod.NONE else PromptLookup()
    if settings.speculative_model:
        if settings.speculative is SpeculativeMethod.MTP:
            raise SetupError("Give --speculative mtp or --speculative-model, not both.")
        small = _draft_checkpoint(settings.speculative_model, checkpoint)
        engine = _load_for_drafting(small, settings, rank, cores)
        return DraftModel(engine, checkpoint.vocab_size, lookup), None
    if settings.speculative is SpeculativeMethod.MTP:
        if head := _load_mtp_head(checkpoint, settings, rank, cores):
            return MtpDrafter(head, hidden_states := HiddenStates(), lookup), hidden_states
        logger.warning("%s has no MTP head that Baton can use, so drafts are by n-gram lookup alone", checkpoint.name)
    return lookup, None


def _draft_checkpoint(name: str, target: Checkpoint) -> Checkpoint:
    own = target.settings
    checkpoint = Checkpoint(ModelSettings(name, trust_remote_code=own.trust_remote_code, cache_dir=own.cache_dir))
    if checkpoint.pooling or not model_family(checkpoint):
        raise SetupError(f"--speculative-model needs a generating model of one of Baton's own families, unlike {name}.")
    tokens, target_tokens = (each.load_tokenizer().get_vocab() for each in (checkpoint, target))
    if len(tokens.items() & target_tokens.items()) < _SHARED_VOCABULARY * max(len(tokens), len(target_tokens)):
        raise SetupError(f"--speculative-model needs the vocabulary of {target.name}, and {name} has another.")
    return checkpoint


def _load_mtp_head(target: Checkpoint, settings: NodeSettings, rank: int, cores: CoreShare) -> Engine | None:
    """Its KV depends on more than the tokens of its shadows, so it cannot be cached by those."""
    if build := getattr(model_family(target), "build_mtp_head", None):
        with suppress(NoMtpHead):
            plain = Checkpoint(replace(target.settings, lora_modules=None))
            return _load_for_drafting(plain, replace(settings, no_prefix_cache=True), rank, cores, build)
    return None


def _load_for_drafting(
    checkpoint: Checkpoint,
    settings: NodeSettings,
    rank: int,
    cores: CoreShare,
    build_mtp_head: ModelBuilder | None = None,
) -> Engine:
    """What drafts runs whole on the leader rank. On a CPU it is quantized, since its errors only cost drafts."""
    device = device_of(settings, rank)
    is_quantized = device == "cpu" and settings.kernels is not KernelBackendName.REFERENCE
    settings = replace(
        settings,
        tp=1,
        pp=1,
        device=device,
        devices=None,
        quantization=Quantization.INT8 if is_quantized else Quantization.NONE,
        chunk_tokens=None,
        kv_tokens=min(settings.kv_tokens or _DRAFT_KV_TOKENS, _DRAFT_KV_TOKENS),
    )
    own = ModelShard(checkpoint, settings, comm := Communicator(), cores, build_mtp_head)
    return _engine_of(own, checkpoint, settings, comm, FollowerRanks(), cores)


def _engine_of(
    own: ModelShard,
    checkpoint: Checkpoint,
    settings: NodeSettings,
    comm: Communicator,
    followers: FollowerRanks,
    cores: CoreShare,
) -> Engine:
    layout = comm.layout
    shards = tuple(info for _, info in sorted({layout.rank: own.info, **followers.shard_infos()}.items()))
    if len({shard.fingerprint for shard in shards}) > 1:
        raise SetupError("The ranks of this node hold different models; give all the same MODEL and precision.")
    size = _common_size(shards, settings, checkpoint.max_model_len)
    followers.allocate(size)
    stage = own.with_pool(size)

    recurrent = any(spec.kind == "slot" for shard in shards for spec in shard.state)
    caching, encoder = not settings.no_prefix_cache, own.model.encoder
    chunk_tokens = settings.chunk_tokens or min(shard.chunk_tokens for shard in shards)
    window = _window_pool(shards, size, settings.page_size)
    blocks = BlockManager(
        size.pages, settings.page_size, size.slots, caching=caching, recurrent=recurrent, window=window
    )
    max_tokens = min(checkpoint.max_model_len, blocks.capacity_tokens)
    encoder_cache = EncoderCache(encoder.frame_shape, settings.latent_tokens, max_tokens) if encoder else EncoderCache()
    runner = ModelRunner(stage, followers, encoder_cache)
    blocks.copy = runner.copy
    scheduler = Scheduler(blocks, chunk_tokens, checkpoint.short_context)
    numerics = ",".join(dict.fromkeys(shard.numerics for shard in shards))
    shares_cores = layout.ranks == 1 and own.info.device == "cpu"
    return Engine(
        scheduler=scheduler,
        runner=runner,
        pool=stage.pool,
        step_times=_warm_up(runner, blocks, min(_WARM_UP_TOKENS, max_tokens)),
        fingerprint=own.info.fingerprint,
        numerics=numerics if layout.tp == 1 else f"{numerics}/tp{layout.tp}",
        vocab_size=checkpoint.vocab_size,
        max_tokens=max_tokens,
        encoder=encoder,
        adapters=len(own.info.fingerprint.adapters),
        bidirectional_tokens=own.model.bidirectional_tokens,
        encoder_cache=encoder_cache,
        cores=cores if shares_cores else None,
        core_group=cores.group if shares_cores else stage.backend.gpu_id,
        stages=layout.pp,
        runs_ahead=own.can_run_ahead and layout.ranks == 1 and not recurrent,
        shards=shards,
        rank_times=lambda: tuple(time for _, time in sorted({layout.rank: stage.time, **followers.times()}.items())),
    )


def _common_size(shards: tuple[ShardInfo, ...], settings: NodeSettings, max_model_len: int) -> KvPoolSize:
    """One block table serves all ranks, so every rank gets the pool that the smallest can afford."""
    pages, slots = min(shard.room.pages for shard in shards), min(shard.room.slots for shard in shards)
    window_pages = min((shard.room.window_pages for shard in shards if shard.room.window_pages), default=0)
    size = KvPoolSize(pages, slots, min(pages, window_pages))
    if size.pages * settings.page_size < max_model_len and settings.kv_tokens is None:
        logger.warning("free memory limits a prompt and its answer to %d tokens", size.pages * settings.page_size)
    if size.slots < settings.max_num_seqs:
        logger.warning("free memory limits this node to %d sequences at once", size.slots)
    return size


def _window_pool(shards: tuple[ShardInfo, ...], size: KvPoolSize, page_size: int) -> WindowPool | None:
    if not (window := max([0, *(spec.window or 0 for shard in shards for spec in shard.state)])):
        return None
    return WindowPool(size.window_pages, page_size, window, min(shard.step_tokens for shard in shards))


def _warm_up(runner: ModelRunner, blocks: BlockManager, tokens: int) -> StepTimeEstimator:
    """Starts the threads and maps the weights, so that the first request does not pay for it, and times two steps.

    Each is run twice, since a size's first run may load code, and any run may be paused.
    """
    table = blocks.allocate(tokens)
    assert table is not None

    def step_s(count: int) -> float:
        sequence = Sequence.of(GenerateCommand(Attempt("warm-up", 0, 0), (0,) * count, count + 1, SamplingParams()))
        began_at = perf_counter()
        runner.run([ScheduledChunk(sequence, table, 0, count)])
        return perf_counter() - began_at

    step_s(1)
    one_token_s, tokens_s = (min(step_s(count), step_s(count)) for count in (1, tokens))
    table.release()
    return StepTimeEstimator.from_warm_up(one_token_s, tokens, tokens_s)
