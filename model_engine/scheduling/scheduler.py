"""Which tokens each step computes.

There are no phases. A sequence has some tokens whose state is not in the cache yet: one, while it writes an answer;
many, while its prompt is read or after a pre-emption. Every step takes the single tokens, and shares a chunk among the
longer remainders in the order that `triage` gives. The chunk is as large as the streams can bear. A sequence that
catches up with its log samples a token.

When a running sequence needs a page and none is available, the scheduler first asks `reclaim` for one, and then
pre-empts the youngest sequence of the lowest priority, which lets go of its pages and waits for new ones. The oldest
of the highest is the last to go, so it always gets on.

A sequence that finds no room does not hold up those that fit; `baton_common.scheduling.backfill` has the rule.
"""

from collections.abc import Callable, Container, Iterator
from itertools import chain
from operator import attrgetter

from baton_common.protocol.messages import Attempt, AttemptFailed, PromptLogprobs, Token
from baton_common.scheduling.backfill import choices_to_reserve
from baton_common.scheduling.slo import OVERDUE_TURN
from baton_common.scheduling.step_costs import ChunkBudget, StepCosts
from model_engine.cache.block_manager import BlockManager, BlockTable
from model_engine.scheduling.backfill import NodeBackfill
from model_engine.scheduling.prefill_queue import PrefillQueue
from model_engine.scheduling.prefix_cache import PrefixCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult
from model_engine.scheduling.sequence import Sequence

_STEPS_AHEAD = 2  # a sequence gets its pages a step early, so that its gates can open meanwhile
_MAX_REFUSALS = 128  # in one plan, which so need not look at all of a long queue


