"""Puts an engine together from a checkpoint and a node's settings."""

import logging
from dataclasses import dataclass, field
from time import perf_counter

from common.checkpoint import Checkpoint
from common.messages import Attempt, Continue, Fingerprint
from common.sampling import Sampling
from common.settings import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS, NodeSettings, Speculation
from model_engine.backends import create_backend
from model_engine.cache.block_table import CacheSpace
from model_engine.cache.pool import Pool
from model_engine.latents import Latents
from model_engine.models import model_family
from model_engine.models.interface import Encoder
from model_engine.models.scope import Scope
from model_engine.runner import Runner
from model_engine.scheduler import Scheduler
from model_engine.sequence import Sequence
from model_engine.sizing import pool_size
from model_engine.speculation.prompt_lookup import PromptLookup
from model_engine.speculation.speculator import Speculator
from model_engine.speedometer import Speedometer
from model_engine.step import Span
from model_engine.weights import Weights

log = logging.getLogger(__name__)

_TRIAL_TOKENS = 12


@dataclass(frozen=True)
class Engine:
    """A step is `plan`, `runner.execute`, `scheduler.commit`."""

    scheduler: Scheduler
    runner: Runner
    pool: Pool
    speedometer: Speedometer
    fingerprint: Fingerprint
    numerics: str
    vocab_size: int
    max_tokens: int  # the longest token log that fits both the model and the pool
    speculator: Speculator | None = None
    device: str = "cpu"
    encoder: Encoder | None = None
    latents: Latents = field(default_factory=Latents)

    def plan(self, now: float) -> list[Span]:
        plan = self.scheduler.plan(now, self.speedometer.speed)
        return self.speculator.extend(plan, self.speedometer.speed) if plan and self.speculator else plan


def load_engine(checkpoint: Checkpoint, settings: NodeSettings) -> Engine:
    family = model_family(checkpoint)
    max_model_len = checkpoint.max_model_len
    weights = Weights(checkpoint, settings.dtype, settings.quantization)
    fingerprint = Fingerprint(checkpoint.config_digest, checkpoint.tokenizer_digest, weights.digest, weights.precision)
    backend = create_backend(settings, weights, checkpoint.settings.cache_folder)
    model = family.build(checkpoint.config, Scope(backend, weights.names), max_model_len)
    pages, slots = pool_size(settings, model.state, max_model_len, backend.weight_bytes, backend.memory())
    if unused := [name for name in weights.unused if not name.startswith(model.skipped)]:
        log.warning("the config leaves %d tensors unused, such as %s; answers may be wrong", len(unused), unused[0])
    if pages * settings.page_size < max_model_len and settings.kv_tokens is None:
        log.warning("free memory limits a prompt and its answer to %d tokens", pages * settings.page_size)
    if slots < settings.max_num_seqs:
        log.warning("free memory limits this node to %d sequences at once", slots)
    backend.load_weights()

    slotted = any(spec.kind == "slot" for spec in model.state)
    space = CacheSpace(pages, settings.page_size, slots, caching=not settings.no_prefix_cache, slotted=slotted)
    counts = {"pages": pages, "slot": slots}
    pool = Pool({spec: backend.store(spec, counts[spec.kind]) for spec in model.state}, settings.page_size)
    space.copy = pool.copy
    max_tokens = min(max_model_len, space.capacity_tokens)
    latents = Latents(model.encoder.frame_shape, settings.latent_tokens, max_tokens) if model.encoder else Latents()
    runner = Runner(model, backend, pool, latents)
    scheduler = Scheduler(
        space, settings.chunk_tokens or (CPU_CHUNK_TOKENS if backend.device == "cpu" else GPU_CHUNK_TOKENS)
    )
    return Engine(
        scheduler=scheduler,
        runner=runner,
        pool=pool,
        speedometer=_warm_up(runner, space, min(_TRIAL_TOKENS, max_tokens)),
        fingerprint=fingerprint,
        numerics=backend.numerics,
        vocab_size=checkpoint.vocab_size,
        max_tokens=max_tokens,
        speculator=Speculator(PromptLookup(), scheduler) if settings.speculative is Speculation.NGRAM else None,
        device=backend.device,
        encoder=model.encoder,
        latents=latents,
    )


def _warm_up(runner: Runner, space: CacheSpace, tokens: int) -> Speedometer:
    """Starts the threads and maps the weights, so that the first request does not pay for it, and times two steps."""
    table = space.allocate(tokens)
    assert table is not None

    def step_s(count: int) -> float:
        sequence = Sequence.of(Continue(Attempt("warm-up", 0, 0), (0,) * count, count + 1, Sampling()))
        began_at = perf_counter()
        runner.execute([Span(sequence, table, 0, count)])
        return perf_counter() - began_at

    step_s(1)
    speedometer = Speedometer.from_trials(step_s(1), tokens, step_s(tokens))
    table.release()
    return speedometer
