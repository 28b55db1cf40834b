"""Drafts with a small model that has the same vocabulary.

Each sequence that is drafted for has a *shadow* in the draft model's own KV pool. A shadow is made from the token log
when it is first worth having, so a handoff, a preemption or a failover need know nothing of it. Rewinding one only
lowers its count of computed positions, unless it has recurrent state: that is rolled back to the log's last token.

The draft model samples with the sequence's own parameters and seed, and so with the very noise that the large model
will use (see `sampling.sampler`). Where the two think alike, they then pick the same token, however unlikely it is.

Drafting takes time, so each further token is drafted only if it is expected to raise the step's tokens a second. The
expectation comes from how sure the draft model is, and from how often it has been right when it was that sure.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import ChoiceTokens, GenerateCommand, SampledToken
from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult, work_of
from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.speculator import Drafter, DraftToken, StepYield

# The draft model's own probability of a token falls into one of these bins, each with a prior chance of acceptance.
_BIN_BOUNDS = 0.15, 0.3, 0.5, 0.75
_FIRST_CHANCES, _FIRST_MEAN_CHANCE = (0.3, 0.4, 0.55, 0.7, 0.92), 0.6
_LEARNING_RATE = 0.05
_FORGETTING_RATE = 0.01  # for each token without a draft, so that a sequence which has backed off tries again
_HORIZON_TOKENS = 128  # the most that a stream is trusted to go on for, when a shadow must repay its prefill
_SURE_LOOKUP = 0.7  # an n-gram draft with this chance is taken instead, since it costs nothing


@dataclass(eq=False)
class Shadow:
    target: Sequence
    sequence: Sequence  # in the draft model's pool: the log's tokens from its offset on, and then those drafted
    known: int = 0  # how many of them are the log's
    published: int = 0
    bins: list[int] = field(default_factory=list)  # of the drafted tokens
    chances: list[float] = field(default_factory=lambda: list(_FIRST_CHANCES))
    mean_chance: float = _FIRST_MEAN_CHANCE
    hidden_state: NDArray[np.float32] | None = None  # an MTP head's, at the last position that it has computed

    @property
    def new_tokens(self) -> list[int]:
        return self.target.token_ids[self.sequence.offset + self.known :]

    def follow(self) -> int:
        """Learns from the log's new tokens, puts them in place of those drafted, and returns how many were right."""
        own, new, accepted = self.sequence, self.new_tokens, 0
        for number, drafted, token_id in zip(self.bins, own.token_ids[self.known :], new, strict=False):
            self.chances[number] += _LEARNING_RATE * ((drafted == token_id) - self.chances[number])
            self.mean_chance += _LEARNING_RATE * ((drafted == token_id) - self.mean_chance)
            if drafted != token_id:
                break
            accepted += 1
        if not self.bins:
            self.mean_chance += min(1, _FORGETTING_RATE * len(new)) * (_FIRST_MEAN_CHANCE - self.mean_chance)
        own.token_ids[self.known :] = new
        self.known, self.bins = len(own.token_ids), []
        return accepted

    def add(self, token: SampledToken, chance_so_far: float) -> DraftToken:
        assert token.logprobs is not None
        self.sequence.token_ids.append(token.token_id)
        self.bins.append(bisect(_BIN_BOUNDS, math.exp(token.logprobs.logprob)))
        return DraftToken(token.token_id, chance_so_far * self.chances[self.bins[-1]])


