"""A role is a policy: the kind of orders that a node asks its masters for.

Any node can take over any stream, and an order may be on its way while the role changes. So every node has all the
duties, and a switch changes only the name.
"""

from collections.abc import Iterable

from baton_common.protocol.messages import Attempt, DropChoice, Generate, RoleName
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import NodeHook
from node_runtime.hooks.encoder import EncoderHook
from node_runtime.hooks.migration import MigrationHook
from node_runtime.workplace import Workplace


class Role:
    """Every method runs on the step loop's thread."""

    def __init__(self, name: RoleName, workplace: Workplace, duties: Iterable[type[NodeHook]]) -> None:
        self.name = name
        self.workplace = workplace
        self.departures = MigrationHook(workplace)
        self.encodings = EncoderHook(workplace)
        self.duties = [self.encodings, *(duty(workplace) for duty in duties), self.departures]
        self.scheduler = workplace.engine.scheduler
        self.scheduler.reclaim = lambda: any(duty.reclaim() for duty in self.duties)

    def accept(self, command: Generate, sequence: Sequence) -> None:
        if not any(duty.accept(command, sequence) for duty in self.duties):
            self.scheduler.add(sequence)

    def drop(self, drop: DropChoice) -> None:
        if sequence := self.scheduler.sequences.get(drop.attempt, {}).get(drop.choice):
            sequence.end_at_next_token()

    def abort(self, attempt: Attempt) -> None:
        for duty in self.duties:
            duty.abort(attempt)
        self.scheduler.remove(attempt)

    def attempts(self) -> set[Attempt]:
        """Every attempt for which the node holds anything."""
        return set(self.scheduler.sequences).union(*(duty.transfers for duty in self.duties))

    def room_for(self, master: str) -> tuple[int, int]:
        """The pages and sequences that a master's transfers may take in all, those that they have included."""
        if self.scheduler.crowded:
            return 0, 0
        tables = self.workplace.leases.tables_of(master)
        pages = set[int]().union(*(table.pages for table in tables))
        return self.scheduler.spare_pages + len(pages), self.scheduler.spare_slots + len(tables)
