"""Runs a scheduled batch through the model, and turns the logits into tokens and logprobs."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from baton_common.grammars import GrammarError
from baton_common.protocol.messages import AttemptFailed, PromptLogprobs, SampledToken
from model_engine.backends.batch import Batch
from model_engine.backends.interface import Tensor
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.pipeline_stage import PipelineStage
from model_engine.parallel.followers import FollowerRanks
from model_engine.sampling.logits_processors import Logits
from model_engine.sampling.sampler import SampleSpec, logprobs_of
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult
from model_engine.scheduling.sequence import Sequence

_LOGPROB_ROWS = 64  # prompt rows whose logits are computed at a time, since each has the size of the vocabulary
_NOT_FINITE = "the model produced logits that are not finite"
_OnProgress = Callable[[], None]


@dataclass(slots=True)
class _DraftCursor:
    """Where a sequence stands while it samples: it takes one token, and one more for each accepted draft token."""

    sequence: Sequence
    draft: tuple[int, ...]
    first_row: int  # in the step's logits
    accepted: int = 0

    @property
    def position(self) -> int:
        return len(self.sequence.token_ids) + self.accepted

    @property
    def output_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.sequence.prompt_tokens :], *self.draft[: self.accepted]]

    def accepts(self, result: SampledToken | AttemptFailed) -> bool:
        if isinstance(result, AttemptFailed) or result.token_id in self.sequence.stop_ids:
            return False
        return self.accepted < len(self.draft) and self.draft[self.accepted] == result.token_id


class ModelRunner:
    """Drives a batch on the leader rank: `launch`, `execute`, `sample`. It writes KV, but changes no sequence."""

    def __init__(self, stage: PipelineStage, followers: FollowerRanks, encoder_cache: EncoderCache) -> None:
        self.stage = stage
        self._backend = stage.backend
        self._followers = followers
        self._encoder_cache = encoder_cache
        self._launched = deque[Batch]()

    def run(self, chunks: list[ScheduledChunk]) -> list[StepResult]:
        """Runs one batch from start to end, outside the engine's step."""
        self.launch(chunks)
        self.execute(lambda: None)
        return self.sample(chunks, (), lambda: None)

    def launch(self, chunks: list[ScheduledChunk]) -> None:
        """Embeds the batch, with encoder outputs in place of its placeholders, and sends it to the first stage."""
        with self.stage.working():
            self._followers.launch(chunks)
            self._launched.append(batch := Batch.of(chunks, self.stage.pool))
            x = self.stage.embed(batch)
            for chunk, first_row in zip(chunks, batch.row_bounds, strict=False):
                if chunk.start < chunk.sequence.media_end:
                    for position, rows in self._encoder_cache.rows_in(chunk.sequence, chunk.start, chunk.stop):
                        row = first_row + position - chunk.start
                        x[row : row + len(rows), : rows.shape[1]] = self._backend.from_numpy(rows)
            self.stage.feed(x)

    def execute(self, on_progress: _OnProgress) -> None:
        """Runs this rank's layers on the oldest launched batch, once the earlier stages have."""
        comm = self.stage.comm
        with self.stage.working():
            with comm.communication if comm.layout.stage else nullcontext():
                self._followers.execute(on_progress)
            self.stage.compute(self._launched.popleft(), on_progress)

    def sample(
        self, chunks: list[ScheduledChunk], aborted: Container[Sequence], on_progress: _OnProgress
    ) -> list[StepResult]:
        """Computes the logits that the batch just executed needs, and from them its tokens and prompt logprobs."""

        def logits_of(rows: Iterable[int]) -> Tensor:
            self._followers.request_logits(rows := list(rows))
            return self.stage.logits(rows, on_progress)

        results: list[StepResult] = []
        cursors: list[_DraftCursor] = []
        sampled_rows: list[int] = []
        end_row = 0
        with self.stage.working():
            for chunk in chunks:
                first_row, end_row = end_row, end_row + chunk.draft_stop - chunk.start
                if chunk.sequence in aborted:
                    continue
                if chunk.logprob_positions:
                    results += _prompt_logprobs(chunk, first_row, lambda rows: self._backend.to_numpy(logits_of(rows)))
                if sequences := chunk.sampling_sequences:
                    cursors += [_DraftCursor(sequence, chunk.draft, len(sampled_rows)) for sequence in sequences]
                    sampled_rows += range(end_row - 1 - len(chunk.draft), end_row)
            if cursors:
                results += self._sample_and_verify(cursors, logits_of(sampled_rows), on_progress)
        return results

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        self._followers.copy(source, target, positions)
        self.stage.pool.copy(source, target, positions)

    def _sample_and_verify(
        self, cursors: list[_DraftCursor], logits: Tensor, on_progress: _OnProgress
    ) -> Iterator[StepResult]:
        """Samples a token for each cursor, and again from the next row for those whose token equals their draft."""
        while cursors:
            rows = [cursor.first_row + cursor.accepted for cursor in cursors]
            results = self._sample_rows(cursors, logits if rows == [*range(len(logits))] else logits[rows], on_progress)
            yield from results
            cursors = [cursor for cursor, result in zip(cursors, results, strict=True) if cursor.accepts(result)]
            for cursor in cursors:
                cursor.accepted += 1

    def _sample_rows(
        self, cursors: list[_DraftCursor], logits: Tensor, on_progress: _OnProgress
    ) -> list[SampledToken | AttemptFailed]:
        """Only rows that have logits processors, or need logprobs, are copied off the device."""
        processed, failures = logits, {}
        if indices := [index for index, cursor in enumerate(cursors) if cursor.sequence.logits_processors]:
            processed = logits + 0  # a copy, in NumPy and torch alike, since logprobs come from the originals
            rows = self._backend.to_numpy(logits[indices])
            for cursor, row in zip((cursors[index] for index in indices), rows, strict=True):
                try:
                    for processor in cursor.sequence.logits_processors:
                        processor(row, cursor.output_ids)
                        on_progress()
                except GrammarError as error:
                    failures[cursor.sequence] = AttemptFailed(cursor.sequence.attempt, str(error), cause="grammar")
            processed[indices] = self._backend.from_numpy(rows)
        specs = [SampleSpec(each.sequence.sampling, each.position, each.sequence.choice) for each in cursors]
        sampled = zip(cursors, logits, self._backend.sample(processed, specs), strict=True)
        return [failures.get(each.sequence) or self._token(each, row, token_id) for each, row, token_id in sampled]

    def _token(self, cursor: _DraftCursor, logits: Tensor, token_id: int | None) -> SampledToken | AttemptFailed:
        sequence, logprobs = cursor.sequence, None
        if token_id is None:
            return AttemptFailed(sequence.attempt, _NOT_FINITE)
        if (top_count := sequence.sampling.top_logprobs) is not None:
            logprobs = logprobs_of(self._backend.to_numpy(logits), token_id, top_count)
            if logprobs is None:
                return AttemptFailed(sequence.attempt, _NOT_FINITE)
        return SampledToken(sequence.attempt, cursor.position, token_id, sequence.choice, logprobs, cursor.accepted > 0)


def _prompt_logprobs(
    chunk: ScheduledChunk, first_row: int, logits_of: Callable[[range], Logits]
) -> Iterator[PromptLogprobs | AttemptFailed]:
    sequence, positions = chunk.sequence, chunk.logprob_positions
    for start in positions[::_LOGPROB_ROWS]:
        token_ids = sequence.token_ids[start : min(start + _LOGPROB_ROWS, positions.stop)]
        row = first_row + start - 1 - chunk.start
        logits, top_count = logits_of(range(row, row + len(token_ids))), sequence.sampling.top_logprobs or 0
        entries = [logprobs_of(each, token_id, top_count) for each, token_id in zip(logits, token_ids, strict=True)]
        if None in entries:
            yield AttemptFailed(sequence.attempt, _NOT_FINITE)
            return
        yield PromptLogprobs(sequence.attempt, start, tuple(filter(None, entries)))
