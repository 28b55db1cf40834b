"""Which tokens each step computes.

There are no phases. A sequence has some tokens whose state is not in the cache yet: one, while it writes an answer;
many, while its prompt is read or after a pre-emption. Every step takes the single tokens, and shares a chunk among the
longer remainders in the order that `triage` gives. The chunk is as large as the streams can bear. A sequence that
catches up with its log samples a token.

When a running sequence needs a page and none is available, the scheduler first asks `reclaim` for one, and then
pre-empts the youngest sequence of the lowest priority, which lets go of its pages and waits for new ones. The oldest
of the highest is the last to go, so it always gets on.
"""

from collections.abc import Callable, Container, Iterator
from itertools import chain
from operator import attrgetter

from common.choices import awaited_width
from common.latency import OVERDUE_TURN
from common.messages import Attempt, Failed, PromptScores, Token
from common.speed import Pace, Speed
from model_engine.cache.block_table import BlockTable, CacheSpace
from model_engine.reuse import Reuse
from model_engine.sequence import Sequence
from model_engine.step import Result, Span
from model_engine.triage import Triage

_STEPS_AHEAD = 2  # a sequence gets its pages a step early, so that its gates can open meanwhile


class Scheduler:
    def __init__(self, space: CacheSpace, chunk_tokens: int) -> None:
        self.space = space
        self.reuse = Reuse(space)
        self.window_tokens = _STEPS_AHEAD * chunk_tokens
        self.pace = Pace(Speed(), chunk_tokens)  # of the last plan
        # Frees something that matters less than a running sequence, and says whether there was anything.
        self.reclaim: Callable[[], bool] = lambda: False
        self.sequences: dict[Attempt, dict[int, Sequence]] = {}  # by choice; followers are only here
        self.running: list[Sequence] = []
        self.waiting = Triage(self._reading_s)
        self.crowded = False  # a sequence waits for room, so no newcomer may take any
        self.tokens_computed = 0
        self.preemptions = 0
        self._steps = 0

    @property
    def spare_pages(self) -> int:
        """What newcomers may take: each running sequence, and each follower of one, keeps a page to grow into."""
        return max(0, self.space.pages.available - sum(sequence.width for sequence in self.running))

    @property
    def spare_slots(self) -> int:
        return max(0, self.space.slots.available - sum(sequence.width - 1 for sequence in self.running))

    def allocate(self, tokens: int, shared: list[int]) -> BlockTable | None:
        """Room for a newcomer, if there is some and nobody is waiting for it."""
        return None if self.crowded else self._allocate_spare(tokens, shared, 1)

    def add(self, sequence: Sequence) -> None:
        """A sequence that brings its own table runs at once, and any other waits."""
        assert sequence.computed < len(sequence.token_ids)
        assert sequence.max_length - 1 <= self.space.capacity_tokens
        choices = self.sequences.setdefault(sequence.attempt, {})
        for member in (sequence, *sequence.followers):
            assert member.choice not in choices
            choices[member.choice] = member
        if sequence.table is None:
            self.waiting.add(sequence)
        else:
            self.running.append(sequence)
            self._branch(sequence)

    def remove(self, attempt: Attempt) -> None:
        for sequence in list(self.sequences.get(attempt, {}).values()):
            self.waiting.discard(sequence)
            self._retire(sequence)

    def plan(self, now: float = 0.0, speed: Speed | None = None) -> list[Span]:
        self._grow_running()
        streams, readers = list[Sequence](), list[Sequence]()
        for sequence in self.running:
            if sequence.uncomputed > 1:
                self.reuse.catch_up(sequence)
            (streams if sequence.uncomputed == 1 and sequence.cleared else readers).append(sequence)
        self.pace = self._pace_beside([each for each in streams if each.resumes], speed or self.pace.speed)
        singles = [Span.next_of(each, 1) for each in streams if not each.in_flight]
        return [*singles, *self._chunks(self._admit_among(readers, now))]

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
            span.sequence.computed = span.reached
            self.tokens_computed += span.reached - span.start
            self.reuse.publish(span.sequence, since=span.start)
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
            self.waiting.add(left_over[0])

    def _retire(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt][sequence.choice]
        if not self.sequences[sequence.attempt]:
            del self.sequences[sequence.attempt]
        if sequence.table is not None:
            self._take_pages_from(sequence)

    def _take_pages_from(self, sequence: Sequence) -> None:
        assert sequence.table is not None
        self.running.remove(sequence)
        self.reuse.publish(sequence)
        sequence.table.release()
        sequence.table = None

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            while sequence.table is not None and not sequence.table.grow(len(sequence.token_ids)):
                if not self.reclaim():
                    self._preempt(max(reversed(self.running), key=attrgetter("priority")))

    def _preempt(self, sequence: Sequence) -> None:
        assert not sequence.in_flight
        self._take_pages_from(sequence)
        sequence.computed = 0
        self.waiting.add(sequence)
        self.preemptions += 1

    def _pace_beside(self, streams: list[Sequence], speed: Speed) -> Pace:
        streams_s = speed.streams_s(len(streams), sum(each.computed for each in streams))
        step_limit_s = min((each.limits.step_s for each in streams), default=0.0)
        return Pace(speed, self.pace.max_chunk_tokens, streams_s, step_limit_s)

    def _reading_s(self, sequence: Sequence) -> float:
        return self.pace.reading_s(self.reuse.cached_tokens(sequence), sequence.goal)

    def _admit_among(self, readers: list[Sequence], now: float) -> list[Sequence]:
        """Those that may be read, in order. A sequence gets pages for its whole log when its turn is near."""
        ranked, overdue = self.waiting.rank(readers, now), self.waiting.overdue(readers, now)
        self.crowded, self._steps, streams = False, self._steps + 1, len(self.running) - len(readers)
        if overdue is not None:
            if overdue.table is None:
                for sequence in (*self.waiting.resuming, overdue):  # nobody else gets pages until it has its own
                    self._admit(sequence, ahead=())
            ranked = chain([overdue] if self._steps % OVERDUE_TURN == 0 else [], ranked)
        turns, tokens_ahead = dict[Sequence, None](), 0
        for sequence in ranked:
            if tokens_ahead >= self.window_tokens or (self.crowded and len(turns) == len(self.running) - streams):
                break
            self._admit(sequence, ahead=turns)
            if sequence.table is not None and sequence not in turns:
                turns[sequence] = None
                tokens_ahead += sequence.goal - sequence.planned if sequence.cleared else 0
        for sequence in self.running[streams + len(readers) :]:
            self.waiting.discard(sequence)
        return [sequence for sequence in turns if sequence.cleared]

    def _admit(self, sequence: Sequence, ahead: Container[Sequence]) -> None:
        if sequence.table is not None or self.crowded or not all(gate.admits(ahead) for gate in sequence.gates):
            return
        hit = self.reuse.find(sequence)
        sequence.table = self._allocate_spare(len(sequence.token_ids), hit.pages, sequence.width)
        if sequence.table is None:
            self.crowded = True
            return
        self.reuse.skip(sequence, hit)
        self.running.append(sequence)
        for gate in sequence.gates:
            gate.enter(sequence.table)

    def _chunks(self, readers: list[Sequence]) -> Iterator[Span]:
        """A page that several need is computed by the first, and the others find it in the cache."""
        budget = self.pace.chunk_tokens(readers[0].computed) if readers else 0
        begun = set()
        for sequence in readers:
            page = self.reuse.next_page(sequence)
            if budget and not (page in begun and self.reuse.could_skip_next_page(sequence)):
                begun.add(page)
                if tokens := min(self.reuse.tokens_at_once(sequence), budget):
                    yield Span.next_of(sequence, tokens)
                    budget -= tokens

    def _allocate_spare(self, tokens: int, shared: list[int], width: int) -> BlockTable | None:
        """An empty pool takes any newcomer, even one that leaves no pages for its followers."""
        width = awaited_width(width, self.space.slots.total)
        fits = self.space.pages_taken_by(tokens, shared) + width - 1 <= self.spare_pages and width <= self.spare_slots
        return self.space.allocate(tokens, shared) if fits or not self.space.slots.held else None
