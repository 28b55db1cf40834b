"""What the leader's engine asks of a node's other ranks. This base class is for a node that has none."""

from collections.abc import Callable, Sequence

from baton_common.protocol.messages import RankTimeTotals
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.model_shard import ShardInfo
from model_engine.execution.pool_sizing import KvPoolSize
from model_engine.scheduling.scheduled_chunk import ScheduledChunk


class FollowerRanks:
    """Each follower carries out these calls in the order in which they were made."""

    def shard_infos(self) -> dict[int, ShardInfo]:
        """Waits until the followers have loaded their weights, and describes each one's shard, by rank."""
        return {}

    def times(self) -> dict[int, RankTimeTotals]:
        return {}

    def allocate(self, size: KvPoolSize) -> None:
        pass

    def launch(self, chunks: list[ScheduledChunk]) -> None:
        """Starts a batch: the last stage embeds it, and the earlier stages compute it."""

    def execute(self, on_progress: Callable[[], None]) -> None:
        """Waits until the oldest batch has reached the last stage, and has that stage's other ranks compute it."""

    def request_logits(self, rows: Sequence[int]) -> None:
        """Has the last stage's other ranks compute their part of the latest batch's logits."""

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        pass
