"""What the leader's engine asks of a node's other ranks. This one has none."""

from collections.abc import Callable, Sequence

from common.messages import RankTime
from model_engine.cache.state import Table
from model_engine.shard import Summary
from model_engine.sizing import PoolSize
from model_engine.step import Span


class Followers:
    """Each takes its orders in the order in which they were given."""

    def summaries(self) -> dict[int, Summary]:
        """By rank. Waits until they have loaded their weights."""
        return {}

    def times(self) -> dict[int, RankTime]:
        return {}

    def allocate(self, size: PoolSize) -> None:
        pass

    def begin(self, plan: list[Span]) -> None:
        """The last stage embeds it, and the others compute it."""

    def finish(self, on_progress: Callable[[], None]) -> None:
        """Waits until the oldest step has reached the last stage, which then computes it."""

    def logits(self, rows: Sequence[int]) -> None:
        """Of the step that was finished last."""

    def copy(self, source: Table, target: Table, positions: range) -> None:
        pass
