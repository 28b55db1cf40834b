"""KV that other nodes send here, from its lease to the sequences that go on from it."""

from kv_transfer.leases import Lease, Leases
from model_engine.sequence import Sequence
from node_runtime.workplace import Workplace


class Arrivals:
    def __init__(self, workplace: Workplace) -> None:
        self._scheduler = workplace.engine.scheduler
        self._outbox = workplace.outbox
        self.leases = Leases(workplace.manifest, workplace.engine.pool, self._scheduler.allocate, self._outbox.add)

    def resume(self, leader: Sequence) -> bool:
        """Starts an order's sequences from the KV that was sent for it, and says whether there was any."""
        if (lease := self.leases.claim(leader.attempt)) is None:
            return False
        for sequence in _furnish(leader, lease):
            self._scheduler.add(sequence)
        return True

    def release_orphans(self) -> None:
        """Ends the leases that were granted after their master had gone, which nobody else would."""
        for attempt in list(self.leases.by_attempt):
            if attempt.master not in self._outbox.masters:
                self.leases.release(attempt)

    def room_for(self, master: str) -> tuple[int, int]:
        """The pages and sequences that a master's transfers may take in all, those that they have included."""
        if self._scheduler.waiting:
            return 0, 0
        leases = [lease for attempt, lease in self.leases.by_attempt.items() if attempt.master == master]
        tables = [table for lease in leases for table in lease.tables]
        pages = {page for table in tables for page in table.pages}
        return self._scheduler.spare_pages + len(pages), self._scheduler.spare_slots + len(tables)


def _furnish(leader: Sequence, lease: Lease) -> list[Sequence]:
    """Gives each prefix's table to a choice that it begins, and returns the choices that lead from now on."""
    bare = {sequence.choice: sequence for sequence in (leader, *leader.followers)}
    leader.followers = []
    leaders = []
    for prefix, table in zip(lease.contents.prefixes, lease.tables, strict=True):
        # The prefix's own choice may have ended, and a stem serves any other as well.
        sequence = bare.get(prefix.choice) or next(iter(bare.values()), None)
        if sequence is not None and prefix.begins(sequence) and not leader.unscored:  # scores need the rows computed
            sequence.table, sequence.computed = table, prefix.length
            leaders.append(bare.pop(sequence.choice))
        else:
            table.release()
    if rest := list(bare.values()):
        last_fork = min(leader.stem_tokens, *(len(sequence.token_ids) - 1 for sequence in rest))
        if (guide := next((sequence for sequence in leaders if sequence.computed <= last_fork), None)) is None:
            leaders.append(guide := rest.pop(0))
        guide.followers = rest
    return leaders
