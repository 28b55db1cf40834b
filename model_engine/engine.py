"""Puts an engine together from a checkpoint and a node's settings."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton_common.protocol.messages import ModelFingerprint, RankTime
from model_engine.cache.kv_pool import KvPool
from model_engine.execution.model_runner import ModelRunner
from model_engine.execution.model_shard import ShardInfo
from model_engine.models.interface import Encoder
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.speculator import Speculator


@dataclass(frozen=True)
class Engine:
    """A step is `plan`, `runner.execute`, `scheduler.commit`."""

    scheduler: Scheduler
    runner: ModelRunner
    pool: KvPool  # the leader's
    step_times: StepTimeEstimator
    fingerprint: ModelFingerprint
    numerics: str
    vocab_size: int
    max_tokens: int  # the longest token log that fits both the model and the pool
    speculator: Speculator | None = None
    encoder: Encoder | None = None
    encoder_cache: EncoderCache = field(default_factory=EncoderCache)
    stages: int = 1
    shards: tuple[ShardInfo, ...] = ()  # by rank
    rank_times: Callable[[], tuple[RankTime, ...]] = tuple

    def plan(self, now: float) -> list[ScheduledChunk]:
        plan = self.scheduler.plan(now, self.step_times.speed)
        return self.speculator.extend(plan, self.step_times.speed) if plan and self.speculator else plan