class DraftModel:
    _keeps_accepted_drafts = True

    def __init__(self, engine: Engine, target_vocab_size: int, lookup: Drafter | None) -> None:
        self._engine, self._lookup, (self.shard,) = engine, lookup, engine.shards
        self._blocks, self._cache = engine.scheduler.blocks, engine.scheduler.prefix_cache
        self._chunk_tokens = engine.scheduler.chunk_budget.max_chunk_tokens
        self._max_tokens = min(engine.max_tokens, engine.scheduler.short_context or engine.max_tokens)
        self._vocab_size = min(engine.vocab_size, target_vocab_size)  # each may be padded beyond the tokenizer's
        self._shadows: dict[Sequence, Shadow] = {}

    def draft(self, rooms: Mapping[Sequence, int], step: StepYield) -> Mapping[Sequence, Iterable[DraftToken]]:
        began_at = perf_counter()
        for ended in [each for each in self._shadows if each.table is None]:
            self._release(self._shadows.pop(ended).sequence)
        drafts, sure = dict[Sequence, Iterable[DraftToken]](), set()
        for sequence, draft in (self._lookup.draft(rooms, step) if self._lookup else {}).items():
            if first := list(islice(rest := iter(draft), 1)):
                drafts[sequence] = chain(first, rest)
                if first[0].chance >= _SURE_LOOKUP:
                    sure.add(sequence)
        plan = replace(step)  # as if every drafted token were verified
        wanted = [each for each in rooms if each not in sure]
        drafts |= self._draft_in_rounds(self._caught_up(wanted, plan), rooms, plan)
        step.add(0, perf_counter() - began_at)
        return drafts

    def _caught_up(self, sequences: list[Sequence], plan: StepYield) -> list[Shadow]:
        """Returns those of their shadows that can draft now. One that is far behind gets a chunk of its prefill."""
        costs, token_s = self._engine.step_times.costs, plan.step_s / plan.tokens
        ready, behind = list[Shadow](), list[Shadow]()
        for sequence in sequences:
            if (shadow := self._shadow_of(sequence)) is None:
                continue
            own, length = shadow.sequence, len(sequence.token_ids)
            saved_s = shadow.mean_chance * token_s - plan.row_s(sequence) - costs.step_s / len(sequences)
            steps = min(_HORIZON_TOKENS, sequence.max_length - length) / (1 + shadow.mean_chance)
            if steps * saved_s > costs.tokens_s(self._cache.cached_tokens(own), shadow.known) and self._make_room(own):
                (ready if own.uncomputed <= self._chunk_tokens // len(sequences) + 1 else behind).append(shadow)
        for shadow in behind[:1]:
            own, until = shadow.sequence, perf_counter() + min(plan.step_s, plan.limit_s - plan.step_s)
            while own.uncomputed > 1 and self._make_room(own):
                plan.add(0, self._run({shadow: min(self._chunk_tokens, own.uncomputed - 1)})[1])
                if perf_counter() + costs.tokens_s(own.computed, own.computed + self._chunk_tokens) > until:
                    break
        return ready

    def _draft_in_rounds(
        self, shadows: list[Shadow], rooms: Mapping[Sequence, int], plan: StepYield
    ) -> dict[Sequence, list[DraftToken]]:
        """Each round is one step of the draft model, and adds a token to the drafts that are still likely."""
        drafts, chances = dict[Sequence, list[DraftToken]](), dict.fromkeys(shadows, 1.0)
        while True:
            costs = self._engine.step_times.costs
            hopes = {each: chance * each.mean_chance for each, chance in chances.items()}
            times_s = {
                each: plan.row_s(each.target) + costs.decode_s(1, len(each.target.token_ids)) for each in chances
            }
            going = [each for each in chances if plan.gains_from(hopes[each], times_s[each]) and self._may_go_on(each)]
            round_s = costs.step_s + sum(times_s[each] for each in going)
            if not plan.gains_from(sum(hopes[each] for each in going), round_s):
                return drafts
            tokens, spent_s = self._run({shadow: shadow.sequence.uncomputed for shadow in going})
            plan.add(0, spent_s)
            before, chances = chances, {}
            for shadow, token in zip(going, tokens, strict=True):
                if token and token.token_id < self._vocab_size:
                    sequence = shadow.target
                    drafts.setdefault(sequence, []).append(drafted := shadow.add(token, before[shadow]))
                    plan.add(drafted.chance, plan.row_s(sequence))
                    if len(drafts[sequence]) < rooms[sequence] and token.token_id not in sequence.stop_ids:
                        chances[shadow] = drafted.chance

    def _run(self, tokens: Mapping[Shadow, int]) -> tuple[list[SampledToken | None], float]:
        """Computes that many tokens of each shadow. Returns what those at their ends sampled, and the time it took."""
        began_at = perf_counter()
        chunks = [ScheduledChunk.next_of(shadow.sequence, count) for shadow, count in tokens.items()]
        results = self._compute(list(tokens), chunks)
        for shadow, chunk in zip(tokens, chunks, strict=True):
            shadow.sequence.computed = chunk.stop
            if not shadow.bins:  # so all that is computed is the log's
                self._cache.publish(shadow.sequence, since=shadow.published)
                shadow.published = chunk.stop
                if chunk.table.window:
                    chunk.table.window.slide(chunk.stop - 1)
        self._engine.step_times.record(work_of(chunks), spent_s := perf_counter() - began_at)
        return [each if isinstance(each, SampledToken) else None for each in results], spent_s

    def _compute(self, shadows: list[Shadow], chunks: list[ScheduledChunk]) -> list[StepResult]:
        return self._engine.runner.run(chunks)

    def _first_position(self, sequence: Sequence) -> int | None:
        """The earliest of the sequence's positions that can be computed now, if any."""
        return 0

    def _shadow_of(self, sequence: Sequence) -> Shadow | None:
        """Returns it with the log's tokens, unless the draft model cannot take those."""
        if (first := self._first_position(sequence)) is None:
            return None
        if sequence not in self._shadows:
            sampling, choice = replace(sequence.sampling, top_logprobs=0, grammar=None), ChoiceTokens(sequence.choice)
            request = GenerateCommand(
                sequence.attempt, (), self._max_tokens, sampling, choices=(choice,), cache_salt=sequence.cache_salt
            )
            self._shadows[sequence] = Shadow(sequence, replace(Sequence.of(request), logits_processor=None))
        shadow, own = self._shadows[sequence], self._shadows[sequence].sequence
        if own.offset + min(own.computed, shadow.known) < first:
            self._release(own)
            own.offset, own.token_ids, shadow.known, shadow.bins = first, [], 0, []
        has_foreign_token = max(shadow.new_tokens, default=0) >= self._vocab_size
        if has_foreign_token or len(sequence.token_ids) - own.offset >= self._max_tokens:
            self._release(own)
            return None
        known, accepted = shadow.known, shadow.follow()
        self._rewind(own, known, min(known + accepted * self._keeps_accepted_drafts, shadow.known - 1))
        return shadow

    def _rewind(self, own: Sequence, drafted_from: int, valid: int) -> None:
        if own.table and self._blocks.recurrent:
            if drafted_from <= valid < own.computed:
                own.table.roll_back()
                own.computed = drafted_from
            own.table.drop_backup()
            if valid < own.computed:
                self._release(own)
        own.computed = min(own.computed, valid)

    def _may_go_on(self, shadow: Shadow) -> bool:
        if not self._make_room(own := shadow.sequence):
            return False
        assert own.table is not None
        return not (self._blocks.recurrent and shadow.bins) or own.table.back_up()

    def _make_room(self, own: Sequence) -> bool:
        if (length := len(own.token_ids)) >= self._max_tokens:
            return False
        if own.table is None:
            hit = self._cache.find(own)
            own.table = self._blocks.allocate(length, hit.pages, hit.window)
            if own.table is not None:
                self._cache.skip(own, hit)
        return own.table is not None and own.table.grow(length)

    def _release(self, own: Sequence) -> None:
        if own.table is not None:
            own.table.release()
        own.table, own.computed = None, 0
