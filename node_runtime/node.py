"""A node's step loop: it handles the masters' commands, steps the engine, and reports what came of it.

This is the one thread that changes the engine. Any node can take over any stream, and a command may be on its way while
the node's role changes. So every node has all the hooks, and a role only tells the masters what work to send.
"""

import threading
from collections.abc import Callable
from typing import TypeAlias

from llguidance import LLTokenizer

from baton_common.protocol import messages
from baton_common.protocol.messages import Attempt, AttemptFailed, NodeLoad, PageCounts, PeakMemory, RoleName
from baton_common.scheduling.step_costs import StepWork
from kv_transfer.manifest import KvHeadManifest
from kv_transfer.receive.leases import MIXED_NUMERICS, FollowerReceivers, LeaseTable
from kv_transfer.send.sender import CreateSender, KvSenderFactory
from kv_transfer.tiers.rank_tiers import RankKvTiers
from model_engine.cache.allocator import BlockAllocator
from model_engine.engine import Engine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from model_engine.scheduling.scheduler import Scheduler
from node_runtime.admission import NodeRequestAdmission, problem_with
from node_runtime.hooks.base import StepLoopHook
from node_runtime.hooks.encoder import EncoderHook
from node_runtime.hooks.migration import MigrationHook
from node_runtime.hooks.prefix_copy import PrefixCopyHook
from node_runtime.hooks.tiers import FollowerTiers, KvTierHook
from node_runtime.inbox import IDLE_WAIT_S, StepLoopInbox
from node_runtime.link.outbox import ReportOutbox

# Makes the hooks of the prefill and decode roles, whose packages import this one.
RoleHooks: TypeAlias = Callable[[Scheduler, KvSenderFactory, LeaseTable, ReportOutbox], list[StepLoopHook]]

_HANDOFF_WAIT_SHARE = 0.125  # of the last step's time


