"""Copies a cached prefix into another node's prefix cache: for a prompt that is due there, or in case this node dies.

A running stream's full pages are in the cache too, so both are the same operation. It takes only spare room here, and
is the first transfer to be given up when the pool runs short.
"""

from baton_common.protocol.messages import CopyPrefixCommand, KvTransferStatus
from baton_common.protocol.prefix_hash import PageHashes
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents
from node_runtime.hooks.sending import KvSendingHook


class PrefixCopyHook(KvSendingHook):
    def start(self, command: CopyPrefixCommand) -> None:
        attempt, page_size = command.attempt, self._scheduler.blocks.page_size
        hashes = PageHashes(command.kv_salt, command.media_items).of(command.token_ids, page_size)
        hit = self._scheduler.prefix_cache.lookup(hashes, 0, len(hashes))
        length = len(hit.pages) * page_size
        if not length or (table := self._scheduler.allocate(length, hit.pages, hit.window)) is None:
            self._emit(KvTransferStatus(attempt, "empty"))
            return
        if hit.snapshot is not None:
            table.restore(hit.snapshot)
        prefix = KvPrefixInfo(0, length, hashes[len(hit.pages) - 1], hit.window.start)
        plan = KvTransferContents(attempt, (prefix,), command.prompt_tokens, cache_only=True)
        self._send(attempt, plan, [table], command, command)

    def reclaim(self) -> bool:
        if (youngest := next(reversed(self._senders), None)) is not None:
            self.abort(youngest)
            self._emit(KvTransferStatus(youngest, "empty"))
        return youngest is not None
