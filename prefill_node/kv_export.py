"""The prefill side of a handoff: compute a prompt, send its KV to a decode node, and stop after one token.

A request waits in the scheduler, holding nothing, until it is about to be prefilled. So the decode node's pages are
reserved just before they are filled, however long the queue is.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Container
from functools import partial

from baton_common.protocol.messages import Attempt, GenerateCommand, Handoff, KvTransferStatus
from baton_common.settings import HandoffMode
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents
from kv_transfer.send.sender import KvSender, KvSenderFactory, SendStatus
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import Emit, StepLoopHook


class KvExportTask:
    """Sends one prompt's KV. It is also the sequence's scheduling gate, which in `decode-first` opens with the grant.

    The export has its own handle on the pages, so they outlive the sequence until they are sent.
    """

    def __init__(
        self,
        handoff: Handoff,
        sequence: Sequence,
        create_sender: Callable[[KvTransferContents, list[BlockTable], Sequence], KvSender],
        active: dict[Attempt, "KvExportTask"],
        window_tokens: int,
    ) -> None:
        self.is_open = handoff.mode is HandoffMode.PREFILL_FIRST
        self._handoff, self._sequence, self._choices = handoff, sequence, [sequence, *sequence.siblings]
        self._create_sender, self._window_tokens = create_sender, window_tokens
        self._active = active  # the node's exports that have their pages
        self._sending = False
        # The prompt's hashes in the receiver's page size, and how many of those pages it will have cached.
        self._hashes, self._cached_pages = list[str](), 0
        if handoff.cached_prefix is not None:
            page_size, self._cached_pages = handoff.cached_prefix
            reusable_pages = (sequence.common_tokens - 1) // page_size
            self._hashes = sequence.hashes.of(sequence.token_ids, page_size)[:reusable_pages]

    def admits(self, ahead: Container[Sequence]) -> bool:
        """Holds the prompt back, for the sake of other exports to the same decode node, in two cases.

        If an earlier export is sending a prefix that this prompt shares, waiting for it saves sending that twice.
        And if enough exports already wait for a grant, more would only take pages from prompts for faster nodes.
        """
        others = [each for each in self._active.values() if each._handoff.address == self._handoff.address]
        incoming_pages = [
            each._cached_after(self._hashes) for each in others if each._prefilled or each._sequence in ahead
        ]
        self._cached_pages = max([self._cached_pages, *incoming_pages])
        ungranted_tokens = sum(each._sequence.uncomputed for each in others if not each.is_open)
        return not any(incoming_pages) and ungranted_tokens < self._window_tokens

    def on_admitted(self, table: BlockTable) -> None:
        sequence = self._sequence
        self._active[sequence.attempt] = self
        plan = KvTransferContents(sequence.attempt, (KvPrefixInfo.of(sequence, sequence.common_tokens),))
        self.sender = self._create_sender(plan, [table.share()], sequence)
        self.send_computed()

    @property
    def is_needless(self) -> bool:
        """Whether every choice ended at its first token, so that nobody will want the KV."""
        return self._prefilled and all(choice.token_ids[-1] in choice.stop_ids for choice in self._choices)

    def send_computed(self) -> None:
        self.sender.offer(self._sequence.computed)
        if not self._sending and (self._prefilled or self._handoff.mode is HandoffMode.DECODE_FIRST):
            self._sending = True
            self.sender.start()

    def _cached_after(self, hashes: list[str]) -> int:
        """How many of those pages the receiver will have after this transfer, or 0 if it adds none of them."""
        pages = range(min(len(hashes), len(self._hashes)))
        common = bisect_left(pages, True, key=lambda page: hashes[page] != self._hashes[page])
        return common if common > self._cached_pages else 0

    @property
    def _prefilled(self) -> bool:
        return self._sequence.computed == self._sequence.common_tokens


class KvExportHook(StepLoopHook):
    def __init__(self, scheduler: Scheduler, factory: KvSenderFactory, emit: Emit) -> None:
        self._scheduler, self._factory, self._emit = scheduler, factory, emit
        self._active: dict[Attempt, KvExportTask] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._active

    @property
    def detached_requests(self) -> int:
        return sum(attempt not in self._scheduler.sequences for attempt in self._active)

    def on_request(self, request: GenerateCommand, sequence: Sequence) -> bool:
        if (handoff := request.handoff) is None:
            return False
        create_sender = partial(self._factory.create, to=handoff, notify=partial(self._on_status, request.attempt))
        sequence.gates.append(
            KvExportTask(handoff, sequence, create_sender, self._active, self._scheduler.window_tokens)
        )
        self._scheduler.add(sequence)
        return True

    def abort(self, attempt: Attempt) -> None:
        if export := self._active.pop(attempt, None):
            export.sender.release()
            self._scheduler.remove(attempt)

    def reclaim(self) -> bool:
        if (youngest := next(reversed(self._active), None)) is not None:
            self._on_status(youngest, "busy")
        return youngest is not None

    def after_step(self) -> None:
        for attempt, export in list(self._active.items()):
            if export.is_needless:
                self.abort(attempt)
            else:
                export.send_computed()

    def _on_status(self, attempt: Attempt, status: SendStatus) -> None:
        if attempt not in self._active:
            return
        if status == "granted":
            self._active[attempt].is_open = True
            return
        self.abort(attempt)
        if status != "committed":
            self._emit(KvTransferStatus(attempt, status))
