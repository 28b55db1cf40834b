"""The decode side of a handoff or a migration: sequences start from the KV that another node has sent."""

from collections.abc import Collection, Container

from baton_common.protocol.messages import Attempt, GenerateCommand
from kv_transfer.receive.leases import Lease, LeaseTable
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import StepLoopHook


class KvImportHook(StepLoopHook):
    def __init__(self, scheduler: Scheduler, leases: LeaseTable, linked_masters: Container[str]) -> None:
        self._scheduler, self._leases, self._linked_masters = scheduler, leases, linked_masters

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._leases.by_attempt

    def on_request(self, request: GenerateCommand, sequence: Sequence) -> bool:
        if (lease := self._leases.claim(request.attempt)) is None:
            return False
        for parent in _assign_tables(sequence, lease, self._scheduler.short_context):
            self._scheduler.add(parent)
        return True

    def abort(self, attempt: Attempt) -> None:
        self._leases.release(attempt)

    def reclaim(self) -> bool:
        return self._leases.revoke_youngest()

    def before_step(self) -> None:
        """Ends the leases that were granted after their master had gone, since no abort will come for them."""
        for attempt in [each for each in self.transfers if each.master not in self._linked_masters]:
            self.abort(attempt)


def _assign_tables(first: Sequence, lease: Lease, short_context: int | None) -> list[Sequence]:
    """Gives each received block table to a choice that starts with its tokens, and returns the sequences to schedule.

    Choices that get no table become siblings of one that they can fork from, or else compute the prompt again.
    """
    unassigned = {sequence.choice: sequence for sequence in (first, *first.siblings)}
    first.siblings = []
    for choice in unassigned.values():
        choice.choose_rope(short_context)
    parents = []
    for prefix, table in zip(lease.plan.prefixes, lease.tables, strict=True):
        # The choice that it was sent for may have ended, and the KV of a common prefix serves any other as well.
        sequence = unassigned.get(prefix.choice) or next(iter(unassigned.values()), None)
        # Prompt logprobs need their rows computed here, and media are encoded only for sequences that wait for pages.
        if sequence and prefix.begins(sequence) and not first.pending_logprobs and prefix.length >= first.media_end:
            sequence.table, sequence.computed = table, prefix.length
            parents.append(unassigned.pop(sequence.choice))
        else:
            table.release()
    for salt in dict.fromkeys(sequence.kv_salt for sequence in unassigned.values()):
        rest = [sequence for sequence in unassigned.values() if sequence.kv_salt == salt]
        last_fork = min(first.common_tokens, *(len(sequence.token_ids) - 1 for sequence in rest))
        fitting = (sequence for sequence in parents if sequence.kv_salt == salt and sequence.computed <= last_fork)
        if (parent := next(fitting, None)) is None:
            parents.append(parent := rest.pop(0))
        parent.siblings = rest
    return parents
