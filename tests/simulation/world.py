"""One seed's cluster, requests and faults. `simulate` raises if an invariant breaks.

The dispatcher, the roles, the scheduler, the allocator, the leases and the tiers' bookkeeping are the real ones.
Sockets, threads, disks and the model are not.
Faults come during a storm; after it, every request must end and nothing may be held.
"""

import operator
from collections import Counter

from baton_common.protocol.messages import DrainCommand, FindStreamCommand, StreamPart
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import HandoffMode, LocalPrefillMode, MasterSettings, RoutingPolicyName
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.held_streams import NodeAnswer, latest_outputs
from tests.simulation.clock import Clock
from tests.simulation.link import TIMEOUT_S, Link
from tests.simulation.machine import ROLES, Machine
from tests.simulation.master import Master
from tests.simulation.tier import FlakyTier
from tests.simulation.toy import NOT_FINITE, STOP, true_answer

_STORM_S, _RESUME_S, _PATIENCE_S = 1.5, 0.3, 120.0
_LONGEST_LOG = 40


class SeedFailed(AssertionError):
    pass


def simulate(seed):
    """Returns how often each thing happened."""
    try:
        return World(seed).run()
    except Exception as error:
        raise SeedFailed(f"{error!r}; replay it with: make simulate SEED={seed} SEEDS=1") from error


