"""An engine with the real scheduler and block manager, whose steps compute nothing and only take time."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, cast

from baton.plan.profile import SpeedProfile
from baton.plan.simulator.clients import step_jitter
from baton_common.protocol.messages import ModelFingerprint, SampledToken
from baton_common.scheduling.step_costs import StepWork
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.state import LayerCacheSpec
from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.speculator import DraftToken, Speculator, StepYield

ANSWER_TOKEN_ID = 0
FINGERPRINT = ModelFingerprint("", "", "", "")


class _FixedStepTimes(StepTimeEstimator):
    def record(self, work: StepWork, duration_s: float) -> None:
        pass


class _LearnedStepTimes(StepTimeEstimator):
    """For a node whose speed depends on its neighbours, and which must find that out as a real one does."""

    def __init__(self, profile: SpeedProfile) -> None:
        super().__init__(profile.costs, profile.spread)
        self._jitter = step_jitter(profile.spread)

    def record(self, work: StepWork, duration_s: float) -> None:
        super().record(work, duration_s * next(self._jitter))


class _SimulatedDrafter:
    """Each of its tokens is right with the same chance. Like a draft model, it goes on while a round should pay."""

    def __init__(self, profile: SpeedProfile, spend: Callable[[float], None]) -> None:
        self._acceptance, self._round_s, self._spend = profile.draft_acceptance, profile.draft_token_s, spend
        self._random = random.Random(0)

    def draft(self, rooms: Mapping[Sequence, int], step: StepYield) -> Mapping[Sequence, Iterable[DraftToken]]:
        drafts, plan, chance = {sequence: list[DraftToken]() for sequence in rooms}, replace(step), self._acceptance
        round_s = self._round_s + sum(map(step.row_s, rooms))
        for _ in range(max(rooms.values(), default=0)):
            if not plan.gains_from(chance * len(rooms), round_s):
                break
            plan.add(chance * len(rooms), round_s)
            step.add(0, self._round_s)
            self._spend(self._round_s)
            for draft in drafts.values():
                draft.append(DraftToken(ANSWER_TOKEN_ID + (self._random.random() >= self._acceptance), chance))
            chance *= self._acceptance
        return drafts


class _SimulatedRunner:
    def __init__(self, profile: SpeedProfile, spend: Callable[[float], None]) -> None:
        self._costs = profile.costs
        self._spend = spend

    def _nothing(self, *_: object) -> None:
        pass

    launch = execute = _nothing

    def sample(self, chunks: list[ScheduledChunk], aborted: object, on_progress: object) -> list[StepResult]:
        self._spend(self._costs.seconds(work_of(chunks)))
        return [
            SampledToken(each.attempt, chunk.stop + accepted, ANSWER_TOKEN_ID)
            for chunk in chunks
            for each in chunk.sampling_sequences
            for accepted in range(1 + len([*takewhile(ANSWER_TOKEN_ID.__eq__, chunk.draft)]))
        ]


class _SimulatedKvPool:
    """A position's KV is one byte, and it is not kept."""

    stores = (LayerCacheSpec("kv", "pages", (1,), "uint8"),)

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size

    def _nothing(self, *_: object) -> None:
        pass

    read_positions = write_positions = read_slot = _nothing


def timed_engine(profile: SpeedProfile, spend: Callable[[float], None], *, caching: bool) -> Engine:
    blocks = BlockManager(profile.pages, profile.page_size, profile.max_num_seqs, caching=caching)
    scheduler, is_slowed = Scheduler(blocks, profile.chunk_tokens), profile.shared_slowdown > 1
    return Engine(
        scheduler=scheduler,
        runner=cast(Any, _SimulatedRunner(profile, spend)),
        pool=cast(Any, _SimulatedKvPool(profile.page_size)),
        step_times=_LearnedStepTimes(profile) if is_slowed else _FixedStepTimes(profile.costs, profile.spread),
        speculator=Speculator(_SimulatedDrafter(profile, spend), scheduler) if profile.draft_acceptance else None,
        fingerprint=FINGERPRINT,
        numerics="",
        vocab_size=2**32,
        max_tokens=blocks.capacity_tokens,
    )
