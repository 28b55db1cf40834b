"""A scheduler's steps, run by a model that only remembers."""

from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand, SampledToken
from baton_common.protocol.sampling_params import SamplingParams
from model_engine.scheduling.scheduled_chunk import work_of
from model_engine.scheduling.sequence import Sequence


def sequence(number, prompt_tokens, new_tokens, answers=((),), begins=(), now=0.0, **options):
    prompt = (*begins, *(1000 * number + position + 1 for position in range(len(begins), prompt_tokens)))
    choices = tuple(ChoiceTokens(choice, tuple(answer)) for choice, answer in enumerate(answers))
    order = GenerateCommand(
        Attempt("m", number, 0), prompt, len(prompt) + new_tokens, SamplingParams(), choices, **options
    )
    return Sequence.of(order, now=now)


def next_token(token_ids, choice):
    return hash((choice, *token_ids)) % 29


class ToyModel:
    """Its KV is the token itself, and its slot the tokens so far. A wrong page or slot changes what it samples."""

    def __init__(self, scheduler, costs=None):
        self.scheduler, self.costs, self.now = scheduler, costs, 0.0
        self.memory, self.window, self.slots = {}, {}, {}
        scheduler.blocks.copy = self.copy

    def step(self):
        plan, tokens = self.scheduler.schedule(self.now, self.costs), []
        for chunk in plan:
            new = chunk.sequence.token_ids[chunk.start : chunk.stop]
            self.memory |= {self.cell(chunk.table, at): token_id for at, token_id in enumerate(new, chunk.start)}
            if chunk.table.window:
                self.window |= {
                    self.window_cell(chunk.table, at): (chunk.sequence.token_ids[0], at, token_id)
                    for at, token_id in enumerate(new, chunk.start)
                }
            self.slots[chunk.table.slot] = (self.slots.get(chunk.table.slot, []) if chunk.start else []) + new
        for chunk in plan:
            stored = [self.memory[self.cell(chunk.table, position)] for position in range(chunk.stop)]
            assert stored == chunk.sequence.token_ids[: chunk.stop]
            assert stored == self.slots[chunk.table.slot] or not self.scheduler.blocks.recurrent
            if pool := self.scheduler.blocks.window:
                for at in range(max(0, chunk.start + 1 - pool.window), chunk.stop):
                    assert self.window[self.window_cell(chunk.table, at)] == (stored[0], at, stored[at])
            tokens += [
                SampledToken(s.attempt, chunk.stop, next_token(stored, s.choice), s.choice)
                for s in chunk.sampling_sequences
            ]
        self.scheduler.commit(plan, tokens)
        self.now += self.costs.seconds(work_of(plan)) if self.costs else 0
        return plan, tokens

    def run(self, *sequences):
        """Until nothing is left. Returns how many tokens were computed."""
        before = self.scheduler.tokens_computed
        for each in sequences:
            self.scheduler.add(each)
        while self.step()[0]:
            pass
        return self.scheduler.tokens_computed - before

    def copy(self, source, target, positions):
        self.memory |= {self.cell(target, at): self.memory[self.cell(source, at)] for at in positions}
        for at in positions if source.window else ():
            self.window[self.window_cell(target, at)] = self.window.get(self.window_cell(source, at))
        self.slots[target.slot] = self.slots.get(source.slot, [])

    def cell(self, table, position):
        index, offset = divmod(position, self.scheduler.blocks.page_size)
        return table.pages[index], offset

    def window_cell(self, table, position):
        index, offset = divmod(position, self.scheduler.blocks.page_size)
        assert position >= table.window.start
        return table.window_pages[index], offset
