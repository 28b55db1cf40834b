"""A role is a policy around the one engine. The plain one, which moves no KV, is the unified role."""

from dataclasses import dataclass

from common.messages import Address, Attempt, Continue, Drop, Load, Pages, RoleName
from common.settings import NodeSettings
from kv_transfer.manifest import Manifest
from model_engine.engine import Engine
from model_engine.sequence import Sequence
from node_runtime.inbox import Inbox
from node_runtime.outbox import Outbox


@dataclass(frozen=True)
class Workplace:
    """What a role works with."""

    engine: Engine
    settings: NodeSettings
    inbox: Inbox
    outbox: Outbox

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.engine.fingerprint, tuple(self.engine.pool.stores))


class Role:
    """Every method runs on the step loop's thread."""

    name: RoleName = "unified"
    kv_address: Address | None = None

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.scheduler = workplace.engine.scheduler

    def accept(self, order: Continue, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def drop(self, drop: Drop) -> None:
        if sequence := self.scheduler.sequences.get(drop.attempt, {}).get(drop.choice):
            sequence.end_at_next_token()

    def abort(self, attempt: Attempt) -> None:
        self.scheduler.remove(attempt)

    def attempts(self) -> set[Attempt]:
        """Every attempt for which the node holds anything."""
        return set(self.scheduler.sequences)

    def before_step(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def load(self) -> Load:
        pages = self.scheduler.space.pages
        return Load(
            Pages(pages.total, pages.free, cached=0, held=pages.held),
            running=sum(map(len, self.scheduler.sequences.values())),
            waiting=sum(1 + len(sequence.followers) for sequence in self.scheduler.waiting),
            tokens_computed=self.scheduler.tokens_computed,
            preemptions=self.scheduler.preemptions,
        )
