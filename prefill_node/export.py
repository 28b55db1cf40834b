"""One prompt on its way through a prefill node."""

from bisect import bisect_left
from collections.abc import Container

from common.messages import Attempt, Handoff
from common.settings import HandoffMode
from kv_transfer.protocol import Contents, Prefix
from kv_transfer.sender import Sender
from model_engine.cache.block_table import BlockTable
from model_engine.sequence import Sequence
from node_runtime.workplace import Notify, Workplace


class Export:
    """Sends a log's KV, and is its sequence's gate. The handoff modes differ only in whether that waits for a grant.

    The export and its sequence each hold the pages, so they outlast the sequence until they are sent.
    """

    def __init__(
        self, handoff: Handoff, sequence: Sequence, workplace: Workplace, notify: Notify, begun: dict[Attempt, "Export"]
    ) -> None:
        self.is_open = handoff.mode is HandoffMode.PREFILL_FIRST
        self._handoff = handoff
        self._sequence = sequence
        self._choices = [sequence, *sequence.followers]
        self._workplace = workplace
        self._scheduler = workplace.engine.scheduler
        self._notify = notify
        self._begun = begun  # the node's exports that have their pages
        self._sender: Sender | None = None
        self._sending = False
        # The receiver's pages: their hashes, and how many of them it will have by the time that this one reserves.
        self._hashes, self._held_pages = list[str](), 0
        if handoff.holding is not None:
            page_size, self._held_pages = handoff.holding
            self._hashes = sequence.hashes.of(sequence.token_ids, page_size)[: (sequence.stem_tokens - 1) // page_size]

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
        contents = Contents(sequence.attempt, (Prefix.of(sequence, sequence.stem_tokens),))
        self._sender = self._workplace.sender(contents, {sequence: table.share()}, self._handoff, self._notify)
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
        return self._sequence.computed == self._sequence.stem_tokens
