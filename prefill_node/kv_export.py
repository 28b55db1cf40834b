"""One prompt on its way through a prefill node.

Adds "export the KV, stop after one token" to the engine.

An order waits in the scheduler, holding nothing, until its turn is near. So decode's pages are reserved just
before they are filled, however long the queue is.
"""

from bisect import bisect_left
from collections.abc import Collection, Container
from functools import partial

from baton_common.protocol.messages import Attempt, Generate, Handoff, KvStatus
from baton_common.settings import HandoffMode
from kv_transfer.protocol import KvPrefix, TransferPlan
from kv_transfer.send.sender import KvSender, SendStatus
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import NodeHook
from node_runtime.workplace import Notify, Workplace


class KvExport:
    """Sends a log's KV, and is its sequence's gate. The handoff modes differ only in whether that waits for a grant.

    The export and its sequence each hold the pages, so they outlast the sequence until they are sent.
    """

    def __init__(
        self,
        handoff: Handoff,
        sequence: Sequence,
        workplace: Workplace,
        notify: Notify,
        begun: dict[Attempt, "KvExport"],
    ) -> None:
        self.is_open = handoff.mode is HandoffMode.PREFILL_FIRST
        self._handoff = handoff
        self._sequence = sequence
        self._choices = [sequence, *sequence.followers]
        self._workplace = workplace
        self._scheduler = workplace.engine.scheduler
        self._notify = notify
        self._begun = begun  # the node's exports that have their pages
        self._sender: KvSender | None = None
        self._sending = False
        # The receiver's pages: their hashes, and how many of them it will have by the time that this one reserves.
        self._hashes, self._held_pages = list[str](), 0
        if handoff.cached_prefix is not None:
            page_size, self._held_pages = handoff.cached_prefix
            self._hashes = sequence.hashes.of(sequence.token_ids, page_size)[
                : (sequence.common_tokens - 1) // page_size
            ]

    def admits(self, ahead: Container[Sequence]) -> bool:
        """A slow decode node holds up only what is bound for it, and a prefix on its way there does not go twice.

        That is not worth waiting for a prompt which is read after this one.
        """
        beside = [each for each in self._begun.values() if each._handoff.address == self._handoff.address]
        brought_pages = [each._brings(self._hashes) for each in beside if each._computed or each._sequence in ahead]
        self._held_pages = max([self._held_pages, *brought_pages])
        ungranted_tokens = sum(each._sequence.uncomputed for each in beside if not each.is_open)
        return not any(brought_pages) and ungranted_tokens < self._scheduler.window_tokens

    def enter(self, table: BlockTable) -> None:
        sequence = self._sequence
        self._begun[sequence.attempt] = self
        plan = TransferPlan(sequence.attempt, (KvPrefix.of(sequence, sequence.common_tokens),))
        self._sender = self._workplace.sender(plan, {sequence: table.share()}, self._handoff, self._notify)
        self.send_what_is_computed()

    @property
    def needless(self) -> bool:
        """Every choice ended at its first token, so nobody will want the KV."""
        return self._computed and all(choice.token_ids[-1] in choice.stop_ids for choice in self._choices)

    def send_what_is_computed(self) -> None:
        assert self._sender is not None
        self._sender.offer(self._sequence.computed)
        if not self._sending and (self._computed or self._handoff.mode is HandoffMode.DECODE_FIRST):
            self._sending = True
            self._sender.start()

    def release(self) -> None:
        assert self._sender is not None
        self._sender.release()

    def _brings(self, hashes: list[str]) -> int:
        """How many of those pages the receiver will have after this transfer, or 0 if that adds none of them."""
        pages = range(min(len(hashes), len(self._hashes)))
        common = bisect_left(pages, True, key=lambda page: hashes[page] != self._hashes[page])
        return common if common > self._held_pages else 0

    @property
    def _computed(self) -> bool:
        return self._sequence.computed == self._sequence.common_tokens


class KvExportHook(NodeHook):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._begun: dict[Attempt, KvExport] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._begun

    @property
    def lingering(self) -> int:
        return sum(attempt not in self.scheduler.sequences for attempt in self._begun)

    def accept(self, command: Generate, sequence: Sequence) -> bool:
        if command.handoff is None:
            return False
        notify = partial(self._reach, command.attempt)
        sequence.gates.append(KvExport(command.handoff, sequence, self.workplace, notify, self._begun))
        self.scheduler.add(sequence)
        return True

    def abort(self, attempt: Attempt) -> None:
        if export := self._begun.pop(attempt, None):
            export.release()
            self.scheduler.remove(attempt)

    def reclaim(self) -> bool:
        if (youngest := next(reversed(self._begun), None)) is not None:
            self._reach(youngest, "busy")
        return youngest is not None

    def after_step(self) -> None:
        for attempt, export in list(self._begun.items()):
            if export.needless:
                self.abort(attempt)
            else:
                export.send_what_is_computed()

    def _reach(self, attempt: Attempt, status: SendStatus) -> None:
        if attempt not in self._begun:
            return
        if status == "granted":
            self._begun[attempt].is_open = True
            return
        self.abort(attempt)
        if status != "committed":
            self.workplace.outbox.add(KvStatus(attempt, status))
