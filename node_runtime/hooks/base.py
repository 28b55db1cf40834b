"""The points at which a feature joins a node's step loop."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from baton_common.protocol.messages import Attempt, Event, GenerateCommand
from model_engine.scheduling.sequence import Sequence

Emit: TypeAlias = Callable[[Event], None]  # adds an event to the next report for its master


class StepLoopHook:
    """Every method runs on the step loop's thread, and does nothing unless a subclass overrides it."""

    @property
    def transfers(self) -> Collection[Attempt]:
        """The attempts whose KV transfers hold pages on this node."""
        return ()

    @property
    def detached_requests(self) -> int:
        """How many requests have left the scheduler, though a master still waits for this hook's part in them."""
        return 0

    def on_request(self, request: GenerateCommand, sequence: Sequence) -> bool:
        """Sees each new request, and returns True if it has added the sequence to the scheduler itself."""
        return False

    def abort(self, attempt: Attempt) -> None:
        pass

    def reclaim(self) -> bool:
        """Gives up a transfer so that a running sequence can have its pages, and returns whether it had one."""
        return False

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass
