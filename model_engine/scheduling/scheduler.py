"""Forms each step's batch: continuous batching with chunked prefill.

Prefill and decode are not separate phases. A sequence has some tokens whose KV is not computed yet: one while it
decodes, and many while it prefills or after a preemption. Every step takes all the decodes, and divides a token budget
among the prefills in the order of `prefill_queue`. The budget is as large as the decodes' ITL SLO allows. Only a
crowd of streams that are less urgent than the prompt neither limits it nor joins every step. A sequence that has
computed all of its tokens samples the next.

When a running sequence needs a page and none is available, the scheduler first asks `reclaim` for one. Then it preempts
the youngest of the least urgent sequences, which frees its pages and is recomputed later. The oldest of the most urgent
is the last to go, so it always makes progress.

A sequence that finds no room does not hold up those that fit; `baton_common.scheduling.backfill` has the rule.
"""

import math
from collections.abc import Callable, Container, Iterator
from operator import attrgetter

from baton_common.protocol.messages import Attempt, AttemptFailed, PromptLogprobs, SampledToken
from baton_common.scheduling.backfill import choices_to_reserve
from baton_common.scheduling.slo import PRIOR_SPREAD
from baton_common.scheduling.step_costs import PrefillBudget, StepCosts
from model_engine.cache.block_manager import BlockManager, BlockTable
from model_engine.cache.sliding_window import FROM_THE_START, WindowPrefix
from model_engine.scheduling.backfill import SchedulerBackfill
from model_engine.scheduling.prefill_queue import PrefillWaitingQueue
from model_engine.scheduling.prefix_cache import PrefixCache
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, StepResult
from model_engine.scheduling.sequence import Sequence

_STEPS_AHEAD = 2  # a sequence gets its pages a step early, so that its gates can open meanwhile
LESS_URGENT_SHARE = 0.5  # the time for less urgent streams beside a prompt, against the prompt's own
_MAX_REFUSALS = 128  # backfills tried in vain in one step, so that it need not look at all of a long queue


class Scheduler:
    def __init__(self, blocks: BlockManager, chunk_tokens: int, short_context: int | None = None) -> None:
        self.blocks = blocks
        self.short_context = short_context  # see `Sequence.outgrows`
        self.prefix_cache = PrefixCache(blocks)
        self.window_tokens = _STEPS_AHEAD * chunk_tokens
        self.chunk_budget = PrefillBudget(StepCosts(), chunk_tokens)  # of the latest step
        # Frees the pages of a KV transfer for a running sequence, and returns whether there was one.
        self.reclaim: Callable[[], bool] = lambda: False
        self.sequences: dict[Attempt, dict[int, Sequence]] = {}  # by choice; unforked siblings are only here
        self.running: list[Sequence] = []
        self.waiting = PrefillWaitingQueue(self._prefill_s)
        self._backfill = SchedulerBackfill(blocks)
        self._refusals = 0
        self._less_urgent_credit_s = 0.0
        self.tokens_computed = 0
        self.preemptions = 0

    @property
    def free_pages_reserved(self) -> bool:
        """Whether a blocked sequence has reserved the free pages, so that nothing new may take any."""
        return self._backfill.reserved

    @property
    def may_preempt(self) -> bool:
        """Whether the next call of `schedule` might preempt a sequence."""
        needed = window_needed = 0
        for sequence in self.running:  # one that has migrated here may lack pages for much of its log
            table, tokens = sequence.table, len(sequence.token_ids)
            assert table is not None
            needed += max(1, self.blocks.pages_for(tokens) - len(table.pages))
            window_needed += max(1, table.window.missing(tokens)) if table.window else 0
        if self.blocks.window and self.blocks.window.pages.available < window_needed:
            return True
        return self.blocks.pages.available < needed or self._backfill.grace_is_over

    @property
    def spare_pages(self) -> int:
        """The pages that new work may take. One is kept for each running sequence and each sibling to grow into."""
        pages, growing = self.blocks.pages, sum(sequence.width for sequence in self.running)
        return max(0, pages.available - growing - self._backfill.kept(pages.total))

    @property
    def spare_window_pages(self) -> int:
        assert self.blocks.window is not None
        return max(0, self.blocks.window.pages.available - sum(sequence.width for sequence in self.running))

    @property
    def room_pages(self) -> int:
        """How long a new sequence could be. The sliding layers limit that only if they have no room for a window."""
        if self.blocks.window and self.blocks.slots.held and self.spare_window_pages < self.blocks.window.most_pages:
            return min(self.spare_pages, self.spare_window_pages)
        return self.spare_pages

    @property
    def spare_slots(self) -> int:
        slots, following = self.blocks.slots, sum(sequence.width - 1 for sequence in self.running)
        return max(0, slots.available - following - self._backfill.kept(slots.total))

    def allocate(self, tokens: int, shared: list[int], prefix: WindowPrefix = FROM_THE_START) -> BlockTable | None:
        """Allocates a block table for incoming KV, if there is room that nobody has reserved."""
        return None if self.free_pages_reserved else self._allocate_spare(tokens, shared, prefix, 1)

    def add(self, sequence: Sequence) -> None:
        """A sequence that comes with a block table, from a KV transfer, runs at once. Any other waits for pages."""
        assert sequence.computed < len(sequence.token_ids)
        assert sequence.max_length - 1 <= self.blocks.capacity_tokens
        choices = self.sequences.setdefault(sequence.attempt, {})
        for each in (sequence, *sequence.siblings):
            assert each.choice not in choices
            choices[each.choice] = each
        if sequence.table is None:
            self._queue(sequence)
        else:
            self.running.append(sequence)
            self._fork(sequence)

    def remove(self, attempt: Attempt) -> None:
        for sequence in list(self.sequences.get(attempt, {}).values()):
            self.waiting.discard(sequence)
            self._retire(sequence)

    def schedule(
        self, now: float = 0.0, costs: StepCosts | None = None, spread: float = PRIOR_SPREAD
    ) -> list[ScheduledChunk]:
        if self._backfill.grace_is_over:
            self._preempt_backfilled(now)
        for outgrown in [each for each in self.running if each.outgrows(self.short_context)]:
            self._requeue(outgrown, outgrown.table)
        self._grow_running()
        decodes, prefills = list[Sequence](), list[Sequence]()
        for sequence in self.running:
            if not sequence.is_decoding:
                self.prefix_cache.skip_cached(sequence)
            (decodes if sequence.is_decoding and sequence.is_ready else prefills).append(sequence)
        streams = [each for each in decodes if each.has_output]
        # A stream that has just migrated here must catch up on a few tokens, and that step is one of its gaps too.
        arriving = {each: at for each in self.running if (at := each.handed_over_at) is not None and each.computed}
        catching_up = [each for each in arriving if 1 < each.uncomputed <= self.chunk_budget.max_chunk_tokens]
        self._set_chunk_budget(streams + catching_up, costs or self.chunk_budget.costs, spread)
        prefills = self._admit_prefills(prefills, now)
        resting = self._rest_less_urgent(streams, prefills, spread)
        going = [each for each in decodes if not (each.in_flight or each in resting)]
        budget = self._prefill_tokens(prefills, now, spent_s=now - min(arriving.values(), default=now))
        budget = min(max(budget, sum(each.uncomputed for each in catching_up)), self.chunk_budget.max_chunk_tokens)
        return [
            *(ScheduledChunk.next_of(each, each.uncomputed) for each in going),
            *self._prefill_chunks(prefills, budget),
        ]

    def schedule_ahead(self, in_flight: list[ScheduledChunk], costs: StepCosts, spread: float) -> list[ScheduledChunk]:
        """Returns the step after the one in flight, if that step would only decode, whatever tokens this one gives."""
        sampling = {chunk.sequence for chunk in in_flight if chunk.sampling_sequences and not chunk.draft}
        if self.waiting or not all(each in sampling and self._can_run_ahead(each) for each in self.running):
            return []
        going = [each for each in self.running if each.scheduled + 1 < each.max_length]
        if self.free_pages_reserved or not all(map(self._grow_ahead, going)):
            return []
        self._set_chunk_budget(going, costs, spread)
        return [ScheduledChunk.next_of(each, 1) for each in going]

    def commit(self, chunks: list[ScheduledChunk], results: list[StepResult]) -> None:
        """Applies a finished step: appends its tokens, caches its full pages, and retires what has ended."""
        failed = set()
        for result in results:
            match result:
                case SampledToken():
                    self.sequences[result.attempt][result.choice].token_ids.append(result.token_id)
                case PromptLogprobs():
                    for sequence in self.sequences[result.attempt].values():
                        sequence.pending_logprobs = sequence.pending_logprobs[len(result.entries) :]
                case AttemptFailed():
                    failed.add(result.attempt)
        for chunk in chunks:
            self._advance(chunk)
        for attempt in failed:
            self.remove(attempt)
        for sequence in [chunk.sequence for chunk in chunks if chunk.sequence.attempt not in failed]:
            self._fork(sequence)
            if sequence.ended and not sequence.pending_logprobs and not sequence.siblings:
                self._retire(sequence)

    def fast_forward(self, sequence: Sequence, positions: int, sampled_ids: list[int]) -> None:
        """Commits many steps of a running sequence at once, for a simulation that has checked that its pages fit."""
        assert sequence.table is not None
        sequence.token_ids += sampled_ids
        sequence.computed += positions
        sequence.table.grow(sequence.computed)
        self.prefix_cache.publish(sequence, since=sequence.computed - positions)
        self.tokens_computed += positions

    def _advance(self, chunk: ScheduledChunk) -> None:
        """Recurrent state cannot drop a wrong draft as KV does, so it goes back to where the step began."""
        sequence, table, stop = chunk.sequence, chunk.table, chunk.valid_stop
        sequence.is_rolled_back = self.blocks.recurrent and stop < chunk.draft_stop
        if sequence.is_rolled_back:
            table.roll_back()
            stop = chunk.start
        table.drop_backup()
        sequence.computed, sequence.handed_over_at = stop, None
        self.tokens_computed += stop - chunk.start
        self.prefix_cache.publish(sequence, since=chunk.start)
        if table.window:
            table.window.slide(stop)

    def _can_run_ahead(self, sequence: Sequence) -> bool:
        needs_its_token = sequence.logits_processor or sequence.scheduled == self.short_context
        return sequence.is_ready and not (needs_its_token or sequence.siblings or sequence.pending_logprobs)

    def _grow_ahead(self, sequence: Sequence) -> bool:
        """A window's table holds no more than one step's tokens beyond it, which the step in flight may have used."""
        table, position = sequence.table, sequence.scheduled
        assert table is not None
        return table.grow(position + 1) and (
            not table.window or position < len(table.window_pages) * self.blocks.page_size
        )

    def _fork(self, parent: Sequence) -> None:
        """Forks the siblings once their common prefix is computed. Those that find no room will compute it again."""
        if not parent.siblings or parent.table is None or parent.computed < parent.common_tokens:
            return
        left_over = []
        for sibling in parent.siblings:
            if sibling.ended:
                self._retire(sibling)
            elif table := parent.table.fork(parent.computed, len(sibling.token_ids)):
                sibling.table, sibling.computed, sibling.started = table, parent.computed, parent.started
                self.running.append(sibling)
                self._backfill.note_fork(parent.table, table)
            else:
                left_over.append(sibling)
        parent.siblings = []
        if left_over:
            left_over[0].siblings = left_over[1:]
            self._queue(left_over[0], previous_table=parent.table)

    def _queue(self, sequence: Sequence, previous_table: BlockTable | None = None) -> None:
        sequence.choose_rope(self.short_context)
        self.waiting.add(sequence)
        self._backfill.note_wait(sequence, previous_table)

    def _retire(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt][sequence.choice]
        if not self.sequences[sequence.attempt]:
            del self.sequences[sequence.attempt]
        if sequence.table is not None:
            self._release_pages(sequence)

    def _release_pages(self, sequence: Sequence) -> None:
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

    def _preempt(self, sequence: Sequence, *, for_blocked: bool = False) -> None:
        """With `for_blocked` it stops counting as backfilled, so that later blocked prompts cannot preempt it again."""
        self._requeue(sequence, None if for_blocked else sequence.table)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence, previous_table: BlockTable | None) -> None:
        assert not sequence.in_flight
        self._release_pages(sequence)
        sequence.computed, sequence.is_rolled_back = 0, False
        self._queue(sequence, previous_table)

    def _preempt_backfilled(self, now: float) -> None:
        """Preempts backfilled sequences, youngest first, but only if that really gets the blocked one its pages."""
        blocked, backfill = self._backfill.blocked, self._backfill
        assert blocked is not None
        if blocked not in self.waiting or any(each.in_flight for each in self.running):
            return
        backfilled = [each for each in self.running if backfill.was_backfilled(each, blocked) and _is_preemptible(each)]
        shared = self.prefix_cache.find(blocked).pages
        if not (backfill.fits_without(backfilled, blocked, shared, self.running) and _gates_admit(blocked, ahead=())):
            return
        backfill.begin_schedule()
        while backfilled and not self._has_room_for(len(blocked.token_ids), shared, blocked.width):
            self._preempt(backfilled.pop(), for_blocked=True)
        self._admit(blocked, (), now)
        if blocked.table is not None:
            self.waiting.discard(blocked)

    def _set_chunk_budget(self, decodes: list[Sequence], costs: StepCosts, spread: float) -> None:
        decode_s = costs.decode_s(len(decodes), sum(each.computed for each in decodes))
        step_limit_s = min(decodes, key=attrgetter("limits.itl_s")).limits.step_s(spread) if decodes else 0.0
        self.chunk_budget = PrefillBudget(costs, self.chunk_budget.max_chunk_tokens, decode_s, step_limit_s)

    def _rest_less_urgent(self, streams: list[Sequence], prefills: list[Sequence], spread: float) -> set[Sequence]:
        """Returns the streams that sit this step out, so that they take little of a more urgent prompt's time."""
        prompt = next((each for each in prefills if each.is_ready), None)
        if prompt is None or not (lesser := {each for each in streams if each.priority > prompt.priority}):
            return set()
        costs, start = self.chunk_budget.costs, prompt.computed
        lesser_s = costs.decode_s(len(lesser), sum(each.computed for each in lesser))

        def share_s() -> float:
            return LESS_URGENT_SHARE * costs.tokens_s(start, start + self.chunk_budget.chunk_tokens(start))

        if lesser_s <= share_s():
            return set()
        self._set_chunk_budget([each for each in streams if each not in lesser], costs, spread)
        self._less_urgent_credit_s += share_s()
        if self._less_urgent_credit_s < lesser_s:
            return lesser
        self._less_urgent_credit_s = 0.0
        return set()

    def _prefill_s(self, sequence: Sequence) -> float:
        return self.chunk_budget.prefill_s(self.prefix_cache.cached_tokens(sequence), sequence.target_length)

    def _admit_prefills(self, prefills: list[Sequence], now: float) -> list[Sequence]:
        """Returns the prefills that have pages, in order. A waiting one gets all its pages once its turn is near."""
        ranked, overdue = self.waiting.rank(prefills, now), self.waiting.overdue(prefills, now)
        decodes = len(self.running) - len(prefills)
        self._refusals = 0
        self._backfill.begin_schedule()
        if overdue is not None:
            self._admit_overdue(overdue, now)
        in_order, tokens_ahead = dict[Sequence, None](), 0
        for sequence in self.waiting.with_overdue_turn(ranked, overdue, now):
            has_every_running_prefill = len(in_order) == len(self.running) - decodes
            if tokens_ahead >= self.window_tokens or (has_every_running_prefill and self._admission_closed):
                break
            self._admit(sequence, in_order, now)
            if sequence.table is not None and sequence not in in_order:
                in_order[sequence] = None
                tokens_ahead += sequence.target_length - sequence.scheduled if sequence.gates_open else 0
        for newly_admitted in self.running[decodes + len(prefills) :]:
            self.waiting.discard(newly_admitted)
        return list(in_order)

    def _admit_overdue(self, overdue: Sequence, now: float) -> None:
        """Tries it right after the preempted streams, so that if it is blocked, all other sequences only backfill."""
        if overdue.table is None:
            streams = [each for each in self.waiting.with_output if not self._backfill.was_backfilled(each, overdue)]
            for sequence in (*streams, overdue):
                self._admit(sequence, (), now)

    @property
    def _admission_closed(self) -> bool:
        """Whether no further sequence can get pages in this step."""
        if self._backfill.blocked is None:
            return False
        return (
            self.free_pages_reserved or self._refusals >= _MAX_REFUSALS or not (self.spare_slots and self.spare_pages)
        )

    def _may_backfill(self, sequence: Sequence) -> bool:
        """Whether it may overtake the blocked sequence. This is asked before its gates, which may start work for it."""
        shared, tokens = self.prefix_cache.find(sequence).pages, len(sequence.token_ids)
        is_brief = tokens - len(shared) * self.blocks.page_size <= self.window_tokens
        return (is_brief or _is_preemptible(sequence)) and self._has_room_for(tokens, shared, sequence.width)

    def _admit(self, sequence: Sequence, ahead: Container[Sequence], now: float) -> None:
        if sequence.table is not None or sequence is self._backfill.blocked or self._admission_closed:
            return
        if self._backfill.blocked is not None and not self._may_backfill(sequence):
            self._refusals += 1
            return
        if not _gates_admit(sequence, ahead):
            return
        hit = self.prefix_cache.find(sequence)
        sequence.table = self._allocate_spare(len(sequence.token_ids), hit.pages, hit.window, sequence.width)
        if sequence.table is None:
            if self._backfill.blocked is None:
                self._backfill.block(sequence, hit.pages, self.running, now)
            return
        self.prefix_cache.skip(sequence, hit)
        self.running.append(sequence)
        for gate in sequence.gates:
            gate.on_admitted(sequence.table)

    def _prefill_tokens(self, admitted: list[Sequence], now: float, spent_s: float) -> int:
        """The step's token budget. If the streams leave no slack, one more would make them all late, so it waits."""
        if (first := next((sequence for sequence in admitted if sequence.is_ready), None)) is None:
            return 0
        budget, must_advance = self.chunk_budget, first.has_output or now - first.arrived_at > first.limits.overdue_s
        has_turn = must_advance or budget.is_hopeless or budget.fitting_tokens(first.computed, spent_s) >= 1
        return budget.chunk_tokens(first.computed, spent_s) if has_turn else 0

    def _prefill_chunks(self, admitted: list[Sequence], budget: int) -> Iterator[ScheduledChunk]:
        """Divides the token budget. Of sequences that need the same page, the first computes it and the others wait.

        A sequence that is behind a more urgent one gets little, since a longer step would delay that one's first token.
        The budget is for tokens like the first sequence's, so beside streams it buys fewer that cost more.
        """
        begun, best_priority, costs, token_s = set(), math.inf, self.chunk_budget.costs, 0.0
        for sequence in admitted:
            if sequence.priority > best_priority:
                budget = min(budget, self.chunk_budget.small_chunk_tokens)
            best_priority = min(best_priority, sequence.priority)
            if not (budget > 0 and sequence.is_ready):
                continue
            if (
                self.chunk_budget.decode_s
                and (own_s := costs.tokens_s(sequence.scheduled, sequence.scheduled + 1)) > token_s
            ):
                budget, token_s = round(budget * (token_s or own_s) / own_s), own_s
            page = self.prefix_cache.next_page(sequence)
            if not (page in begun and self.prefix_cache.could_skip_next_page(sequence)):
                begun.add(page)
                stop = sequence.chunk_stop(sequence.scheduled + min(self.prefix_cache.tokens_at_once(sequence), budget))
                if tokens := stop - sequence.scheduled:
                    yield ScheduledChunk.next_of(sequence, tokens)
                    budget -= tokens

    def _has_room_for(self, tokens: int, shared: list[int], width: int) -> bool:
        """An empty pool takes any sequence, even one that leaves no pages for its siblings."""
        width = choices_to_reserve(width, self.blocks.slots.total)
        fits = self.blocks.pages_taken_by(tokens, shared) + width - 1 <= self.spare_pages and width <= self.spare_slots
        return fits or not self.blocks.slots.held

    def _allocate_spare(self, tokens: int, shared: list[int], prefix: WindowPrefix, width: int) -> BlockTable | None:
        pool = self.blocks.window
        if pool and self.blocks.slots.held and pool.taken_by(tokens, prefix) > self.spare_window_pages:
            return None
        if table := self.blocks.allocate(tokens, shared, prefix) if self._has_room_for(tokens, shared, width) else None:
            self._backfill.note_table(table)
        return table


def _is_preemptible(sequence: Sequence) -> bool:
    """A sequence that ends with its next token may be a handoff, whose sender would keep its pages held."""
    return sequence.max_length > len(sequence.token_ids) + 1


def _gates_admit(sequence: Sequence, ahead: Container[Sequence]) -> bool:
    return all(gate.admits(ahead) for gate in sequence.gates)
