"""Runs a planned step through the model, and turns the logits into tokens and scores."""

from collections.abc import Callable, Iterator

import numpy as np

from common.grammars import GrammarError
from common.messages import Failed, PromptScores, Token
from model_engine.backends.interface import Backend, Tensor
from model_engine.batch import Batch
from model_engine.cache.pool import Pool
from model_engine.models.interface import Model
from model_engine.sampler import Draw
from model_engine.scores import score
from model_engine.sequence import Sequence
from model_engine.steering import Logits
from model_engine.step import Result, Span

_SCORED_ROWS = 64  # at a time, since each has the size of the vocabulary
_NOT_FINITE = "the model produced logits that are not finite"


class Runner:
    def __init__(self, model: Model, backend: Backend, pool: Pool) -> None:
        self._model = model
        self._backend = backend
        self._pool = pool

    def execute(self, plan: list[Span], on_progress: Callable[[], None] = lambda: None) -> list[Result]:
        """Changes the pool and no sequence. `on_progress` tells a slow step from a stuck one."""
        batch = Batch.of(plan, self._pool)
        x = self._model.embed(batch.token_ids)
        for layer in self._model.layers:
            x = layer(x, batch)
            on_progress()
        results: list[Result] = []
        drawers: dict[Sequence, int] = {}
        for span, first_row, end_row in zip(plan, batch.row_bounds, batch.row_bounds[1:], strict=False):
            for scores in self._score_prompt(span, x[first_row:end_row]):
                results.append(scores)
                on_progress()
            drawers |= dict.fromkeys(span.drawers, end_row - 1)
        if drawers:
            rows, places = np.unique(list(drawers.values()), return_inverse=True)
            logits = self._logits(x[rows])
            results += self._draw(list(drawers), logits if len(rows) == len(places) else logits[places], on_progress)
        return results

    def _logits(self, x: Tensor) -> Logits:
        return self._backend.to_numpy(self._model.logits(x))

    def _score_prompt(self, span: Span, x: Tensor) -> Iterator[PromptScores | Failed]:
        sequence = span.sequence
        for start in span.scored[::_SCORED_ROWS]:
            token_ids = sequence.token_ids[start : min(start + _SCORED_ROWS, span.scored.stop)]
            logits = self._logits(x[start - 1 - span.start :][: len(token_ids)])
            top_count = sequence.sampling.top_logprobs or 0
            scores = [score(row, token_id, top_count) for row, token_id in zip(logits, token_ids, strict=True)]
            if None in scores:
                yield Failed(sequence.attempt, _NOT_FINITE)
                return
            yield PromptScores(sequence.attempt, start, tuple(filter(None, scores)))

    def _draw(self, drawers: list[Sequence], logits: Logits, on_progress: Callable[[], None]) -> Iterator[Result]:
        steered = logits.copy() if any(sequence.rules for sequence in drawers) else logits
        failures = {}
        for sequence, row in zip(drawers, steered, strict=True):
            try:
                for rule in sequence.rules:
                    rule(row, sequence.token_ids[sequence.prompt_tokens :])
                    on_progress()
            except GrammarError as error:
                failures[sequence] = Failed(sequence.attempt, str(error), culprit="grammar")
        draws = [Draw(sequence.sampling, len(sequence.token_ids), sequence.choice) for sequence in drawers]
        for sequence, row, token_id in zip(drawers, logits, self._backend.sample(steered, draws), strict=True):
            yield failures.get(sequence) or _token(sequence, row, token_id)


def _token(sequence: Sequence, logits: Logits, token_id: int | None) -> Token | Failed:
    top_count, token_score = sequence.sampling.top_logprobs, None
    if token_id is None or (top_count is not None and (token_score := score(logits, token_id, top_count)) is None):
        return Failed(sequence.attempt, _NOT_FINITE)
    return Token(sequence.attempt, len(sequence.token_ids), token_id, sequence.choice, token_score)
