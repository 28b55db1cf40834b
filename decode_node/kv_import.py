"""KV that other nodes send here, from its lease to the sequences that go on from it."""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, Generate
from kv_transfer.receive.leases import Lease
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import NodeHook


class KvImportHook(NodeHook):
    @property
    def transfers(self) -> Collection[Attempt]:
        return self.workplace.leases.by_attempt

    def accept(self, command: Generate, sequence: Sequence) -> bool:
        if (lease := self.workplace.leases.claim(command.attempt)) is None:
            return False
        for leader in _furnish(sequence, lease):
            self.scheduler.add(leader)
        return True

    def abort(self, attempt: Attempt) -> None:
        self.workplace.leases.release(attempt)

    def reclaim(self) -> bool:
        return self.workplace.leases.revoke_youngest()

    def before_step(self) -> None:
        """Ends the leases that were granted after their master had gone, which nobody else would."""
        for attempt in [each for each in self.transfers if each.master not in self.workplace.outbox.masters]:
            self.abort(attempt)


def _furnish(leader: Sequence, lease: Lease) -> list[Sequence]:
    """Gives each prefix's table to a choice that it begins, and returns the choices that lead from now on."""
    bare = {sequence.choice: sequence for sequence in (leader, *leader.followers)}
    leader.followers = []
    leaders = []
    for prefix, table in zip(lease.plan.prefixes, lease.tables, strict=True):
        # The prefix's own choice may have ended, and a stem serves any other as well.
        sequence = bare.get(prefix.choice) or next(iter(bare.values()), None)
        # Scores need their rows computed, and only a sequence that waits for pages gets its clips encoded.
        if sequence and prefix.begins(sequence) and not leader.pending_logprobs and prefix.length >= leader.media_end:
            sequence.table, sequence.computed = table, prefix.length
            leaders.append(bare.pop(sequence.choice))
        else:
            table.release()
    if rest := list(bare.values()):
        last_fork = min(leader.common_tokens, *(len(sequence.token_ids) - 1 for sequence in rest))
        if (guide := next((sequence for sequence in leaders if sequence.computed <= last_fork), None)) is None:
            leaders.append(guide := rest.pop(0))
        guide.followers = rest
    return leaders
