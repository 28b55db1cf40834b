"""Runs a scheduled batch through the model, and turns the logits into tokens and logprobs."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import AttemptFailed, PromptLogprobs
from model_engine.backends.batch import Batch
from model_engine.backends.interface import Tensor
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.pipeline_stage import PipelineStage
from model_engine.execution.step_sampling import NOT_FINITE, SampledRow, StepSampling
from model_engine.parallel.followers import FollowerRanks
from model_engine.scheduling.encoder_cache import EncoderCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult
from model_engine.scheduling.sequence import Sequence

_LOGPROB_ROWS = 64  # prompt rows whose logits are computed at a time, since each has the size of the vocabulary
_OnProgress = Callable[[], None]
_Rows = NDArray[np.float32]


class ModelRunner:
    """Drives a batch on the leader rank: `launch`, `execute`, `sample`. It writes KV, but changes no sequence."""

    def __init__(self, stage: PipelineStage, followers: FollowerRanks, encoder_cache: EncoderCache) -> None:
        self.stage = stage
        self._backend = stage.backend
        self._followers = followers
        self._encoder_cache = encoder_cache
        self._launched = deque[Batch]()
        self._sampling = deque[StepSampling]()  # that `run_ahead` has started

    def run(self, chunks: list[ScheduledChunk], hidden_states: _Rows | None = None) -> list[StepResult]:
        """Runs one batch from start to end, outside the engine's step."""
        self.launch(chunks, hidden_states)
        self.execute(lambda: None)
        return self.sample(chunks, (), lambda: None)

    def launch(self, chunks: list[ScheduledChunk], hidden_states: _Rows | None = None) -> None:
        """Embeds the batch, with encoder outputs in place of its placeholders, and sends it to the first stage.

        An MTP head takes `hidden_states` too.
        """
        with self.stage.working():
            self._followers.launch(chunks)
            self._launched.append(batch := Batch.of(chunks, self.stage.pool))
            x = self.stage.embed(batch)
            if hidden_states is not None:
                x[:, : hidden_states.shape[1]] = self._backend.from_numpy(hidden_states)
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

    def run_ahead(self, latest: list[ScheduledChunk], chunks: list[ScheduledChunk], on_progress: _OnProgress) -> None:
        """Executes the batch after the latest, on the tokens that the device samples for that. It waits for neither."""
        with self.stage.working():
            if not self._sampling:
                self._sampling += filter(None, [self._start_sampling(latest, (), on_progress)])
            token_ids = self._sampling[0].token_ids_of([chunk.sequence for chunk in chunks])
            batch = Batch.of(chunks, self.stage.pool)
            self.stage.feed(self.stage.embed(replace(batch, token_ids=token_ids)))
            self.stage.compute(batch, on_progress)
            self._sampling += filter(None, [self._start_sampling(chunks, (), on_progress)])

    def sample(
        self, chunks: list[ScheduledChunk], aborted: Container[Sequence], on_progress: _OnProgress
    ) -> list[StepResult]:
        """Computes the logits that the batch just executed needs, and from them its tokens and prompt logprobs.

        It returns only once the device has finished the batch.
        """
        results: list[StepResult] = []
        with self.stage.working():
            for chunk, rows in _rows_of(chunks, aborted):
                results += self._prompt_logprobs(chunk, rows.start, on_progress)
            sampling = (
                self._sampling.popleft() if self._sampling else self._start_sampling(chunks, aborted, on_progress)
            )
            if sampling:
                results += sampling.results(aborted)
            else:
                self._backend.synchronize()
        return results

    def hidden_states(self, chunks: list[ScheduledChunk], most: int) -> Iterator[tuple[ScheduledChunk, _Rows]]:
        """For each chunk of the latest batch whose sequence goes on, those of its last valid positions."""
        ended = {chunk.sequence for chunk in chunks if chunk.sequence.table is None}
        if wanted := [
            (chunk, rows[: chunk.valid_stop - chunk.start][-most:]) for chunk, rows in _rows_of(chunks, ended)
        ]:
            with self.stage.working():
                states = self._backend.to_numpy(self.stage.hidden_states([row for _, rows in wanted for row in rows]))
            for chunk, rows in wanted:
                yield chunk, states[: len(rows)].copy()
                states = states[len(rows) :]

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        self._followers.copy(source, target, positions)
        self.stage.pool.copy(source, target, positions)

    def _start_sampling(
        self, chunks: list[ScheduledChunk], aborted: Container[Sequence], on_progress: _OnProgress
    ) -> StepSampling | None:
        firsts, sampled_rows = list[SampledRow](), list[int]()
        for chunk, rows in _rows_of(chunks, aborted):
            if sequences := chunk.sampling_sequences:
                firsts += [SampledRow(sequence, chunk, len(sampled_rows)) for sequence in sequences]
                sampled_rows += rows[-1 - len(chunk.draft) :]
        if not firsts:
            return None
        return StepSampling(self._backend, self._logits(sampled_rows, on_progress), firsts, on_progress)

    def _prompt_logprobs(
        self, chunk: ScheduledChunk, first_row: int, on_progress: _OnProgress
    ) -> Iterator[PromptLogprobs | AttemptFailed]:
        sequence, positions = chunk.sequence, chunk.logprob_positions
        for start in positions[::_LOGPROB_ROWS]:
            token_ids = sequence.token_ids[start : min(start + _LOGPROB_ROWS, positions.stop)]
            row = first_row + start - 1 - chunk.start
            logits = self._logits(range(row, row + len(token_ids)), on_progress)
            top_counts = dict.fromkeys(range(len(token_ids)), sequence.sampling.top_logprobs or 0)
            if None in (entries := self._backend.logprobs(logits, token_ids, top_counts)):
                yield AttemptFailed(sequence.attempt, NOT_FINITE)
                return
            yield PromptLogprobs(sequence.attempt, start, tuple(filter(None, entries)))

    def _logits(self, rows: Iterable[int], on_progress: _OnProgress) -> Tensor:
        self._followers.request_logits(rows := list(rows))
        return self.stage.logits(rows, on_progress)


def _rows_of(chunks: list[ScheduledChunk], aborted: Container[Sequence]) -> Iterator[tuple[ScheduledChunk, range]]:
    """The chunks that are still wanted, each with its rows in the batch."""
    rows = range(0)
    for chunk in chunks:
        rows = range(rows.stop, rows.stop + chunk.draft_stop - chunk.start)
        if chunk.sequence not in aborted:
            yield chunk, rows
