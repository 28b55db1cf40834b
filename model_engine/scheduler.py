"""Which tokens each step computes.

There are no phases. A sequence has some tokens whose state is not in the cache yet: one, while it
writes an answer; many, while its prompt is read or after a pre-emption. Every step takes the single
tokens, and shares `chunk_tokens` among the longer remainders, oldest first. A sequence that catches up
with its log samples a token.

When a running sequence needs a page and none is free, the scheduler first asks `reclaim` for one, and
then pre-empts the youngest sequence, which loses its pages and is computed again later. The oldest is
the last to go, so it always gets on.
"""

from collections import deque
from collections.abc import Callable
from itertools import takewhile

from common.choices import awaited_width
from common.messages import Attempt, Failed, PromptScores, Token
from model_engine.cache.block_table import BlockTable, CacheSpace
from model_engine.sequence import Sequence
from model_engine.step import Result, Span


class Scheduler:
    def __init__(self, space: CacheSpace, chunk_tokens: int) -> None:
        self.space = space
        self.chunk_tokens = chunk_tokens
        # Frees something that matters less than a running sequence, and says whether there was anything.
        self.reclaim: Callable[[], bool] = lambda: False
        self.sequences: dict[Attempt, dict[int, Sequence]] = {}  # by choice; followers are only here
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.tokens_computed = 0
        self.preemptions = 0

    @property
    def spare_pages(self) -> int:
        """What newcomers may take: each running sequence, and each follower of one, keeps a page to grow into."""
        return max(0, self.space.pages.free - sum(sequence.width for sequence in self.running))

    @property
    def spare_slots(self) -> int:
        return max(0, self.space.slots.free - sum(sequence.width - 1 for sequence in self.running))

    @property
    def backlog_tokens(self) -> int:
        """The tokens that running sequences still need computed in chunks."""
        return sum(sequence.uncomputed for sequence in self.running if sequence.uncomputed > 1)

    def allocate(self, tokens: int, width: int = 1) -> BlockTable | None:
        """Room for a newcomer, if there is some and nobody is waiting for it."""
        return None if self.waiting else self._allocate_spare(tokens, width)

    def add(self, sequence: Sequence) -> None:
        """A sequence that brings its own table runs at once. Any other waits, and streams ahead of new prompts."""
        assert sequence.uncomputed > 0
        assert sequence.max_length - 1 <= self.space.capacity_tokens
        choices = self.sequences.setdefault(sequence.attempt, {})
        for member in (sequence, *sequence.followers):
            assert member.choice not in choices
            choices[member.choice] = member
        if sequence.table is not None:
            self.running.append(sequence)
        elif sequence.under_way:
            self.waiting.insert(sum(1 for _ in takewhile(lambda other: other.under_way, self.waiting)), sequence)
        else:
            self.waiting.append(sequence)
        self._branch(sequence)

    def remove(self, attempt: Attempt) -> None:
        for sequence in list(self.sequences.get(attempt, {}).values()):
            if sequence.table is None and sequence in self.waiting:
                self.waiting.remove(sequence)
            self._retire(sequence)

    def plan(self) -> list[Span]:
        self._grow_running()
        self._admit_waiting()
        spans = []
        budget = self.chunk_tokens
        for sequence in self.running:
            count = sequence.goal - sequence.computed
            if count > 1:
                count = min(count, budget)
                budget -= count
            if count:
                assert sequence.table is not None
                spans.append(Span(sequence, sequence.table, sequence.computed, sequence.computed + count))
        return spans

    def commit(self, plan: list[Span], results: list[Result]) -> None:
        failed = set()
        for result in results:
            match result:
                case Token():
                    self.sequences[result.attempt][result.choice].token_ids.append(result.token_id)
                case PromptScores():
                    for sequence in self.sequences[result.attempt].values():
                        sequence.unscored = sequence.unscored[len(result.scores) :]
                case Failed():
                    failed.add(result.attempt)
        for span in plan:
            span.sequence.computed = span.stop
            self.tokens_computed += span.stop - span.start
        for attempt in failed:
            self.remove(attempt)
        for sequence in [span.sequence for span in plan if span.sequence.attempt not in failed]:
            self._branch(sequence)
            if sequence.ended and not sequence.unscored and not sequence.followers:
                self._retire(sequence)

    def _branch(self, leader: Sequence) -> None:
        """At the stem's end. Followers for whom there is no room wait, and compute it again together."""
        if not leader.followers or leader.table is None or leader.computed < leader.stem_tokens:
            return
        left_over = []
        for follower in leader.followers:
            if follower.ended:
                self._retire(follower)
            elif table := leader.table.branch(leader.computed, len(follower.token_ids)):
                follower.table, follower.computed, follower.started = table, leader.computed, leader.started
                self.running.append(follower)
            else:
                left_over.append(follower)
        leader.followers = []
        if left_over:
            left_over[0].followers = left_over[1:]
            self.waiting.appendleft(left_over[0])

    def _retire(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt][sequence.choice]
        if not self.sequences[sequence.attempt]:
            del self.sequences[sequence.attempt]
        if sequence.table is not None:
            self.running.remove(sequence)
            sequence.table.release()
            sequence.table = None

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            while sequence.table is not None and not sequence.table.grow(len(sequence.token_ids)):
                if not self.reclaim():
                    self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        assert sequence.table is not None
        sequence.table.release()
        sequence.table, sequence.computed = None, 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """A sequence gets pages for its whole log at once, and only when this step has tokens left for it."""
        while self.waiting and self.backlog_tokens < self.chunk_tokens:
            sequence = self.waiting[0]
            sequence.table = self._allocate_spare(len(sequence.token_ids), sequence.width)
            if sequence.table is None:
                break
            self.running.append(self.waiting.popleft())

    def _allocate_spare(self, tokens: int, width: int) -> BlockTable | None:
        """An empty pool takes any newcomer, even one that leaves no pages for its followers."""
        width = awaited_width(width, self.space.slots.total)
        fits = self.space.pages_for(tokens) + width - 1 <= self.spare_pages and width <= self.spare_slots
        return self.space.allocate(tokens) if fits or not self.space.slots.held else None