class Scheduler:
    def __init__(self, blocks: BlockManager, chunk_tokens: int) -> None:
        self.blocks = blocks
        self.prefix_cache = PrefixCache(blocks)
        self.window_tokens = _STEPS_AHEAD * chunk_tokens
        self.chunk_budget = ChunkBudget(StepCosts(), chunk_tokens)  # of the last plan
        # Frees something that matters less than a running sequence, and says whether there was anything.
        self.reclaim: Callable[[], bool] = lambda: False
        self.sequences: dict[Attempt, dict[int, Sequence]] = {}  # by choice; followers are only here
        self.running: list[Sequence] = []
        self.waiting = PrefillQueue(self._prefill_s)
        self._backfill = NodeBackfill(blocks)
        self._refusals = 0
        self.tokens_computed = 0
        self.preemptions = 0
        self._steps = 0

    @property
    def crowded(self) -> bool:
        """A sequence that waits has claimed the room, so no newcomer may take any."""
        return self._backfill.claimed

    @property
    def recall_is_due(self) -> bool:
        """The next plan may pre-empt those that have passed it, if none is in flight."""
        return self._backfill.grace_is_over

    @property
    def spare_pages(self) -> int:
        """What newcomers may take: each running sequence, and each follower of one, keeps a page to grow into."""
        pages, growing = self.blocks.pages, sum(sequence.width for sequence in self.running)
        return max(0, pages.available - growing - self._backfill.kept(pages.total))

    @property
    def spare_slots(self) -> int:
        slots, following = self.blocks.slots, sum(sequence.width - 1 for sequence in self.running)
        return max(0, slots.available - following - self._backfill.kept(slots.total))

    def allocate(self, tokens: int, shared: list[int]) -> BlockTable | None:
        """Room for a newcomer, if there is some and nobody has claimed it."""
        return None if self.crowded else self._allocate_spare(tokens, shared, 1)

    def add(self, sequence: Sequence) -> None:
        """A sequence that brings its own table runs at once, and any other waits."""
        assert sequence.computed < len(sequence.token_ids)
        assert sequence.max_length - 1 <= self.blocks.capacity_tokens
        choices = self.sequences.setdefault(sequence.attempt, {})
        for member in (sequence, *sequence.followers):
            assert member.choice not in choices
            choices[member.choice] = member
        if sequence.table is None:
            self._queue(sequence)
        else:
            self.running.append(sequence)
            self._branch(sequence)

    def remove(self, attempt: Attempt) -> None:
        for sequence in list(self.sequences.get(attempt, {}).values()):
            self.waiting.discard(sequence)
            self._retire(sequence)

    def plan(self, now: float = 0.0, speed: StepCosts | None = None) -> list[ScheduledChunk]:
        if self.recall_is_due:
            self._recall_passers(now)
        self._grow_running()
        streams, readers = list[Sequence](), list[Sequence]()
        for sequence in self.running:
            if sequence.uncomputed > 1:
                self.prefix_cache.catch_up(sequence)
            (streams if sequence.uncomputed == 1 and sequence.cleared else readers).append(sequence)
        self.chunk_budget = self._pace_beside(
            [each for each in streams if each.resumes], speed or self.chunk_budget.speed
        )
        singles = [ScheduledChunk.next_of(each, 1) for each in streams if not each.in_flight]
        return [*singles, *self._chunks(self._admit_among(readers, now))]

    def commit(self, plan: list[ScheduledChunk], results: list[StepResult]) -> None:
        failed = set()
        for result in results:
            match result:
                case Token():
                    self.sequences[result.attempt][result.choice].token_ids.append(result.token_id)
                case PromptLogprobs():
                    for sequence in self.sequences[result.attempt].values():
                        sequence.pending_logprobs = sequence.pending_logprobs[len(result.entries) :]
                case AttemptFailed():
                    failed.add(result.attempt)
        for chunk in plan:
            chunk.sequence.computed = chunk.reached
            self.tokens_computed += chunk.reached - chunk.start
            self.prefix_cache.publish(chunk.sequence, since=chunk.start)
        for attempt in failed:
            self.remove(attempt)
        for sequence in [chunk.sequence for chunk in plan if chunk.sequence.attempt not in failed]:
            self._branch(sequence)
            if sequence.ended and not sequence.pending_logprobs and not sequence.followers:
                self._retire(sequence)

    def _branch(self, leader: Sequence) -> None:
        """At the stem's end. Followers for whom there is no room wait, and compute it again together."""
        if not leader.followers or leader.table is None or leader.computed < leader.common_tokens:
            return
        left_over = []
        for follower in leader.followers:
            if follower.ended:
                self._retire(follower)
            elif table := leader.table.branch(leader.computed, len(follower.token_ids)):
                follower.table, follower.computed, follower.started = table, leader.computed, leader.started
                self.running.append(follower)
                self._backfill.note_branch(leader.table, table)
            else:
                left_over.append(follower)
        leader.followers = []
        if left_over:
            left_over[0].followers = left_over[1:]
            self._queue(left_over[0], lost=leader.table)

    def _queue(self, sequence: Sequence, lost: BlockTable | None = None) -> None:
        self.waiting.add(sequence)
        self._backfill.note_wait(sequence, lost)

    def _retire(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt][sequence.choice]
        if not self.sequences[sequence.attempt]:
            del self.sequences[sequence.attempt]
        if sequence.table is not None:
            self._take_pages_from(sequence)

    def _take_pages_from(self, sequence: Sequence) -> None:
        assert sequence.table is not None
        self.running.remove(sequence)
        self.prefix_cache.publish(sequence)
        sequence.table.release()
        sequence.table = None

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            while sequence.table is not None and not sequence.table.grow(len(sequence.token_ids)):
                if not self.reclaim():
                    self._preempt(max(reversed(self.running), key=attrgetter("priority")))

    def _preempt(self, sequence: Sequence, *, recalled: bool = False) -> None:
        """One that is recalled is no passer any more, so that a line of long prompts pauses it only once."""
        assert not sequence.in_flight
        lost = None if recalled else sequence.table
        self._take_pages_from(sequence)
        sequence.computed = 0
        self._queue(sequence, lost)
        self.preemptions += 1

    def _recall_passers(self, now: float) -> None:
        """The youngest first. None goes unless the waiter then gets its pages, or they would only take them back."""
        waiter, backfill = self._backfill.waiter, self._backfill
        assert waiter is not None
        if waiter not in self.waiting or any(each.in_flight for each in self.running):
            return
        passers = [each for each in self.running if backfill.has_passed(each, waiter) and _can_be_recalled(each)]
        shared = self.prefix_cache.find(waiter).pages
        if not (backfill.fits_without(passers, waiter, shared, self.running) and _gates_admit(waiter, ahead=())):
            return
        backfill.begin_plan()
        while passers and not self._has_room_for(len(waiter.token_ids), shared, waiter.width):
            self._preempt(passers.pop(), recalled=True)
        self._admit(waiter, (), now)
        if waiter.table is not None:
            self.waiting.discard(waiter)

    def _pace_beside(self, streams: list[Sequence], speed: StepCosts) -> ChunkBudget:
        decode_s = speed.decode_s(len(streams), sum(each.computed for each in streams))
        step_limit_s = min((each.limits.step_s for each in streams), default=0.0)
        return ChunkBudget(speed, self.chunk_budget.max_chunk_tokens, decode_s, step_limit_s)

    def _prefill_s(self, sequence: Sequence) -> float:
        return self.chunk_budget.prefill_s(self.prefix_cache.cached_tokens(sequence), sequence.goal)

    def _admit_among(self, readers: list[Sequence], now: float) -> list[Sequence]:
        """Those that may be read, in order. A sequence gets pages for its whole log when its turn is near."""
        ranked, overdue = self.waiting.rank(readers, now), self.waiting.overdue(readers, now)
        self._refusals, self._steps, streams = 0, self._steps + 1, len(self.running) - len(readers)
        self._backfill.begin_plan()
        if overdue is not None:
            if overdue.table is None:
                resuming = [each for each in self.waiting.resuming if not self._backfill.has_passed(each, overdue)]
                for sequence in (*resuming, overdue):  # so that all others can only pass it
                    self._admit(sequence, (), now)
            ranked = chain([overdue] if self._steps % OVERDUE_TURN == 0 else [], ranked)
        turns, tokens_ahead = dict[Sequence, None](), 0
        for sequence in ranked:
            if tokens_ahead >= self.window_tokens or (self._is_shut and len(turns) == len(self.running) - streams):
                break
            self._admit(sequence, turns, now)
            if sequence.table is not None and sequence not in turns:
                turns[sequence] = None
                tokens_ahead += sequence.goal - sequence.planned if sequence.cleared else 0
        for sequence in self.running[streams + len(readers) :]:
            self.waiting.discard(sequence)
        return [sequence for sequence in turns if sequence.cleared]

    @property
    def _is_shut(self) -> bool:
        """Whether nothing more gets pages in this plan."""
        if self._backfill.waiter is None:
            return False
        return self.crowded or self._refusals >= _MAX_REFUSALS or not (self.spare_slots and self.spare_pages)

    def _may_pass(self, sequence: Sequence) -> bool:
        """Asked before its gates, which may start work for it."""
        shared, tokens = self.prefix_cache.find(sequence).pages, len(sequence.token_ids)
        is_brief = tokens - len(shared) * self.blocks.page_size <= self.window_tokens
        return (is_brief or _can_be_recalled(sequence)) and self._has_room_for(tokens, shared, sequence.width)

    def _admit(self, sequence: Sequence, ahead: Container[Sequence], now: float) -> None:
        if sequence.table is not None or sequence is self._backfill.waiter or self._is_shut:
            return
        if self._backfill.waiter is not None and not self._may_pass(sequence):
            self._refusals += 1
            return
        if not _gates_admit(sequence, ahead):
            return
        hit = self.prefix_cache.find(sequence)
        sequence.table = self._allocate_spare(len(sequence.token_ids), hit.pages, sequence.width)
        if sequence.table is None:
            if self._backfill.waiter is None:
                self._backfill.block(sequence, hit.pages, self.running, now)
            return
        self.prefix_cache.skip(sequence, hit)
        self.running.append(sequence)
        for gate in sequence.gates:
            gate.enter(sequence.table)

    def _chunks(self, readers: list[Sequence]) -> Iterator[ScheduledChunk]:
        """A page that several need is computed by the first, and the others find it in the cache."""
        budget = self.chunk_budget.chunk_tokens(readers[0].computed) if readers else 0
        begun = set()
        for sequence in readers:
            page = self.prefix_cache.next_page(sequence)
            if budget and not (page in begun and self.prefix_cache.could_skip_next_page(sequence)):
                begun.add(page)
                if tokens := min(self.prefix_cache.tokens_at_once(sequence), budget):
                    yield ScheduledChunk.next_of(sequence, tokens)
                    budget -= tokens

    def _has_room_for(self, tokens: int, shared: list[int], width: int) -> bool:
        """An empty pool takes any newcomer, even one that leaves no pages for its followers."""
        width = choices_to_reserve(width, self.blocks.slots.total)
        fits = self.blocks.pages_taken_by(tokens, shared) + width - 1 <= self.spare_pages and width <= self.spare_slots
        return fits or not self.blocks.slots.held

    def _allocate_spare(self, tokens: int, shared: list[int], width: int) -> BlockTable | None:
        if table := self.blocks.allocate(tokens, shared) if self._has_room_for(tokens, shared, width) else None:
            self._backfill.note_table(table)
        return table


def _can_be_recalled(sequence: Sequence) -> bool:
    """One that ends with its next token may be a handoff, whose sender holds its pages too."""
    return sequence.max_length > len(sequence.token_ids) + 1


def _gates_admit(sequence: Sequence, ahead: Container[Sequence]) -> bool:
    return all(gate.admits(ahead) for gate in sequence.gates)
