"""A node's websocket to a master. Each end learns of a break in its own time, or only from the silence."""

from functools import partial

from baton_common.protocol.messages import KvPortProbeResult, ProbeKvPorts
from baton_common.protocol.prefix_hash import stored_name
from pd_master.cluster.registry import NodeRecord
from tests.simulation.clock import Pipe

HEARTBEAT_S, TIMEOUT_S = 0.25, 1.0


class Link:
    def __init__(self, world, machine, master):
        self._world, self._clock, self.machine, self.master = world, world.clock, machine, master
        self._up, self._down = Pipe(self._clock), Pipe(self._clock)
        self._record = None
        self._attached = self.ended = False
        machine.post(lambda: self._up.send(self._register, machine.node.load_for(master.id)))

    @property
    def joining(self):
        return not (self._attached or self.ended)

    def command(self, command):
        if isinstance(command, ProbeKvPorts):
            self._down.send(self._probe, command)
        else:
            self._down.send(self._relay_command, command)

    def close(self):
        """The master closes its end."""
        self._down.send(self._end_on_node)

    def cut(self, *, silently=False):
        if not self._up.broken:
            self._up.broken = self._down.broken = True
            self._clock.after(TIMEOUT_S if silently else self._clock.latency(), self._end_on_node)
            if not silently:
                self._clock.after(self._clock.latency(), lambda: self._record and self.master.leave(self._record))

    def check_index(self):
        if self._attached and not self._up.broken:
            pooled = {name for allocator in self.machine.blocks.allocators for name in allocator.index}
            reported = {name for name in self._record.cached if not name.endswith(stored_name(""))}
            assert reported == pooled, "the master's index is wrong at rest"

    def _relay_command(self, command):
        self.machine.held.note_command(command)
        self.machine.post(partial(self.machine.node.handle, command))

    def _relay_report(self, report):
        self.machine.held.note_report(report)
        self._up.send(self.master.on_report, self._record, report)

    def _probe(self, probe):
        """A frozen host answers when it thaws, if the prober waits so long."""
        clock, (address,) = self._clock, probe.addresses
        target = self._world.machines[address.port]
        wait_s = max(0.0, target.frozen_until - clock.now) + clock.latency()
        fails = wait_s > probe.timeout_s or not target.alive or self._world.is_silent(self.machine, target)
        done_at = max(clock.now + (probe.timeout_s if fails else wait_s), self.machine.frozen_until)
        result = KvPortProbeResult(probe.node, "timed out" if fails else None)
        clock.at(done_at, self._up.send, self.master.on_probe_result, self._record, result)

    def _register(self, load):
        self._record = NodeRecord(self.machine.info, load, self._clock.now)
        self._down.send(self._acknowledge)
        self.master.join(self._record, self)

    def _acknowledge(self):
        self.machine.post(partial(self.machine.node.outbox.attach, self.master.id, self._relay_report))
        self._attached = True
        self._clock.every(HEARTBEAT_S, self._ask_for_heartbeat)

    def _ask_for_heartbeat(self):
        self.machine.node.outbox.heartbeat_due = True
        self.machine.post(lambda: None)
        return not self.ended

    def _end_on_node(self):
        if not self.ended:
            self.ended = self._up.broken = self._down.broken = True
            if self._attached:
                self.machine.held.detach(self.master.id)
                self.machine.post(partial(self.machine.node.forget, self.master.id))
            self._clock.after(self._clock.latency(), self._world.dial, self.machine, self.master)
