"""The engine: one model on one node, advanced a step at a time.

Without pipeline parallelism a step schedules one batch and runs it. With it, each stage has a micro-batch in flight, so
that none stands idle: a step fills the pipeline, and then finishes the oldest micro-batch. A prompt's next chunk may
follow its last one at once, but a decoding sequence must wait for its token, so those are divided among the batches.

On a GPU, the host's work between two steps would leave the device idle. So while nothing but decoding goes on, the
engine *runs ahead*: it launches the next step before it waits for this one, on tokens that are still only on the GPU.
A sequence that turns out to have ended then has one row too many, which is dropped.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from baton_common.protocol.messages import ModelFingerprint, RankTimeTotals
from model_engine.backends.core_share import CoreShare
from model_engine.cache.kv_pool import KvStorage
from model_engine.execution.model_runner import ModelRunner
from model_engine.execution.model_shard import ShardInfo
from model_engine.models.interface import Encoder
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult, work_of
from model_engine.scheduling.scheduler import LESS_URGENT_SHARE, Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.hidden_states import HiddenStates
from model_engine.speculation.speculator import Speculator


class StepOutput(NamedTuple):
    chunks: list[ScheduledChunk]
    results: list[StepResult]
    began_at: float


class _MicroBatch:
    """Holds its pages while it is in flight, so that those of a sequence that is aborted meanwhile are not reused."""

    def __init__(self, chunks: list[ScheduledChunk], began_at: float) -> None:
        self.chunks = chunks
        self.began_at = began_at
        self.is_executed = False
        self._tables = [chunk.table.share() for chunk in chunks]
        for chunk in chunks:
            chunk.sequence.in_flight += chunk.stop - chunk.start

    def release(self) -> None:
        for chunk, table in zip(self.chunks, self._tables, strict=True):
            chunk.sequence.in_flight -= chunk.stop - chunk.start
            table.release()


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: ModelRunner
    pool: KvStorage  # the leader rank's
    step_times: StepTimeEstimator
    fingerprint: ModelFingerprint
    numerics: str
    vocab_size: int
    max_tokens: int  # the longest token log that fits both the model and the pool
    speculator: Speculator | None = None
    hidden_states: HiddenStates | None = None  # if an MTP head drafts
    encoder: Encoder | None = None
    encoder_cache: EncoderCache = field(default_factory=EncoderCache)
    adapters: int = 0
    bidirectional_tokens: int = 0  # see `Model`
    cores: CoreShare | None = None  # if the node computes on cores that others may share
    core_group: str | None = None  # names those cores, or the GPU
    stages: int = 1
    runs_ahead: bool = False
    shards: tuple[ShardInfo, ...] = ()  # by rank
    rank_times: Callable[[], tuple[RankTimeTotals, ...]] = tuple
    in_flight: deque[_MicroBatch] = field(default_factory=deque, init=False)

    def step(
        self,
        clock: Callable[[], float] = monotonic,
        on_scheduled: Callable[[list[ScheduledChunk]], None] = lambda chunks: None,
        on_progress: Callable[[], None] = lambda: None,
        *,
        schedule: bool = True,
    ) -> StepOutput | None:
        """Returns None if there was no work. `on_progress` is called every few kernels, to tell slow from stuck."""
        # Schedule.
        while schedule and self._has_free_stage and (chunks := self._schedule(now := clock())):
            on_scheduled(chunks)
            drafting_s = self.speculator.drafting_s if self.speculator else 0.0
            self.in_flight.append(_MicroBatch(chunks, now + drafting_s + self._give_way(chunks)))
            self.runner.launch(chunks)
        if not self.in_flight:
            return None
        batch = self.in_flight.popleft()
        aborted = {chunk.sequence for chunk in batch.chunks if chunk.sequence.table is None}

        # Execute, sample and commit.
        if not batch.is_executed:
            self.runner.execute(on_progress)
        following = self._run_ahead(batch, on_progress) if schedule and self.runs_ahead else None
        results = self.runner.sample(batch.chunks, aborted, on_progress)
        batch.release()
        self.scheduler.commit([chunk for chunk in batch.chunks if chunk.sequence not in aborted], results)
        if self.hidden_states:
            self.hidden_states.record(batch.chunks, self.runner)
        if following:
            following.began_at = clock()
        return StepOutput(batch.chunks, results, batch.began_at)

    def _run_ahead(self, batch: _MicroBatch, on_progress: Callable[[], None]) -> _MicroBatch | None:
        chunks = self.scheduler.schedule_ahead(batch.chunks, self.step_times.costs, self.step_times.spread)
        if not chunks or (self.speculator and self.speculator.is_promising(chunks, self.step_times.costs)):
            return None
        self.in_flight.append(following := _MicroBatch(chunks, batch.began_at))
        self.runner.run_ahead(batch.chunks, chunks, on_progress)
        following.is_executed = True
        return following

    @property
    def _has_free_stage(self) -> bool:
        """A sequence in flight must not be preempted, so the pipeline empties first if the scheduler might do that."""
        return not self.in_flight or (len(self.in_flight) < self.stages and not self.scheduler.may_preempt)

    def _give_way(self, chunks: list[ScheduledChunk]) -> float:
        """Leaves the cores to a neighbour's more urgent prompt, and returns for how long.

        A few streams give it their slack under the ITL SLO. A crowd has none, and keeps only its share of the time.
        """
        if self.cores is None:
            return 0.0
        sequences = [chunk.sequence for chunk in chunks]
        self.cores.prompt_priority = min((each.priority for each in sequences if not each.has_output), default=math.inf)
        budget = self.scheduler.chunk_budget
        slack_s = budget.step_limit_s - budget.costs.seconds(work_of(chunks))
        patience_s = max(slack_s, budget.decode_s / LESS_URGENT_SHARE)
        return self.cores.give_way(min(each.priority for each in sequences), patience_s)

    def _schedule(self, now: float) -> list[ScheduledChunk]:
        chunks = self.scheduler.schedule(now, self.step_times.costs, self.step_times.spread)
        if self.stages > 1 and not self.scheduler.may_preempt:
            share = -(-sum(sequence.is_decoding for sequence in self.scheduler.running) // self.stages)
            for_later = set([chunk.sequence for chunk in chunks if chunk.sequence.is_decoding][share:])
            chunks = [chunk for chunk in chunks if chunk.sequence not in for_later]
        return self.speculator.extend(chunks, self.step_times.costs) if chunks and self.speculator else chunks
