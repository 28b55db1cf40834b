"""One prompt on its way through a prefill node."""

from common.messages import Handoff
from common.settings import HandoffMode
from kv_transfer.protocol import Contents, Prefix
from model_engine.cache.block_table import BlockTable
from model_engine.sequence import Sequence
from node_runtime.workplace import Notify, Workplace


class Export:
    """Computes a log's KV and sends it. The two handoff modes differ only in which of those starts first.

    The export and its sequence each hold the pages, so they outlast the sequence until they are sent.
    """

    def __init__(
        self, handoff: Handoff, sequence: Sequence, table: BlockTable, workplace: Workplace, notify: Notify
    ) -> None:
        self.destination = handoff.address
        self.length = sequence.stem_tokens
        self._mode = handoff.mode
        self._table = table
        self._scheduler = workplace.engine.scheduler
        self._sequence = sequence
        self._choices = [sequence, *sequence.followers]
        contents = Contents(sequence.attempt, (Prefix.of(sequence, self.length),))
        self._sender = workplace.sender(contents, [table], handoff, notify)
        self.computing = False
        self._sending = False

    def start(self) -> None:
        if self._mode is HandoffMode.DECODE_FIRST:
            self._send()
        else:
            self.compute()

    def compute(self) -> None:
        if not self.computing:
            self.computing = True
            self._sequence.table = self._table.share()
            self._scheduler.add(self._sequence)

    @property
    def needless(self) -> bool:
        """Every choice ended at its first token, so nobody will want the KV."""
        sampled = self._sequence.computed == self.length
        return sampled and all(choice.token_ids[-1] in choice.stop_ids for choice in self._choices)

    def send_what_is_computed(self) -> None:
        self._sender.offer(self._sequence.computed)
        if self._sequence.computed == self.length:
            self._send()

    def release(self) -> None:
        self._sender.release()

    def _send(self) -> None:
        if not self._sending:
            self._sending = True
            self._sender.start()
