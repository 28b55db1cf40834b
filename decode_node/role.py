"""Adds "reserve and import" to the engine."""

from dataclasses import replace

from common.messages import Address, Attempt, Continue, Load
from common.network import kv_addresses, listen
from kv_transfer.leases import Leases
from kv_transfer.receiver import Receiver
from model_engine.sequence import Sequence
from node_runtime.role import Role, Workplace


class DecodeRole(Role):
    name = "decode"

    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._leases = Leases(workplace.manifest, workplace.engine.pool, self.scheduler.allocate, workplace.outbox.add)
        self.scheduler.reclaim = self._leases.revoke_youngest
        advertised, local = kv_addresses(workplace.settings)
        listener = listen(local, "--advertise or --kv-listen")
        self.kv_address = Address(advertised.host, advertised.port or listener.getsockname()[1])
        Receiver(listener, self._leases, workplace.inbox, workplace.manifest, workplace.settings.kv_transport).start()

    def accept(self, order: Continue, sequence: Sequence) -> None:
        """Goes on from the KV that was sent. Without any, it computes the log as any node would."""
        if lease := self._leases.claim(order):
            sequence.table, sequence.computed = lease.table, lease.prefix.length
        self.scheduler.add(sequence)

    def abort(self, attempt: Attempt) -> None:
        self._leases.release(attempt)
        super().abort(attempt)

    def attempts(self) -> set[Attempt]:
        return super().attempts() | self._leases.by_attempt.keys()

    def before_step(self) -> None:
        """Ends the leases that were granted after their master had gone, which nobody else would."""
        for attempt in list(self._leases.by_attempt):
            if not self.workplace.outbox.reaches(attempt.master):
                self._leases.release(attempt)

    def load(self) -> Load:
        leases = self._leases.by_attempt.values()
        load = replace(super().load(), transfers=len(leases))
        if self.scheduler.waiting:
            return load
        return replace(
            load,
            room_pages=self.scheduler.spare_pages + sum(len(lease.table.pages) for lease in leases),
            room_sequences=self.scheduler.spare_slots + len(leases),
        )