class World:
    def __init__(self, seed):
        self.clock, self.tally = Clock(seed), Counter()
        self._chance = chance = self.clock.random
        self._gentle = self.clock.chance(0.2)  # only drains and switches, which must cost nothing
        self.recurrent = self.clock.chance(0.3)
        self.window = None if self.recurrent else self.clock.random.choice([None, None, 3, 11])
        self.page_size = chance.choice([None, 1, 2, 4])  # prefixes are copied only among nodes of one page size
        self._tiers = {} if self.clock.chance(0.4) else None
        self._updates_weights = self.clock.chance(0.15)  # nodes that start later have new ones
        self._silences = []  # of KV ports: the one sender that is affected or None for all, the target, and the end
        self._said = [()]  # logs with which later prompts may begin
        self._settings = MasterSettings(
            handoff=chance.choice(list(HandoffMode)),
            selector=chance.choice(list(RoutingPolicyName)),
            local_prefill=chance.choice(list(LocalPrefillMode)),
            auto_balance=self.clock.chance(0.3),
            ttft_slo=chance.choice([0.05, 0.3, 10]),
            itl_slo=chance.choice([0.03, 0.1, 0.3]),
            node_timeout=TIMEOUT_S,
            handoff_timeout=0.8,
            failover_timeout=0.1 if self._updates_weights else chance.choice([0.1, 60]),
        )
        self.machines, self.transfers, self._masters, self._links = [], [], [], []
        for _ in range(chance.choice([1, 1, 2])):
            self._start_master()
        for role in ["prefill", "decode", *chance.choices(ROLES, k=chance.randint(0, 2))]:
            self._start_machine(role)

    def run(self):
        chance = self._chance
        for _ in range(chance.randint(1, 10)):
            self.clock.at(chance.uniform(0, _STORM_S), self._ask)
        gentle = [self._drain, self._drain, self._switch]
        harsh = [self.kill, self.kill, self._freeze, self._cut, self._cut, self._kill_master, self._silence]
        for fault in chance.choices(gentle if self._gentle else gentle + harsh, k=chance.randint(0, 7)):
            self.clock.at(chance.uniform(0.1, _STORM_S), self._strike, fault)

        self.clock.run_until(_STORM_S + _RESUME_S)
        while unfinished := [each for master in self._masters if master.alive for each in master.unfinished]:
            assert self.clock.now < _PATIENCE_S, f"deadlock in {[each.phase.name for each in unfinished]}"
            self.clock.run_until(self.clock.now + 0.25)
        self.clock.run_until(max([self.clock.now, *(end for *_, end in self._silences)]) + 3 * TIMEOUT_S)
        for process in (*self.machines, *self._masters):
            if process.alive:
                process.check_is_empty()
        assert not (self._gentle and self.tally["FailedOver"]), "a drain lost a node's work"
        for link in self._links:
            link.check_index()
        self.tally["cached tokens"] += sum(each.cached_tokens for master in self._masters for each in master.clients)
        self.tally["preemptions"] += sum(machine.node.engine.scheduler.preemptions for machine in self.machines)
        self.tally["tokens loaded"] += sum(machine.node.load_for("").tokens_loaded for machine in self.machines)
        self.tally["answers of new weights"] += sum(
            client.version == 1 for master in self._masters for client in master.clients.values()
        )
        return self.tally

    def tier_for(self, page_size, version):
        return None if self._tiers is None else self._tiers.setdefault((page_size, version), FlakyTier(self))

    def mishap(self):
        """Whether a transfer's connection breaks or alters a byte just now, or a disk fails."""
        return not self._gentle and self.clock.now < _STORM_S and self.clock.chance(0.02)

    def is_silent(self, source, target):
        return any(end > self.clock.now for end in self._silence_ends(source, target))

    def was_faulty(self, source, target):
        return not target.alive or any(self._silence_ends(source, target))

    def dial(self, machine, master):
        if machine.alive and master.alive and not machine.node.draining.is_set():
            self._links.append(Link(self, machine, master))

    def kill(self, machine):
        machine.alive = False
        silently = self.clock.chance(0.2)  # its host went with it
        for link in self._links:
            if link.machine is machine:
                link.cut(silently=silently)
        self.transfers = [transfer for transfer in self.transfers if not transfer.source_died()]
        self.clock.after(self._chance.uniform(0, 1), self._start_machine, machine.info.role)

    def _start_master(self):
        self._masters.append(master := Master(self, len(self._masters), self._settings))
        for machine in self.machines:
            self.dial(machine, master)

    def _start_machine(self, role):
        """The first prefill node, and whatever replaces a node, holds any log. The others may be too small."""
        may_be_small = self.clock.now == 0 and self.machines and self.clock.chance(0.3)
        capacity = self._chance.randint(8, _LONGEST_LOG) if may_be_small else self._chance.randint(_LONGEST_LOG, 120)
        version = int(self._updates_weights and self.clock.now > 0)
        self.machines.append(machine := Machine(self, role, len(self.machines), capacity, version))
        for master in self._masters:
            self.dial(machine, master)

    def _ask(self):
        chance, clock = self._chance, self.clock
        begun = chance.choice(self._said)[: chance.randint(0, 30)]
        prompt = (*begun, *chance.choices(range(1, 29), k=20))[: chance.randint(1, 20)]
        prompt = (*prompt[:-1], NOT_FINITE) if clock.chance(0.03) else prompt
        self._said.append((*prompt, *true_answer(prompt, 0, _LONGEST_LOG)))
        scored = len(prompt) > 1 and clock.chance(0.15)
        log = TokenLog(
            prompt,
            len(prompt) + chance.randint(not scored, 20),
            SamplingParams(),
            frozenset({STOP}),
            cache_salt=chance.choice(["", "", "", "other"]),
            priority=chance.choice([0, 0, -1, 1]),
            tenant=chance.choice(["", "", "a", "b"]),
            open_ended=clock.chance(0.3),
            pending_logprobs=range(1, len(prompt)) if scored else range(0),
            stream=StreamPart(str(len(self._said)), 0),
            choices=chance.choice([1, 1, 2, 4]),
        )
        master = chance.choice([master for master in self._masters if master.alive])
        generation, later = master.submit(log), chance.uniform(0, 0.5)
        if clock.chance(0.1):
            clock.after(later, master.disconnect, generation)
        elif clock.chance(0.2):
            clock.after(later, master.meet_stop_string, generation, chance.randrange(2))
        elif clock.chance(0.1):  # a slow reader
            clock.after(later, master.do, master.dispatcher.pause, [generation])
            clock.after(2 * later, master.do, master.dispatcher.resume, [generation])

    def _strike(self, fault):
        living = [machine for machine in self.machines if machine.alive]
        if victims := [machine for machine in living if machine.blocks.pages.held] or living:
            fault(self._chance.choice(victims))

    def _freeze(self, machine):
        """A second freeze never shortens the first, on which a probe's fate may have been decided."""
        machine.frozen_until = max(machine.frozen_until, self.clock.now + self._chance.uniform(0, 2 * TIMEOUT_S))

    def _silence(self, machine):
        sender = self._chance.choice([None, None, self._chance.choice(self.machines)])
        self._silences.append((sender, machine, self.clock.now + self._chance.uniform(0, 4 * TIMEOUT_S)))

    def _silence_ends(self, source, target):
        return [end for sender, machine, end in self._silences if machine is target and sender in (None, source)]

    def _cut(self, machine):
        if links := [link for link in self._links if link.machine is machine and not link.ended]:
            self._chance.choice(links).cut(silently=self.clock.chance(0.4))

    def _drain(self, machine):
        if machine.node.outbox.masters and not any(link.machine is machine and link.joining for link in self._links):
            machine.post(lambda: machine.node.handle(DrainCommand()))

    def _switch(self, machine):
        master = self._chance.choice([master for master in self._masters if master.alive])
        for node in [node for node in master.dispatcher.registry if node.info.id == machine.info.id]:
            master.do(master.dispatcher.switch_role, node, self._chance.choice(ROLES))

    def _kill_master(self, _):
        master = self._chance.choice([master for master in self._masters if master.alive])
        master.alive = False
        for link in self._links:
            if link.master is master:
                link.cut(silently=self.clock.chance(0.3))
        self._start_master()
        for generation in master.unfinished:
            self.clock.after(self._chance.uniform(0, _RESUME_S), self._resume, master.clients[generation])

    def _resume(self, client):
        """While the nodes that sampled a client's tokens live, they must have all that it has seen."""
        living = [machine for machine in self.machines if machine.alive]
        question = FindStreamCommand(0, client.log.stream.key, whole=True)
        seen = [position - len(client.log.prompt) for position in client.positions.values()]
        held = latest_outputs([NodeAnswer(each.info, each.held.find(question, "")) for each in living], seen)
        if client.samplers <= {machine.info.id for machine in living}:
            lengths = [len(held[choice].token_ids) if choice in held else 0 for choice in client.positions]
            assert all(map(operator.ge, lengths, seen)), f"the nodes hold {lengths} tokens of {seen}"
        master = self._chance.choice([master for master in self._masters if master.alive])
        master.resume(client, {} if client.scored else held)
