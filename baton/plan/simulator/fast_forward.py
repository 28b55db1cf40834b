"""Skips over steps that need not be simulated one by one.

Most steps decide nothing. They add a token to each decoding sequence, and perhaps compute one more chunk of the same
prefill as the step before. Such steps are committed at once, up to the first at which something else happens: a
sequence or the prefill ends, pages run short, or a message comes.
"""

import math
from dataclasses import dataclass

from baton.plan.simulator.timed_engine import ANSWER_TOKEN_ID
from baton_common.scheduling.step_costs import StepCosts, StepWork
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

# A skip leaves the master's view of the node stale, so it is limited in steps and as a share of the backlog.
_MAX_STEPS, _STALE_SHARE = 128, 0.2
_MAX_GROWTH = 0.05  # of a step's time, over one skip


@dataclass
class SkippedSimulationSteps:
    began_at: float
    decodes: list[Sequence]
    prefill: Sequence | None = None
    chunk_tokens: int = 0
    steps: int = 0
    step_s: float = 0.0

    @classmethod
    def ahead_of(
        cls, scheduler: Scheduler, last_chunks: list[ScheduledChunk], costs: StepCosts, now: float
    ) -> "SkippedSimulationSteps | None":
        """Returns the steps that can be skipped from now on, if any. `last_chunks` is empty if a message has come."""
        if not scheduler.waiting and all(each.uncomputed == 1 and each.started for each in scheduler.running):
            skip = cls(now, list(scheduler.running))
        elif last_chunks and all(chunk.sequence.table for chunk in last_chunks):
            decodes = [chunk.sequence for chunk in last_chunks if chunk.stop - chunk.start == 1]
            chunks = [chunk for chunk in last_chunks if chunk.stop - chunk.start > 1]
            if len(chunks) > 1 or any(each.uncomputed > 1 or each.computed == each.prompt_tokens for each in decodes):
                return None
            skip = cls(now, decodes)
            if chunks:
                skip.prefill, skip.chunk_tokens = chunks[0].sequence, chunks[0].stop - chunks[0].start
        else:
            return None
        skip.steps = skip._skippable_steps(scheduler, costs)
        skip.step_s = costs.seconds(skip.work)
        return skip if skip.steps > 0 else None

    @property
    def ends_at(self) -> float:
        return self.began_at + self.steps * self.step_s

    @property
    def work(self) -> StepWork:
        """The work of the middle step, which stands for them all."""
        position = self.prefill.computed + self.steps * self.chunk_tokens // 2 if self.prefill else 0
        positions = sum(sequence.computed for sequence in self.decodes) + len(self.decodes) * self.steps // 2
        return StepWork(1, self.chunk_tokens, self.chunk_tokens * position, len(self.decodes), positions)

    def cut_short(self, now: float) -> None:
        """Ends the skip with the step that is running at that time."""
        self.steps = max(1, min(self.steps, math.ceil((now - self.began_at) / self.step_s)))

    def take(self, scheduler: Scheduler) -> None:
        for sequence in self.decodes:
            scheduler.fast_forward(sequence, self.steps, [ANSWER_TOKEN_ID] * self.steps)
        if self.prefill is not None:
            scheduler.fast_forward(self.prefill, self.steps * self.chunk_tokens, [])

    def _skippable_steps(self, scheduler: Scheduler, costs: StepCosts) -> int:
        bounds = [sequence.max_length - len(sequence.token_ids) - 1 for sequence in self.decodes]
        if self.decodes:
            bounds.append((scheduler.blocks.pages.available // len(self.decodes) - 1) * scheduler.blocks.page_size)
        if (prefill := self.prefill) is not None:
            # Before a handoff's last chunks, the next handoff must get its turn to reserve pages.
            kept_tokens = scheduler.window_tokens - self.chunk_tokens if prefill.gates else 1
            stale_s = _STALE_SHARE * max(prefill.limits.ttft_s, scheduler.waiting.backlog_s)
            bounds += [(prefill.uncomputed - kept_tokens) // self.chunk_tokens, int(stale_s / costs.seconds(self.work))]
            if self.decodes:  # attention gets dearer along the prompt, so the scheduler would shrink the chunks
                growth_s = costs.prompt_pair_s * self.chunk_tokens**2
                bounds += [int(_MAX_GROWTH * costs.seconds(self.work) / growth_s)] if growth_s else []
        return min(_MAX_STEPS, *bounds) if bounds else 0
