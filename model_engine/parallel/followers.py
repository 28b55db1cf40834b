"""What the leader's engine asks of a node's other ranks. This one has none."""

from collections.abc import Callable, Sequence

from baton_common.protocol.messages import RankTime
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.model_shard import ShardInfo
from model_engine.execution.pool_sizing import PoolSize
from model_engine.scheduling.scheduled_chunk import ScheduledChunk


class FollowerRanks:
    """Each takes its orders in the order in which they were given."""

    def summaries(self) -> dict[int, ShardInfo]:
        """By rank. Waits until they have loaded their weights."""
        return {}

    def times(self) -> dict[int, RankTime]:
        return {}

    def allocate(self, size: PoolSize) -> None:
        pass

    def begin(self, plan: list[ScheduledChunk]) -> None:
        """The last stage embeds it, and the others compute it."""

    def finish(self, on_progress: Callable[[], None]) -> None:
        """Waits until the oldest step has reached the last stage, which then computes it."""

    def logits(self, rows: Sequence[int]) -> None:
        """Of the step that was finished last."""

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        pass
