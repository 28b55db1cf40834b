"""Copies running streams' KV to other nodes, when this one drains or turns to prefill.

A stream keeps decoding while its KV travels, since a finished position is never written again. So the node that takes
it over computes only the few tokens that came in the meantime, and the client hardly sees a pause.
"""

from baton_common.protocol.messages import KvTransferStatus, MigrateCommand
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents
from node_runtime.hooks.sending import KvSendingHook


class MigrationHook(KvSendingHook):
    def start(self, command: MigrateCommand) -> None:
        self.abort(command.attempt)
        choices = self._scheduler.sequences.get(command.attempt, {}).values()
        movable = [each for each in choices if each.computed and not each.pending_logprobs]
        if not (tables := {each: each.table.share(each.computed) for each in movable if each.table}):
            self._emit(KvTransferStatus(command.successor, "empty"))
            return
        prefixes = tuple(KvPrefixInfo.of(sequence, sequence.computed) for sequence in tables)
        are_alike = len({sequence.kv_salt for sequence in tables}) == 1  # with LongRoPE, one may have changed its KV
        first = next(iter(tables))
        plan = KvTransferContents(command.successor, prefixes, first.prompt_tokens if are_alike else 0)
        self._send(command.attempt, plan, list(tables.values()), first, command)
