"""Drafts with the checkpoint's own MTP head: a draft model that takes a hidden state with each token.

For a token of the log that is the model's state at the position before, and for a drafted one the head's own. So a
shadow cannot be made from the log alone. It begins at the first token for which this node has the state, which after a
handoff or a failover is the first that came here. What went before still reaches the head through those states.
"""

import numpy as np
from numpy.typing import NDArray

from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult
from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.draft_model import DraftModel, Shadow
from model_engine.speculation.hidden_states import HiddenStates
from model_engine.speculation.speculator import Drafter


class MtpDrafter(DraftModel):
    _keeps_accepted_drafts = False  # they are computed again, from the model's states

    def __init__(self, engine: Engine, hidden_states: HiddenStates, lookup: Drafter | None) -> None:
        super().__init__(engine, engine.vocab_size, lookup)
        self._hidden_states = hidden_states

    def _first_position(self, sequence: Sequence) -> int | None:
        known = self._hidden_states.positions(sequence)
        return known.start + 1 if known and known.stop + 1 == len(sequence.token_ids) else None

    def _compute(self, shadows: list[Shadow], chunks: list[ScheduledChunk]) -> list[StepResult]:
        runner, states = self._engine.runner, list[NDArray[np.float32] | None]()
        for shadow, chunk in zip(shadows, chunks, strict=True):
            before, count = shadow.sequence.offset + chunk.start - 1, chunk.stop - chunk.start
            states += [shadow.hidden_state] if shadow.bins else self._hidden_states.rows(shadow.target, before, count)
        results = runner.run(chunks, np.array(states))
        for shadow, (_, (state,)) in zip(shadows, runner.hidden_states(chunks, 1), strict=True):
            shadow.hidden_state = state
        return results
