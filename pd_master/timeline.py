"""Where a token log's time went, as stages that follow each other without a gap."""

from typing import Literal, NamedTuple, TypeAlias

Stage: TypeAlias = Literal["queue", "prefill", "transfer", "decode", "failover"]

_MAX_MARKS = 64  # after that the last is overwritten


class Mark(NamedTuple):
    stage: Stage
    node: str | None
    began_at: float


class Timeline:
    def __init__(self, queued_at: float) -> None:
        self.marks = [Mark("queue", None, queued_at)]
        self._progressed_at = queued_at

    def enter(self, stage: Stage, node: str | None, now: float) -> None:
        """Entering the current stage again only shows progress."""
        self._progressed_at = now
        if (last := self.marks[-1]).stage != stage or last.node != node:
            del self.marks[_MAX_MARKS - 1 :]
            self.marks.append(Mark(stage, node, now))

    def fail_over(self) -> None:
        """The time is lost from the last sign of progress on, however late the loss was noticed."""
        if self.marks[-1].stage != "queue":
            self.enter("failover", None, self._progressed_at)
