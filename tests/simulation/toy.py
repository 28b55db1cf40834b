"""A model whose state is a running hash, in pages and perhaps in a slot or a sliding window. One wrong cell changes the
next token."""

from array import array
from collections import defaultdict
from itertools import product

import numpy as np

from baton_common.protocol.messages import AttemptFailed, Logprobs, PromptLogprobs, SampledToken
from model_engine.cache.kv_pool import FrozenSlotState
from model_engine.cache.state import LayerCacheSpec
from model_engine.speculation.speculator import DraftToken

STOP, NOT_FINITE, VOCAB_SIZE = 0, 30, 31


def absorb(state, token_id, version):
    return (state * 31_337 + token_id + 1 + version) % 4_294_967_291


def next_token(states, choice):
    return (sum(states) + 7 * choice * (len(states) % 3)) % 29  # choices agree at some positions, and so share a prefix


def true_answer(prompt, choice, max_length, version=0):
    log, states = list(prompt), []
    while len(log) < max_length and (len(log) == len(prompt) or log[-1] != STOP):
        for token_id in log[len(states) :]:
            states.append(absorb(states[-1] if states else 0, token_id, version))
        log.append(next_token(states, choice))
    return log[len(prompt) :]


class Toy:
    """Stands in for the pool, the runner and a drafter."""

    def __init__(self, blocks, version=0):
        self._version = version  # of the weights
        self._recurrent = blocks.recurrent
        self.stores = [LayerCacheSpec(kind, kind, (1,), "uint32") for kind in ("pages", "slot")[: 1 + blocks.recurrent]]
        self.page_size = blocks.page_size
        self._window = blocks.window and blocks.window.window
        self.stores += [LayerCacheSpec("sliding", "pages", (1,), "uint32", window=self._window)] * bool(self._window)
        self._paged = [spec for spec in self.stores if spec.kind == "pages"]
        self._cells, self._slots = defaultdict(int), [0] * blocks.slots.total
        blocks.copy = self.copy

    def launch(self, chunks):
        """As a first stage would, which is ahead of the step that is being finished."""
        for chunk in chunks:
            self._compute(chunk, chunk.token_ids)

    def run_ahead(self, latest, chunks, on_progress):
        for chunk in chunks:
            states = self._states(self._paged[0], chunk.table, range(chunk.start))
            self._compute(chunk, [next_token(states, chunk.sequence.choice)])

    def draft(self, rooms, step):
        """Every fifth token is wrong."""
        drafts = {}
        for each, room in rooms.items():
            length = len(each.token_ids)
            answer = enumerate(true_answer(each.token_ids, each.choice, length + min(room, 4), self._version), length)
            drafts[each] = [DraftToken(token_id + (position % 5 == 0), 0.9) for position, token_id in answer]
        return drafts

    def execute(self, on_progress):
        pass

    def sample(self, chunks, aborted, on_progress):
        results, chunks = [], [chunk for chunk in chunks if chunk.sequence not in aborted]
        for chunk in chunks:
            if logprob_positions := chunk.logprob_positions:
                assert logprob_positions.start > chunk.start, "a logprob needs the row before it"
                results.append(
                    PromptLogprobs(
                        chunk.sequence.attempt,
                        logprob_positions.start,
                        tuple(Logprobs(at, ()) for at in logprob_positions),
                    )
                )
        for chunk in chunks:
            for sequence in chunk.sampling_sequences:
                for position, drafted in enumerate((*chunk.draft, None), chunk.stop):
                    token_id = next_token(self._states(self._paged[0], chunk.table, range(position)), sequence.choice)
                    if NOT_FINITE in sequence.token_ids:
                        results.append(AttemptFailed(sequence.attempt, "not finite"))
                        break
                    results.append(SampledToken(sequence.attempt, position, token_id, sequence.choice))
                    if token_id == STOP or token_id != drafted:
                        break
        return results

    def read_positions(self, state, table, positions, into):
        into.cast("I")[:] = array("I", self._states(state[0], table, positions))

    def write_positions(self, state, table, positions, data):
        for position, value in zip(positions, data.cast("I"), strict=True):
            self._cells[self._cell(state[0], table, position)] = value

    def read_slot(self, table):
        return FrozenSlotState({self.stores[-1]: np.array([self._slots[table.slot]])})

    def write_slot(self, state, table, data):
        (self._slots[table.slot],) = data.cast("I")

    def copy(self, source, target, positions):
        for spec, position in product(self._paged, positions):
            self._cells[self._cell(spec, target, position)] = self._cells[self._cell(spec, source, position)]
        self._slots[target.slot] = self._slots[source.slot]

    def _compute(self, chunk, token_ids):
        state = self._state_before(chunk) if chunk.start else 0
        seen = range(max(0, chunk.start + 1 - self._window), chunk.start) if self._window else ()
        state += self._states(self._paged[-1], chunk.table, seen) != self._states(self._paged[0], chunk.table, seen)
        for position, token_id in enumerate(token_ids, chunk.start):
            state = absorb(state, token_id, self._version)
            for spec in self._paged:
                self._cells[self._cell(spec, chunk.table, position)] = state
        self._slots[chunk.table.slot] = state

    def _state_before(self, chunk):
        if self._recurrent:
            return self._slots[chunk.table.slot]
        return self._cells[self._cell(self._paged[0], chunk.table, chunk.start - 1)]

    def _states(self, spec, table, positions):
        return [self._cells[self._cell(spec, table, position)] for position in positions]

    def _cell(self, spec, table, position):
        page = (table.window_pages if spec.window else table.pages)[position // self.page_size]
        return spec.name, page * self.page_size + position % self.page_size
