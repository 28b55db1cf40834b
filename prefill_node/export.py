"""One prompt on its way through a prefill node."""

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
        self._new_page: tuple[int, str | None] = 0, None  # the first that was not cached here, and its hash

    def admits(self) -> bool:
        """A slow decode node holds up only what is bound for it, and a prefix on its way there does not go twice."""
        beside = [each for each in self._begun.values() if each._handoff.address == self._handoff.address]
        if sum(each._sequence.uncomputed for each in beside if not each.is_open) >= self._scheduler.window_tokens:
            return False
        hashes = self._scheduler.reuse.hashes(self._sequence)
        return not any(hashes[page : page + 1] == [name] for page, name in (each._new_page for each in beside))

    def enter(self, table: BlockTable) -> None:
        sequence = self._sequence
        self._begun[sequence.attempt] = self
        self._new_page = sequence.computed // self._scheduler.space.page_size, self._scheduler.reuse.next_page(sequence)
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

    @property
    def _computed(self) -> bool:
        return self._sequence.computed == self._sequence.stem_tokens
