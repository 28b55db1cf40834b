"""Steps that need not be simulated one by one.

Most steps decide nothing. They add a token to each stream, and perhaps read one more chunk of the prompt that the
step before was reading. They are taken at once, up to the first at which something else happens: a stream or the
prompt ends, pages run short, or a message comes.
"""

import math
from dataclasses import dataclass

from baton.plan.simulator.timed_engine import ANSWER_TOKEN_ID
from baton_common.scheduling.step_costs import StepCosts, StepWork
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

# The master's view of the node is out of date for so many steps, and for this share of its backlog or of the limit.
_MAX_STEPS, _STALE_SHARE = 128, 0.2


@dataclass
class FastForward:
    began_at: float
    streams: list[Sequence]
    reader: Sequence | None = None
    chunk_tokens: int = 0
    steps: int = 0
    step_s: float = 0.0

    @classmethod
    def ahead_of(
        cls, scheduler: Scheduler, last_plan: list[ScheduledChunk], speed: StepCosts, now: float
    ) -> "FastForward | None":
        """`last_plan` is empty if a message has come since."""
        if not scheduler.waiting and all(each.uncomputed == 1 and each.started for each in scheduler.running):
            leap = cls(now, list(scheduler.running))
        elif last_plan and all(chunk.sequence.table for chunk in last_plan):
            streams = [chunk.sequence for chunk in last_plan if chunk.stop - chunk.start == 1]
            chunks = [chunk for chunk in last_plan if chunk.stop - chunk.start > 1]
            if len(chunks) > 1 or any(each.uncomputed > 1 for each in streams):
                return None
            leap = (
                cls(now, streams, chunks[0].sequence, chunks[0].stop - chunks[0].start) if chunks else cls(now, streams)
            )
        else:
            return None
        leap.steps = leap._dull_steps(scheduler, speed)
        leap.step_s = speed.seconds(leap.work)
        return leap if leap.steps > 0 else None

    @property
    def ends_at(self) -> float:
        return self.began_at + self.steps * self.step_s

    @property
    def work(self) -> StepWork:
        """Of the step in the middle."""
        position = self.reader.computed + self.steps * self.chunk_tokens // 2 if self.reader else 0
        positions = sum(stream.computed for stream in self.streams) + len(self.streams) * self.steps // 2
        return StepWork(1, self.chunk_tokens, self.chunk_tokens * position, len(self.streams), positions)

    def cut_short(self, now: float) -> None:
        """To the end of the step that runs now."""
        self.steps = max(1, min(self.steps, math.ceil((now - self.began_at) / self.step_s)))

    def take(self, scheduler: Scheduler) -> None:
        tokens = [ANSWER_TOKEN_ID] * self.steps
        for stream in self.streams:
            stream.token_ids += tokens
            _advance(scheduler, stream, self.steps)
        if self.reader is not None:
            _advance(scheduler, self.reader, self.steps * self.chunk_tokens)

    def _dull_steps(self, scheduler: Scheduler, speed: StepCosts) -> int:
        bounds = [stream.max_length - len(stream.token_ids) - 1 for stream in self.streams]
        if self.streams:
            bounds.append((scheduler.blocks.pages.available // len(self.streams) - 1) * scheduler.blocks.page_size)
        if (reader := self.reader) is not None:
            # Behind a gate, the next one must reserve.
            kept_tokens = scheduler.window_tokens - self.chunk_tokens if reader.gates else 1
            stale_s = _STALE_SHARE * max(reader.limits.ttft_s, scheduler.waiting.backlog_s)
            bounds += [(reader.uncomputed - kept_tokens) // self.chunk_tokens, int(stale_s / speed.seconds(self.work))]
        return min(_MAX_STEPS, *bounds) if bounds else 0


def _advance(scheduler: Scheduler, sequence: Sequence, tokens: int) -> None:
    assert sequence.table is not None
    sequence.computed += tokens
    sequence.table.grow(sequence.computed)
    scheduler.prefix_cache.publish(sequence, since=sequence.computed - tokens)
    scheduler.tokens_computed += tokens
