"""Copies a cached prefix into another node's prefix cache: for a prompt that is due there, or in case this node dies.

A running stream's full pages are in the cache too, so both are the same operation. It takes only spare room here, and
is the first transfer to be given up when the pool runs short.
"""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, CopyPrefixCommand, KvTransferStatus
from baton_common.protocol.prefix_hash import PageHashes
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents
from kv_transfer.send.sender import KvSender, KvSenderFactory, SendStatus
from model_engine.scheduling.scheduler import Scheduler
from node_runtime.hooks.base import Emit, StepLoopHook


class PrefixCopyHook(StepLoopHook):
    def __init__(self, scheduler: Scheduler, factory: KvSenderFactory, emit: Emit) -> None:
        self._scheduler, self._factory, self._emit = scheduler, factory, emit
        self._senders: dict[Attempt, KvSender] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._senders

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

        def on_status(status: SendStatus) -> None:
            if status != "granted" and attempt in self._senders:
                self.abort(attempt)
                if status != "committed":
                    self._emit(KvTransferStatus(attempt, status))

        prefix = KvPrefixInfo(0, length, hashes[len(hit.pages) - 1], hit.window.start)
        plan = KvTransferContents(attempt, (prefix,), command.prompt_tokens, cache_only=True)
        sender = self._senders[attempt] = self._factory.create(plan, [table], command, command, on_status)
        sender.offer(length)
        sender.start()

    def abort(self, attempt: Attempt) -> None:
        if sender := self._senders.pop(attempt, None):
            sender.release()

    def reclaim(self) -> bool:
        if (youngest := next(reversed(self._senders), None)) is not None:
            self.abort(youngest)
            self._emit(KvTransferStatus(youngest, "empty"))
        return youngest is not None
