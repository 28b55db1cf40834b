"""Something that a node does around its engine, such as sending KV or taking it."""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, Generate
from model_engine.scheduling.sequence import Sequence
from node_runtime.workplace import Workplace


class NodeHook:
    """Every method runs on the step loop's thread."""

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.scheduler = workplace.engine.scheduler

    @property
    def transfers(self) -> Collection[Attempt]:
        """The attempts for which it holds pages."""
        return ()

    @property
    def lingering(self) -> int:
        """Logs that have left the engine, but that a master still counts on this node for."""
        return 0

    def accept(self, command: Generate, sequence: Sequence) -> bool:
        """Says whether it has given the sequence to the scheduler, in a way of its own."""
        return False

    def abort(self, attempt: Attempt) -> None:
        pass

    def reclaim(self) -> bool:
        """Gives up a transfer for the sake of a running stream, and says whether it had one."""
        return False

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass
