"""Builds an engine from a checkpoint and a node's settings."""

import logging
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
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.followers import FollowerRanks
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.draft_model import DraftModel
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
    drafter: Drafter | None = PromptLookup() if settings.speculative is SpeculativeMethod.NGRAM else None
    if settings.speculative_model:  # first, so that the KV pool is sized from the memory that it leaves
        draft_engine = _load_draft_model(settings.speculative_model, checkpoint, settings, comm.layout.rank, cores)
        drafter = DraftModel(draft_engine, checkpoint.vocab_size, drafter)
    engine = _load_model(checkpoint, settings, comm, followers or FollowerRanks(), cores)
    if settings.speculative_model and engine.scheduler.blocks.recurrent:
        raise SetupError(
            f"{checkpoint.name} has recurrent layers, which cannot undo a draft; remove --speculative-model."
        )
    speculator = Speculator(drafter, engine.scheduler) if drafter else None
    return replace(engine, speculator=speculator, runs_ahead=engine.runs_ahead and not settings.speculative_model)


def _load_draft_model(name: str, target: Checkpoint, settings: NodeSettings, rank: int, cores: CoreShare) -> Engine:
    """It runs whole on the leader rank. On a CPU it is quantized, since its errors only cost drafts."""
    own = target.settings
    checkpoint = Checkpoint(ModelSettings(name, trust_remote_code=own.trust_remote_code, cache_dir=own.cache_dir))
    if checkpoint.pooling or not model_family(checkpoint):
        raise SetupError(f"--speculative-model needs a generating model of one of Baton's own families, unlike {name}.")
    tokens, target_tokens = (each.load_tokenizer().get_vocab() for each in (checkpoint, target))
    if len(tokens.items() & target_tokens.items()) < _SHARED_VOCABULARY * max(len(tokens), len(target_tokens)):
        raise SetupError(f"--speculative-model needs the vocabulary of {target.name}, and {name} has another.")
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
    engine = _load_model(checkpoint, settings, Communicator(), FollowerRanks(), cores)
    if engine.scheduler.blocks.recurrent:
        raise SetupError(f"--speculative-model cannot be {name}, whose recurrent layers cannot undo a draft.")
    return engine


def _load_model(
    checkpoint: Checkpoint, settings: NodeSettings, comm: Communicator, followers: FollowerRanks, cores: CoreShare
) -> Engine:
    own, layout = ModelShard(checkpoint, settings, comm, cores), comm.layout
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
