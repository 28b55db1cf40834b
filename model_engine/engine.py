"""Puts an engine together from a checkpoint and a node's settings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

from common.checkpoint import Checkpoint
from common.errors import SetupError
from common.messages import Attempt, Continue, Fingerprint, RankTime
from common.sampling import Sampling
from common.settings import NodeSettings, Speculation
from model_engine.cache.block_table import CacheSpace
from model_engine.cache.pool import Pool
from model_engine.latents import Latents
from model_engine.models.interface import Encoder
from model_engine.parallel.crew import Crew
from model_engine.parallel.followers import Followers
from model_engine.runner import Runner
from model_engine.scheduler import Scheduler
from model_engine.sequence import Sequence
from model_engine.shard import Shard, Summary
from model_engine.sizing import PoolSize
from model_engine.speculation.prompt_lookup import PromptLookup
from model_engine.speculation.speculator import Speculator
from model_engine.speedometer import Speedometer
from model_engine.step import Span

log = logging.getLogger(__name__)

_TRIAL_TOKENS = 12


@dataclass(frozen=True)
class Engine:
    """A step is `plan`, `runner.execute`, `scheduler.commit`."""

    scheduler: Scheduler
    runner: Runner
    pool: Pool  # the leader's
    speedometer: Speedometer
    fingerprint: Fingerprint
    numerics: str
    vocab_size: int
    max_tokens: int  # the longest token log that fits both the model and the pool
    speculator: Speculator | None = None
    encoder: Encoder | None = None
    latents: Latents = field(default_factory=Latents)
    stages: int = 1
    shards: tuple[Summary, ...] = ()  # by rank
    rank_times: Callable[[], tuple[RankTime, ...]] = tuple

    def plan(self, now: float) -> list[Span]:
        plan = self.scheduler.plan(now, self.speedometer.speed)
        return self.speculator.extend(plan, self.speedometer.speed) if plan and self.speculator else plan


def load_engine(
    checkpoint: Checkpoint, settings: NodeSettings, crew: Crew | None = None, followers: Followers | None = None
) -> Engine:
    crew, followers = crew or Crew(), followers or Followers()
    own, place = Shard(checkpoint, settings, crew), crew.place
    shards = tuple(summary for _, summary in sorted({place.rank: own.summary, **followers.summaries()}.items()))
    if len({shard.fingerprint for shard in shards}) > 1:
        raise SetupError("The ranks of this node hold different models; give all the same MODEL and precision.")
    size = _common_size(shards, settings, checkpoint.max_model_len)
    followers.allocate(size)
    stage = own.with_pool(size)

    slotted = any(spec.kind == "slot" for shard in shards for spec in shard.state)
    caching, encoder = not settings.no_prefix_cache, own.model.encoder
    space = CacheSpace(size.pages, settings.page_size, size.slots, caching=caching, slotted=slotted)
    max_tokens = min(checkpoint.max_model_len, space.capacity_tokens)
    latents = Latents(encoder.frame_shape, settings.latent_tokens, max_tokens) if encoder else Latents()
    runner = Runner(stage, followers, latents)
    space.copy = runner.copy
    scheduler = Scheduler(space, settings.chunk_tokens or min(shard.chunk_tokens for shard in shards))
    numerics = ",".join(dict.fromkeys(shard.numerics for shard in shards))
    return Engine(
        scheduler=scheduler,
        runner=runner,
        pool=stage.pool,
        speedometer=_warm_up(runner, space, min(_TRIAL_TOKENS, max_tokens)),
        fingerprint=own.summary.fingerprint,
        numerics=numerics if place.tp == 1 else f"{numerics}/tp{place.tp}",
        vocab_size=checkpoint.vocab_size,
        max_tokens=max_tokens,
        speculator=Speculator(PromptLookup(), scheduler) if settings.speculative is Speculation.NGRAM else None,
        encoder=encoder,
        latents=latents,
        stages=place.pp,
        shards=shards,
        rank_times=lambda: tuple(time for _, time in sorted({place.rank: stage.time, **followers.times()}.items())),
    )


def _common_size(shards: tuple[Summary, ...], settings: NodeSettings, max_model_len: int) -> PoolSize:
    """One block table serves all ranks, so their pools are alike."""
    size = PoolSize(min(shard.room.pages for shard in shards), min(shard.room.slots for shard in shards))
    if size.pages * settings.page_size < max_model_len and settings.kv_tokens is None:
        log.warning("free memory limits a prompt and its answer to %d tokens", size.pages * settings.page_size)
    if size.slots < settings.max_num_seqs:
        log.warning("free memory limits this node to %d sequences at once", size.slots)
    return size


def _warm_up(runner: Runner, space: CacheSpace, tokens: int) -> Speedometer:
    """Starts the threads and maps the weights, so that the first request does not pay for it, and times two steps.

    Each is run twice, since a size's first run may load code, and any run may be paused.
    """
    table = space.allocate(tokens)
    assert table is not None

    def step_s(count: int) -> float:
        sequence = Sequence.of(Continue(Attempt("warm-up", 0, 0), (0,) * count, count + 1, Sampling()))
        began_at = perf_counter()
        runner.execute([Span(sequence, table, 0, count)])
        return perf_counter() - began_at

    step_s(1)
    one_token_s, tokens_s = (min(step_s(count), step_s(count)) for count in (1, tokens))
    table.release()
    return Speedometer.from_trials(one_token_s, tokens, tokens_s)
