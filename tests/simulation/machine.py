"""A real node around a toy engine. The clock runs its step loop."""

from dataclasses import replace
from functools import partial

from baton.plan.simulator.node import SimulatedInbox
from baton.role_hooks import role_hooks
from baton_common.protocol.messages import Address, ModelFingerprint, NodeInfo
from kv_transfer.tiers.rank_tiers import RankKvTiers
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.sliding_window import WindowPool, most_window_pages
from model_engine.engine import Engine
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.speculation.speculator import Speculator
from node_runtime.hooks.tiers import FollowerTiers
from node_runtime.link.held_streams import HeldStreams
from node_runtime.node import NodeStepLoop
from tests.simulation.tier import worker_on
from tests.simulation.toy import VOCAB_SIZE, Toy
from tests.simulation.transfer import Transfer

FINGERPRINT = ModelFingerprint("config", "tokenizer", "weights", "precision")
ROLES = "prefill", "decode", "unified"


class Machine:
    def __init__(self, world, role, number, capacity_tokens, version):
        self._world, self._clock, chance = world, world.clock, world.clock.random
        page_size, slots = world.page_size or chance.randint(1, 8), chance.randint(1, 8)
        pages, caching, chunk_tokens = -(-capacity_tokens // page_size), self._clock.chance(0.9), chance.randint(2, 12)
        stages, window = chance.choice([1, 1, 2, 3]), None
        if world.window:
            least = most_window_pages(world.window, page_size, stages * chunk_tokens)
            window = WindowPool(
                min(pages, least * chance.choice([1, 2, 8])), page_size, world.window, stages * chunk_tokens
            )
        self.blocks = BlockManager(pages, page_size, slots, caching=caching, recurrent=world.recurrent, window=window)
        toy, max_tokens = Toy(self.blocks, version), self.blocks.capacity_tokens
        fingerprint = replace(FINGERPRINT, weights=str(version))
        step_times = StepTimeEstimator.from_warm_up(0.02, 10, 0.04)
        engine = Engine(
            Scheduler(self.blocks, chunk_tokens), toy, toy, step_times, fingerprint, "", VOCAB_SIZE, max_tokens
        )
        engine = replace(engine, stages=stages, runs_ahead=stages == 1 and not world.recurrent and number % 2 == 0)
        engine = replace(engine, speculator=Speculator(toy, engine.scheduler) if number % 3 == 1 else None)
        create_sender = partial(Transfer, world, self)
        tiers, inbox = None, SimulatedInbox(self._wake)
        if caching and (tier := world.tier_for(page_size, version)):
            tiers = RankKvTiers(toy, [tier], partial(worker_on, world, self)), FollowerTiers()
        self.node = NodeStepLoop(role, engine, inbox, role_hooks, create_sender, lambda: self._clock.now, tiers=tiers)
        self.held = HeldStreams(lambda: self._clock.now)
        self.post = self.node.inbox.post
        address = Address("sim", number)
        sizes = page_size, max_tokens, slots, (), address, chunk_tokens
        self._info = NodeInfo(
            f"{role}-{number}",
            role,
            "",
            0,
            fingerprint,
            "",
            *sizes,
            caching=caching,
            weights_version=version,
            recurrent=world.recurrent,
            sliding_window=world.window,
        )
        self.alive, self.frozen_until = True, 0.0
        self._step_s = chance.uniform(0.005, 0.04)
        self._awake = False

    @property
    def info(self):
        return replace(self._info, role=self.node.role_name)

    def _wake(self):
        if not self._awake:
            self._awake = True
            self._clock.after(0, self._turn)

    def _turn(self):
        if not self.alive:
            return
        if self._clock.now < self.frozen_until:
            self._clock.at(self.frozen_until, self._turn)
            return
        self.node.inbox.run_pending(wait_s=0)
        if chunks := self.node.step():
            self._world.tally["reruns"] += sum(chunk.is_rerun for chunk in chunks)
            self._world.tally["steps run ahead"] += self.node.engine.runs_ahead and len(self.node.engine.in_flight)
            self._clock.after(self._step_s, self._turn)
        else:
            self._awake = False
        if self.node.drained:
            self.check_is_empty()
            self._world.tally["drains"] += 1
            self._world.kill(self)

    def check_is_empty(self):
        load = self.node.load_for("")
        held = (
            load.pages.held + (load.window_pages or load.pages).held,
            self.blocks.slots.held,
            load.running,
            load.transfers,
        )
        assert held == (0, 0, 0, 0), f"{self.info.id} leaks (pages, slots, sequences, transfers): {held}"
