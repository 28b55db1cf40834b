"""Turns one step's logits into tokens, and verifies its drafts.

A sequence takes one token, and one more for each draft token that turns out right. A sample depends only on its row and
the tokens before it, so all rows are sampled at once, as if every draft were right, and a GPU is waited for only once.
A grammar cannot be wound back, so a sequence that has one samples its rows in turn.
"""

from collections.abc import Callable, Container, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

from baton_common.grammars import GrammarError
from baton_common.protocol.messages import AttemptFailed, Logprobs, SampledToken
from model_engine.backends.interface import Backend, Tensor
from model_engine.sampling.logits_processors import LogitsEdits
from model_engine.sampling.sampler import SampleSpec
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.sequence import Sequence

NOT_FINITE = "the model produced logits that are not finite"


class SampledRow(NamedTuple):
    sequence: Sequence
    chunk: ScheduledChunk
    logits_row: int
    drafted: int = 0  # how many of the chunk's draft tokens come before it

    @property
    def position(self) -> int:
        return self.chunk.stop + self.drafted

    @property
    def output_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.sequence.prompt_tokens :], *self.chunk.draft[: self.drafted]]

    @property
    def has_grammar(self) -> bool:
        return bool(self.sequence.logits_processor and self.sequence.logits_processor.grammar)

    def after(self, tokens: int) -> "SampledRow":
        return SampledRow(self.sequence, self.chunk, self.logits_row + tokens, self.drafted + tokens)

    def accepts(self, result: SampledToken | AttemptFailed) -> bool:
        if isinstance(result, AttemptFailed) or result.token_id in self.sequence.stop_ids:
            return False
        return self.chunk.draft[self.drafted : self.drafted + 1] == (result.token_id,)


@dataclass
class StepSampling:
    """Making one starts the work, and a GPU is waited for only in `results`."""

    backend: Backend
    logits: Tensor
    firsts: list[SampledRow]  # one for each sequence
    on_progress: Callable[[], None]

    def __post_init__(self) -> None:
        self._rows = rows = [
            first.after(tokens)
            for first in self.firsts
            for tokens in range(1 if first.has_grammar else 1 + len(first.chunk.draft))
        ]
        self._failures: dict[int, AttemptFailed] = {}
        logits, edits = self.backend.take(self.logits, [row.logits_row for row in rows]), self._edits()
        specs = [
            SampleSpec(row.sequence.sampling, row.sequence.offset + row.position, row.sequence.choice) for row in rows
        ]
        self._token_ids = self.backend.sample(self.backend.edited(logits, edits) if edits else logits, specs)
        counts = (spec.sampling.top_logprobs for spec in specs)
        self._top_counts = {index: count for index, count in enumerate(counts) if count is not None}
        self._logprobs: Items[Logprobs | None] = ()
        if self._top_counts:
            self._logprobs = self.backend.logprobs(logits, self._token_ids, self._top_counts)

    def token_ids_of(self, sequences: list[Sequence]) -> Tensor:
        """Their tokens, which a GPU need not have sampled yet. None of them may have a draft."""
        rows = {row.sequence: index for index, row in enumerate(self._rows)}
        return self.backend.take_tokens(self._token_ids, [rows[sequence] for sequence in sequences])

    def results(self, aborted: Container[Sequence]) -> Iterator[SampledToken | AttemptFailed]:
        logprobs = dict(zip(self._top_counts, self._logprobs, strict=True))
        finished, later = set[Sequence](), []
        for index, (row, token_id) in enumerate(zip(self._rows, self._token_ids, strict=True)):
            sequence = row.sequence
            if sequence in finished or sequence in aborted:
                continue
            result: SampledToken | AttemptFailed
            if token_id is None or (index in logprobs and logprobs[index] is None):
                result = AttemptFailed(sequence.attempt, NOT_FINITE)
            else:
                place = sequence.attempt, row.position
                result = SampledToken(*place, token_id, sequence.choice, logprobs.get(index), row.drafted > 0)
            yield (result := self._failures.get(index, result))
            if not row.accepts(result):
                finished.add(sequence)
            elif row.has_grammar:
                later.append(row.after(1))
        if later:
            yield from StepSampling(self.backend, self.logits, later, self.on_progress).results(aborted)

    def _edits(self) -> dict[int, LogitsEdits]:
        edits = {}
        for index, row in enumerate(self._rows):
            if processor := row.sequence.logits_processor:
                try:
                    edits[index] = processor.edits(row.output_ids)
                except GrammarError as error:
                    self._failures[index] = AttemptFailed(row.sequence.attempt, str(error), cause="grammar")
                self.on_progress()
        return edits
