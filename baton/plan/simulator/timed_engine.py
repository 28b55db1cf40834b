"""An engine with the real scheduler and block manager, whose steps compute nothing and only take time."""

from collections.abc import Callable
from typing import Any, cast

from baton.plan.profile import SpeedProfile
from baton_common.protocol.messages import ModelFingerprint, SampledToken
from baton_common.scheduling.step_costs import StepWork
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.state import LayerCacheSpec
from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator

ANSWER_TOKEN_ID = 0
FINGERPRINT = ModelFingerprint("", "", "", "")


class _FixedStepTimes(StepTimeEstimator):
    def record(self, work: StepWork, duration_s: float) -> None:
        pass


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
            SampledToken(each.attempt, chunk.stop, ANSWER_TOKEN_ID)
            for chunk in chunks
            for each in chunk.sampling_sequences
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
    return Engine(
        scheduler=Scheduler(blocks, profile.chunk_tokens),
        runner=cast(Any, _SimulatedRunner(profile, spend)),
        pool=cast(Any, _SimulatedKvPool(profile.page_size)),
        step_times=_FixedStepTimes(profile.costs, profile.spread),
        fingerprint=FINGERPRINT,
        numerics="",
        vocab_size=2**32,
        max_tokens=blocks.capacity_tokens,
    )
