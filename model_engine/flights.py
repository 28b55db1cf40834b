"""The steps that have begun and not ended. A pipeline has one for each stage, so that no stage stands idle.

They end in the order in which they began. A prompt's next chunk may follow the last at once, but a stream must wait
for its token, so the streams are divided among the flights.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from model_engine.cache.block_manager import BlockTable
from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult


class _MicroBatch(NamedTuple):
    plan: list[ScheduledChunk]
    tables: list[BlockTable]  # so that the pages of a sequence that is removed meanwhile go to no other yet
    began_at: float


class StepOutput(NamedTuple):
    plan: list[ScheduledChunk]
    results: list[StepResult]
    began_at: float


class MicroBatches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._flights = deque[_MicroBatch]()

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def has_room(self) -> bool:
        return not self._flights or (len(self._flights) < self._engine.stages and not self._may_preempt)

    def share_of(self, plan: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Without the streams that the other flights should take."""
        if self._engine.stages == 1 or self._may_preempt:
            return plan
        share = -(-sum(sequence.uncomputed == 1 for sequence in self._scheduler.running) // self._engine.stages)
        left_out = set([chunk.sequence for chunk in plan if chunk.sequence.uncomputed == 1][share:])
        return [chunk for chunk in plan if chunk.sequence not in left_out]

    def launch(self, plan: list[ScheduledChunk], now: float) -> None:
        for chunk in plan:
            chunk.sequence.in_flight += chunk.stop - chunk.start
        self._flights.append(_MicroBatch(plan, [chunk.table.share() for chunk in plan], now))
        self._engine.runner.begin(plan)

    def land(self, on_progress: Callable[[], None]) -> StepOutput:
        """Finishes the oldest, and commits it."""
        plan, tables, began_at = self._flights.popleft()
        gone = {chunk.sequence for chunk in plan if chunk.sequence.table is None}
        results = self._engine.runner.finish(plan, gone, on_progress)
        for chunk in plan:
            chunk.sequence.in_flight -= chunk.stop - chunk.start
        for table in tables:
            table.release()
        self._scheduler.commit([chunk for chunk in plan if chunk.sequence not in gone], results)
        return StepOutput(plan, results, began_at)

    @property
    def _may_preempt(self) -> bool:
        """Whether a plan might, which must not befall a sequence in flight."""
        blocks, needed = self._scheduler.blocks, 0
        for sequence in self._scheduler.running:  # one that has moved here may lack pages for much of its log
            assert sequence.table is not None
            needed += max(1, blocks.pages_for(len(sequence.token_ids)) - len(sequence.table.pages))
        return blocks.pages.available < needed or self._scheduler.recall_is_due
