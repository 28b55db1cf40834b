"""A scheduler's steps, run by a model that only remembers."""

from common.messages import Attempt, Choice, Continue, Token
from common.sampling import Sampling
from model_engine.sequence import Sequence
from model_engine.step import work_of


def sequence(number, prompt_tokens, new_tokens, answers=((),), begins=(), now=0.0, **options):
    prompt = (*begins, *(1000 * number + position + 1 for position in range(len(begins), prompt_tokens)))
    choices = tuple(Choice(choice, tuple(answer)) for choice, answer in enumerate(answers))
    order = Continue(Attempt("m", number, 0), prompt, len(prompt) + new_tokens, Sampling(), choices, **options)
    return Sequence.of(order, now=now)


def next_token(token_ids, choice):
    return hash((choice, *token_ids)) % 29


class ToyModel:
    """Its KV is the token itself, and its slot the tokens so far. A wrong page or slot changes what it samples."""

    def __init__(self, scheduler, speed=None):
        self.scheduler, self.speed, self.now = scheduler, speed, 0.0
        self.memory, self.slots = {}, {}
        scheduler.space.copy = self.copy

    def step(self):
        plan, tokens = self.scheduler.plan(self.now, self.speed), []
        for span in plan:
            new = span.sequence.token_ids[span.start : span.stop]
            self.memory |= {self.cell(span.table, at): token_id for at, token_id in enumerate(new, span.start)}
            self.slots[span.table.slot] = (self.slots.get(span.table.slot, []) if span.start else []) + new
        for span in plan:
            stored = [self.memory[self.cell(span.table, position)] for position in range(span.stop)]
            assert stored == span.sequence.token_ids[: span.stop]
            assert stored == self.slots[span.table.slot] or not self.scheduler.space.slotted
            tokens += [Token(s.attempt, span.stop, next_token(stored, s.choice), s.choice) for s in span.drawers]
        self.scheduler.commit(plan, tokens)
        self.now += self.speed.seconds(work_of(plan)) if self.speed else 0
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
        self.slots[target.slot] = self.slots.get(source.slot, [])

    def cell(self, table, position):
        index, offset = divmod(position, self.scheduler.space.page_size)
        return table.pages[index], offset
