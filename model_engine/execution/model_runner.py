"""Runs a planned step through the model, and turns the logits into tokens and scores."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from baton_common.grammars import GrammarError
from baton_common.protocol.messages import AttemptFailed, PromptLogprobs, Token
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

_SCORED_ROWS = 64  # at a time, since each has the size of the vocabulary
_NOT_FINITE = "the model produced logits that are not finite"


@dataclass(slots=True)
class _SamplingCursor:
    """A sequence that draws in this step: once, and once more for each guess that proves right."""

    sequence: Sequence
    draft: tuple[int, ...]
    first_row: int  # among the logits
    right: int = 0

    @property
    def position(self) -> int:
        return len(self.sequence.token_ids) + self.right

    @property
    def answer(self) -> list[int]:
        return [*self.sequence.token_ids[self.sequence.prompt_tokens :], *self.draft[: self.right]]

    def goes_on_after(self, result: Token | AttemptFailed) -> bool:
        if isinstance(result, AttemptFailed) or result.token_id in self.sequence.stop_ids:
            return False
        return self.right < len(self.draft) and self.draft[self.right] == result.token_id


class ModelRunner:
    """The leader's part of a step. It changes the pool and no sequence."""

    def __init__(self, stage: PipelineStage, followers: FollowerRanks, encoder_cache: EncoderCache) -> None:
        self.stage = stage
        self._backend = stage.backend
        self._followers = followers
        self._encoder_cache = encoder_cache
        self._begun = deque[Batch]()

    def execute(self, plan: list[ScheduledChunk]) -> list[StepResult]:
        self.begin(plan)
        return self.finish(plan, (), lambda: None)

    def begin(self, plan: list[ScheduledChunk]) -> None:
        """Sends it on its way through the stages."""
        with self._backend.device_lock, self.stage.busy.running():
            self._followers.begin(plan)
            self._begun.append(batch := Batch.of(plan, self.stage.pool))
            self.stage.feed(self._embed(plan, batch))

    def finish(
        self, plan: list[ScheduledChunk], gone: Container[Sequence], on_progress: Callable[[], None]
    ) -> list[StepResult]:
        """The oldest that has begun. Those that are `gone` get no result. `on_progress` tells slow from stuck."""
        with self._backend.device_lock, self.stage.busy.running():
            with self.stage.comm.communication.running() if self.stage.comm.layout.stage else nullcontext():
                self._followers.finish(on_progress)
            self.stage.compute(batch := self._begun.popleft(), on_progress)
            firsts = zip(plan, batch.row_bounds.tolist(), strict=False)
            return self._results([(chunk, row) for chunk, row in firsts if chunk.sequence not in gone], on_progress)

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        self._followers.copy(source, target, positions)
        self.stage.pool.copy(source, target, positions)

    def _embed(self, plan: list[ScheduledChunk], batch: Batch) -> Tensor:
        x = self.stage.embed(batch)
        for chunk, first_row in zip(plan, batch.row_bounds, strict=False):
            if chunk.start < chunk.sequence.media_end:
                for position, rows in self._encoder_cache.rows_in(chunk.sequence, chunk.start, chunk.stop):
                    x[first_row + position - chunk.start :][: len(rows)] = self._backend.from_numpy(rows)
        return x

    def _results(self, spans: list[tuple[ScheduledChunk, int]], on_progress: Callable[[], None]) -> list[StepResult]:
        """Each span comes with its first row."""

        def logits_of(rows: Iterable[int]) -> Tensor:
            self._followers.logits(rows := list(rows))
            return self.stage.logits(rows, on_progress)

        results, turns, drawn_rows = list[StepResult](), list[_SamplingCursor](), list[int]()
        for chunk, first_row in spans:
            if chunk.scored:
                results += _score_prompt(chunk, first_row, lambda rows: self._backend.to_numpy(logits_of(rows)))
            if drawers := chunk.drawers:
                turns += [_SamplingCursor(sequence, chunk.draft, len(drawn_rows)) for sequence in drawers]
                drawn_rows += range(first_row + chunk.stop - 1 - chunk.start, first_row + chunk.end - chunk.start)
        if turns:
            results += self._take_turns(turns, logits_of(drawn_rows), on_progress)
        return results

    def _take_turns(
        self, turns: list[_SamplingCursor], logits: Tensor, on_progress: Callable[[], None]
    ) -> Iterator[StepResult]:
        while turns:
            rows = [cursor.first_row + cursor.right for cursor in turns]
            results = self._draw(turns, logits if rows == [*range(len(logits))] else logits[rows], on_progress)
            yield from results
            turns = [cursor for cursor, result in zip(turns, results, strict=True) if cursor.goes_on_after(result)]
            for cursor in turns:
                cursor.right += 1

    def _draw(
        self, turns: list[_SamplingCursor], logits: Tensor, on_progress: Callable[[], None]
    ) -> list[Token | AttemptFailed]:
        """Only the rows that are steered or scored leave the device."""
        steered, failures = logits, {}
        if ruled := [index for index, cursor in enumerate(turns) if cursor.sequence.logits_processors]:
            steered, rows = logits + 0, self._backend.to_numpy(logits[ruled])
            for cursor, row in zip((turns[index] for index in ruled), rows, strict=True):
                try:
                    for rule in cursor.sequence.logits_processors:
                        rule(row, cursor.answer)
                        on_progress()
                except GrammarError as error:
                    failures[cursor.sequence] = AttemptFailed(cursor.sequence.attempt, str(error), culprit="grammar")
            steered[ruled] = self._backend.from_numpy(rows)
        draws = [SampleSpec(cursor.sequence.sampling, cursor.position, cursor.sequence.choice) for cursor in turns]
        drawn = zip(turns, logits, self._backend.sample(steered, draws), strict=True)
        return [failures.get(cursor.sequence) or self._token(cursor, row, token_id) for cursor, row, token_id in drawn]

    def _token(self, cursor: _SamplingCursor, logits: Tensor, token_id: int | None) -> Token | AttemptFailed:
        sequence, token_score = cursor.sequence, None
        if token_id is None:
            return AttemptFailed(sequence.attempt, _NOT_FINITE)
        if (top_count := sequence.sampling.top_logprobs) is not None:
            token_score = logprobs_of(self._backend.to_numpy(logits), token_id, top_count)
            if token_score is None:
                return AttemptFailed(sequence.attempt, _NOT_FINITE)
        return Token(
            sequence.attempt, cursor.position, token_id, sequence.choice, token_score, from_draft=cursor.right > 0
        )


def _score_prompt(
    chunk: ScheduledChunk, first_row: int, logits_of: Callable[[range], Logits]
) -> Iterator[PromptLogprobs | AttemptFailed]:
    sequence = chunk.sequence
    for start in chunk.scored[::_SCORED_ROWS]:
        token_ids = sequence.token_ids[start : min(start + _SCORED_ROWS, chunk.scored.stop)]
        row = first_row + start - 1 - chunk.start
        logits = logits_of(range(row, row + len(token_ids)))
        top_count = sequence.sampling.top_logprobs or 0
        entries = [logprobs_of(each, token_id, top_count) for each, token_id in zip(logits, token_ids, strict=True)]
        if None in entries:
            yield AttemptFailed(sequence.attempt, _NOT_FINITE)
            return
        yield PromptLogprobs(sequence.attempt, start, tuple(filter(None, entries)))
