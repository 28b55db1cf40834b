"""A role is a policy around the one engine. The plain one is the unified role.

Any node can take over any stream, so every role can receive KV and send it.
"""

from common.messages import Attempt, Continue, Drop, Load, Pages, RoleName
from model_engine.sequence import Sequence
from node_runtime.arrivals import Arrivals
from node_runtime.departures import Departures
from node_runtime.workplace import Workplace


class Role:
    """Every method runs on the step loop's thread."""

    name: RoleName = "unified"

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.scheduler = workplace.engine.scheduler
        self.scheduler.reclaim = self.reclaim
        self.arrivals = Arrivals(workplace)
        self.departures = Departures(workplace)

    def accept(self, order: Continue, sequence: Sequence) -> None:
        if not self.arrivals.resume(sequence):
            self.admit(order, sequence)

    def admit(self, order: Continue, sequence: Sequence) -> None:
        """Takes a log for which no KV has come."""
        self.scheduler.add(sequence)

    def drop(self, drop: Drop) -> None:
        if sequence := self.scheduler.sequences.get(drop.attempt, {}).get(drop.choice):
            sequence.end_at_next_token()

    def abort(self, attempt: Attempt) -> None:
        self.arrivals.leases.release(attempt)
        self.departures.release(attempt)
        self.scheduler.remove(attempt)

    def attempts(self) -> set[Attempt]:
        """Every attempt for which the node holds anything."""
        return {*self.scheduler.sequences, *self.arrivals.leases.by_attempt, *self.departures.senders}

    def reclaim(self) -> bool:
        """Gives up a transfer for the sake of a running stream."""
        return self.arrivals.leases.revoke_youngest()

    def before_step(self) -> None:
        self.arrivals.release_orphans()

    def after_step(self) -> None:
        pass

    def load(self) -> Load:
        pages = self.scheduler.space.pages
        return Load(
            Pages(pages.total, pages.free, cached=0, held=pages.held),
            running=sum(map(len, self.scheduler.sequences.values())),
            waiting=sum(1 + len(sequence.followers) for sequence in self.scheduler.waiting),
            transfers=len(self.arrivals.leases.by_attempt) + len(self.departures.senders),
            tokens_computed=self.scheduler.tokens_computed,
            preemptions=self.scheduler.preemptions,
        )
