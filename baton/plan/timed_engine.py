"""An engine with the real scheduler and cache books, whose steps compute nothing and only take time."""

from collections.abc import Callable
from typing import Any, cast

from baton.plan.profile import Profile
from common.messages import Fingerprint, Token
from common.speed import Work
from model_engine.cache.block_table import CacheSpace
from model_engine.cache.state import StateSpec
from model_engine.engine import Engine
from model_engine.scheduler import Scheduler
from model_engine.speedometer import Speedometer
from model_engine.step import Result, Span, work_of

ANSWER_TOKEN_ID = 0
FINGERPRINT = Fingerprint("", "", "", "")


class _KnownSpeed(Speedometer):
    def record(self, work: Work, duration_s: float) -> None:
        pass


class _Runner:
    def __init__(self, profile: Profile, spend: Callable[[float], None]) -> None:
        self._speed = profile.speed
        self._spend = spend

    def begin(self, plan: list[Span]) -> None:
        pass

    def finish(self, plan: list[Span], gone: object, on_progress: Callable[[], None]) -> list[Result]:
        self._spend(self._speed.seconds(work_of(plan)))
        return [Token(each.attempt, span.stop, ANSWER_TOKEN_ID) for span in plan for each in span.drawers]


class _Pool:
    """A position's KV is one byte, and it is not kept."""

    stores = (StateSpec("kv", "pages", (1,), "uint8"),)

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size

    def _nothing(self, *_: object) -> None:
        pass

    read_positions = write_positions = read_slot = _nothing


def timed_engine(profile: Profile, spend: Callable[[float], None], *, caching: bool) -> Engine:
    space = CacheSpace(profile.pages, profile.page_size, profile.max_num_seqs, caching=caching)
    return Engine(
        scheduler=Scheduler(space, profile.chunk_tokens),
        runner=cast(Any, _Runner(profile, spend)),
        pool=cast(Any, _Pool(profile.page_size)),
        speedometer=_KnownSpeed(profile.speed),
        fingerprint=FINGERPRINT,
        numerics="",
        vocab_size=2**32,
        max_tokens=space.capacity_tokens,
    )