class NodeStepLoop:
    def __init__(
        self,
        role: RoleName,
        engine: Engine,
        inbox: StepLoopInbox,
        role_hooks: RoleHooks,
        create_sender: CreateSender,
        clock: Callable[[], float],
        followers: FollowerReceivers | None = None,
        vocabulary: LLTokenizer | None = None,
        peak_memory: Callable[[], PeakMemory] = PeakMemory,
        tiers: tuple[RankKvTiers, FollowerTiers] | None = None,
    ) -> None:
        self.role_name, self.engine, self.inbox, self.outbox = role, engine, inbox, ReportOutbox()
        self.draining = threading.Event()
        self._scheduler = scheduler = engine.scheduler
        self._clock, self._peak_memory = clock, peak_memory
        self._prefill_s = self._last_step_ended_at = self._last_step_s = 0.0
        self._prefill_tokens = self._tokens_drafted = 0
        self._passed_over: set[Attempt] = set()  # handoffs whose KV was here when the last step began

        pool, emit = engine.pool, self.outbox.add
        manifest = KvHeadManifest.of(engine.fingerprint, [shard.state for shard in engine.shards] or [pool.stores])
        followers = followers or FollowerReceivers()
        leases = LeaseTable(manifest, pool, scheduler.blocks, scheduler.allocate, emit, followers, engine.numerics)
        senders = KvSenderFactory(manifest, pool, lambda: leases.numerics, create_sender, inbox.post)
        self.leases = leases
        self._encoder = EncoderHook(scheduler, engine.encoder, engine.encoder_cache, emit, inbox.post, clock)
        self._copies = PrefixCopyHook(scheduler, senders, emit)
        self.migration = MigrationHook(scheduler, senders, emit)
        self._tiers = tiers and KvTierHook(
            scheduler, *tiers, len(manifest.ranks), lambda: leases.numerics != MIXED_NUMERICS, inbox.post, clock
        )
        roles = role_hooks(scheduler, senders, leases, self.outbox)
        # In the order in which they give up pages.
        self._hooks = list(filter(None, [self._encoder, self._copies, self._tiers, *roles, self.migration]))
        self._admission = NodeRequestAdmission(scheduler, self._hooks, vocabulary, inbox.post, self._fail)
        scheduler.reclaim = lambda: any(hook.reclaim() for hook in self._hooks)

    @property
    def drained(self) -> bool:
        """Whether the node may exit. Each master hangs up on a draining node once it has taken its work away."""
        return self.draining.is_set() and not self.outbox.masters and not self.engine.in_flight

    @property
    def handoff_wait_s(self) -> float:
        """How long the next step should wait for a stream whose KV has just arrived.

        The commit and then the master's command follow within milliseconds. If steps went on meanwhile, each of the two
        would wait for a whole one, and the stream's first gap would be three times as long as its others.
        """
        if self.leases.arrived <= self._passed_over:
            return 0.0
        return max(0.0, self._last_step_ended_at + _HANDOFF_WAIT_SHARE * self._last_step_s - self._clock())

    def run(self) -> None:
        chunks: list[ScheduledChunk] = []
        while not self.drained:
            self.inbox.run_pending(0.0 if chunks else IDLE_WAIT_S)
            while wait_s := self.handoff_wait_s:
                self.report()
                self.inbox.run_pending(wait_s)
            chunks = self.step()

    def step(self) -> list[ScheduledChunk]:
        """Runs one engine step between the hooks, reports it, and returns the chunks that it computed."""
        self._passed_over = self.leases.arrived
        for hook in self._hooks:
            hook.before_step()
        chunks = self._step_engine(schedule=True)
        self.report()
        return chunks

    def handle(self, command: messages.Command) -> None:
        match command:
            case messages.GenerateCommand() if command.media_items and not self.engine.encoder:
                reason = "the checkpoint has no usable weights for its media encoder, so this model takes only text"
                self._fail(AttemptFailed(command.attempt, reason, cause="request"))
            case messages.GenerateCommand() if problem := problem_with(command, self.engine):
                self._fail(AttemptFailed(command.attempt, problem))
            case messages.GenerateCommand():
                self.outbox.add(messages.AttemptQueued(command.attempt))
                self._admission.submit(command, self._clock())
            case messages.EncoderInput():
                self._encoder.receive(command)
            case messages.DropChoiceCommand():
                self._admission.drop(command)
            case messages.AbortCommand():
                self._admission.abort(command.attempt)
                self.outbox.heartbeat_due = True  # after a busy answer, the master waits for a fresh report
            case messages.MigrateCommand():
                while self.engine.in_flight:  # until then, the stages hold recurrent states of different positions
                    self._step_engine(schedule=False)
                self.migration.start(command)
            case messages.CopyPrefixCommand():
                self._copies.start(command)
            case messages.DrainCommand():
                self.draining.set()
            case messages.SwitchRoleCommand():
                self.role_name, self.outbox.heartbeat_due = command.role, True
                self.report()

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""
        self.outbox.detach(master)
        for attempt in sorted(self._admission.attempts()):
            if attempt.master == master:
                self._admission.abort(attempt)

    def load_for(self, master: str) -> NodeLoad:
        """The node's load as that master should see it: what its own leases hold counts as room that it may use."""
        scheduler, pages, leased = self._scheduler, self._scheduler.blocks.pages, self.leases.tables_of(master)
        leased_pages = len(set[int]().union(*(table.pages for table in leased)))
        sequences = sum(map(len, scheduler.sequences.values())) + len(self._admission.compiling)
        arriving = self.leases.stream_lengths
        return NodeLoad(
            _counts(pages),
            window_pages=_counts(scheduler.blocks.window.pages) if scheduler.blocks.window else None,
            running=sequences + sum(hook.detached_requests for hook in self._hooks),
            waiting=sequences - sum(1 + len(each.siblings) for each in scheduler.running),
            transfers=sum(len(hook.transfers) for hook in self._hooks),
            draining=self.draining.is_set(),
            room_pages=0 if scheduler.free_pages_reserved else scheduler.room_pages + leased_pages,
            room_sequences=0 if scheduler.free_pages_reserved else scheduler.spare_slots + len(leased),
            costs=self.engine.step_times.costs,
            spread=self.engine.step_times.spread,
            decode_s=scheduler.chunk_budget.decode_s,
            arriving_s=self.engine.step_times.costs.decode_s(len(arriving), sum(arriving)),
            backlog_s=scheduler.waiting.backlog_s + self._encoder.backlog_s,
            late_s=scheduler.waiting.late_s,
            prefill_s=self._prefill_s,
            tokens_computed=scheduler.tokens_computed,
            prefill_tokens=self._prefill_tokens,
            tokens_drafted=self._tokens_drafted,
            drafting_s=self.engine.speculator.total_drafting_s if self.engine.speculator else 0.0,
            tokens_loaded=self._tiers.tokens_loaded if self._tiers else 0,
            inputs_encoded=self._encoder.inputs_encoded,
            preemptions=scheduler.preemptions,
            rank_times=self.engine.rank_times(),
            peak_memory=self._peak_memory(),
        )

    def report(self) -> None:
        indexes = [allocator.index for allocator in self._scheduler.blocks.allocators]
        self.outbox.flush(self.role_name, self.load_for, *indexes, *([self._tiers.stored] if self._tiers else []))

    def record_time(self, work: StepWork, duration_s: float, steps: int = 1, overlap_s: float = 0.0) -> None:
        """Counts steps that just ended. In a pipeline, `overlap_s` of each was shared with the step before."""
        self._last_step_ended_at, self._last_step_s = self._clock(), duration_s
        self.engine.step_times.record(work, duration_s)
        if work.prompt_tokens:
            self._prefill_tokens += steps * work.prompt_tokens
            self._prefill_s += steps * max(0.0, duration_s - overlap_s - self._scheduler.chunk_budget.decode_s)

    def _step_engine(self, *, schedule: bool) -> list[ScheduledChunk]:
        output = self.engine.step(self._clock, self._announce_starts, self._report_if_heartbeat_due, schedule=schedule)
        if output is None:
            return []
        chunks, results, began_at = output
        for result in results:
            if isinstance(result, AttemptFailed):
                self._fail(result)
            else:
                self.outbox.add(result)
        for hook in self._hooks:
            hook.after_step()
        self._tokens_drafted += sum(len(chunk.draft) for chunk in chunks)
        overlap_s = max(0.0, self._last_step_ended_at - began_at)
        self.record_time(work_of(chunks), self._clock() - began_at, overlap_s=overlap_s)
        return chunks

    def _announce_starts(self, chunks: list[ScheduledChunk]) -> None:
        for sequence in [chunk.sequence for chunk in chunks if not chunk.sequence.started]:
            sequence.started = True
            self.outbox.add(messages.AttemptStarted(sequence.attempt, sequence.computed))
        if self.outbox.has_events:  # report now, or a KV-ready event would reach the master a step late
            self.report()

    def _report_if_heartbeat_due(self) -> None:
        if self.outbox.heartbeat_due:
            self.report()

    def _fail(self, failure: AttemptFailed) -> None:
        self._admission.abort(failure.attempt)
        self.outbox.add(failure)


def _counts(pages: BlockAllocator) -> PageCounts:
    return PageCounts(pages.total, pages.free, pages.cached, pages.held)
