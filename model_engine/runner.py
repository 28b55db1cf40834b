"""Runs a planned step through the model, and turns the logits into tokens and scores."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from common.grammars import GrammarError
from common.messages import Failed, PromptScores, Token
from model_engine.backends.interface import Tensor
from model_engine.batch import Batch
from model_engine.cache.state import Table
from model_engine.latents import Latents
from model_engine.parallel.followers import Followers
from model_engine.sampler import Draw
from model_engine.scores import score
from model_engine.sequence import Sequence
from model_engine.stage import Stage
from model_engine.steering import Logits
from model_engine.step import Result, Span

_SCORED_ROWS = 64  # at a time, since each has the size of the vocabulary
_NOT_FINITE = "the model produced logits that are not finite"


@dataclass(slots=True)
class _Turn:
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

    def goes_on_after(self, result: Token | Failed) -> bool:
        if isinstance(result, Failed) or result.token_id in self.sequence.stop_ids:
            return False
        return self.right < len(self.draft) and self.draft[self.right] == result.token_id


class Runner:
    """The leader's part of a step. It changes the pool and no sequence."""

    def __init__(self, stage: Stage, followers: Followers, latents: Latents) -> None:
        self.stage = stage
        self._backend = stage.backend
        self._followers = followers
        self._latents = latents
        self._begun = deque[Batch]()

    def execute(self, plan: list[Span]) -> list[Result]:
        self.begin(plan)
        return self.finish(plan, (), lambda: None)

    def begin(self, plan: list[Span]) -> None:
        """Sends it on its way through the stages."""
        with self._backend.turn, self.stage.busy.running():
            self._followers.begin(plan)
            self._begun.append(batch := Batch.of(plan, self.stage.pool))
            self.stage.feed(self._embed(plan, batch))

    def finish(self, plan: list[Span], gone: Container[Sequence], on_progress: Callable[[], None]) -> list[Result]:
        """The oldest that has begun. Those that are `gone` get no result. `on_progress` tells slow from stuck."""
        with self._backend.turn, self.stage.busy.running():
            with self.stage.crew.communication.running() if self.stage.crew.place.stage else nullcontext():
                self._followers.finish(on_progress)
            self.stage.compute(batch := self._begun.popleft(), on_progress)
            firsts = zip(plan, batch.row_bounds.tolist(), strict=False)
            return self._results([(span, row) for span, row in firsts if span.sequence not in gone], on_progress)

    def copy(self, source: Table, target: Table, positions: range) -> None:
        self._followers.copy(source, target, positions)
        self.stage.pool.copy(source, target, positions)

    def _embed(self, plan: list[Span], batch: Batch) -> Tensor:
        x = self.stage.embed(batch)
        for span, first_row in zip(plan, batch.row_bounds, strict=False):
            if span.start < span.sequence.clips_end:
                for position, rows in self._latents.rows_in(span.sequence, span.start, span.stop):
                    x[first_row + position - span.start :][: len(rows)] = self._backend.from_numpy(rows)
        return x

    def _results(self, spans: list[tuple[Span, int]], on_progress: Callable[[], None]) -> list[Result]:
        """Each span comes with its first row."""

        def logits_of(rows: Iterable[int]) -> Tensor:
            self._followers.logits(rows := list(rows))
            return self.stage.logits(rows, on_progress)

        results, turns, drawn_rows = list[Result](), list[_Turn](), list[int]()
        for span, first_row in spans:
            if span.scored:
                results += _score_prompt(span, first_row, lambda rows: self._backend.to_numpy(logits_of(rows)))
            if drawers := span.drawers:
                turns += [_Turn(sequence, span.draft, len(drawn_rows)) for sequence in drawers]
                drawn_rows += range(first_row + span.stop - 1 - span.start, first_row + span.end - span.start)
        if turns:
            results += self._take_turns(turns, logits_of(drawn_rows), on_progress)
        return results

    def _take_turns(self, turns: list[_Turn], logits: Tensor, on_progress: Callable[[], None]) -> Iterator[Result]:
        while turns:
            rows = [turn.first_row + turn.right for turn in turns]
            results = self._draw(turns, logits if rows == [*range(len(logits))] else logits[rows], on_progress)
            yield from results
            turns = [turn for turn, result in zip(turns, results, strict=True) if turn.goes_on_after(result)]
            for turn in turns:
                turn.right += 1

    def _draw(self, turns: list[_Turn], logits: Tensor, on_progress: Callable[[], None]) -> list[Token | Failed]:
        """Only the rows that are steered or scored leave the device."""
        steered, failures = logits, {}
        if ruled := [index for index, turn in enumerate(turns) if turn.sequence.rules]:
            steered, rows = logits + 0, self._backend.to_numpy(logits[ruled])
            for turn, row in zip((turns[index] for index in ruled), rows, strict=True):
                try:
                    for rule in turn.sequence.rules:
                        rule(row, turn.answer)
                        on_progress()
                except GrammarError as error:
                    failures[turn.sequence] = Failed(turn.sequence.attempt, str(error), culprit="grammar")
            steered[ruled] = self._backend.from_numpy(rows)
        draws = [Draw(turn.sequence.sampling, turn.position, turn.sequence.choice) for turn in turns]
        drawn = zip(turns, logits, self._backend.sample(steered, draws), strict=True)
        return [failures.get(turn.sequence) or self._token(turn, row, token_id) for turn, row, token_id in drawn]

    def _token(self, turn: _Turn, logits: Tensor, token_id: int | None) -> Token | Failed:
        sequence, token_score = turn.sequence, None
        if token_id is None:
            return Failed(sequence.attempt, _NOT_FINITE)
        if (top_count := sequence.sampling.top_logprobs) is not None:
            token_score = score(self._backend.to_numpy(logits), token_id, top_count)
            if token_score is None:
                return Failed(sequence.attempt, _NOT_FINITE)
        return Token(sequence.attempt, turn.position, token_id, sequence.choice, token_score, early=turn.right > 0)


def _score_prompt(span: Span, first_row: int, logits_of: Callable[[range], Logits]) -> Iterator[PromptScores | Failed]:
    sequence = span.sequence
    for start in span.scored[::_SCORED_ROWS]:
        token_ids = sequence.token_ids[start : min(start + _SCORED_ROWS, span.scored.stop)]
        row = first_row + start - 1 - span.start
        logits = logits_of(range(row, row + len(token_ids)))
        top_count = sequence.sampling.top_logprobs or 0
        scores = [score(each, token_id, top_count) for each, token_id in zip(logits, token_ids, strict=True)]
        if None in scores:
            yield Failed(sequence.attempt, _NOT_FINITE)
            return
        yield PromptScores(sequence.attempt, start, tuple(filter(None, scores)))
