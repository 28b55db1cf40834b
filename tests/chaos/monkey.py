"""The chaos monkey: it injects a fault into a node every few seconds and repairs it, always leaving one healthy."""

import itertools
import random
import signal
import time
from collections import Counter

from tests.support.deployment import PATIENCE_S, eventually

NODE_TIMEOUT_S = 2


class ChaosMonkey:
    def __init__(self, cluster, nodes):
        self._cluster, self._nodes = cluster, nodes
        self.survivor = nodes[-1]  # this node is never made to exit, so that a leak in it has time to show
        self._random = random.Random(0)
        self._faults = itertools.cycle([self._kill, self._freeze, self._drain, self._cut, self._stall, self._switch])
        self._repairs = {}
        self.fault_counts = Counter()

    def inject_faults(self, seconds):
        """Injects faults for that long, and returns once every node is healthy again."""
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(self.fault_counts) < 6:
            time.sleep(self._random.uniform(1, 3))
            fault = next(self._faults)
            victim = self._random.choice(eventually(lambda fault=fault: self._victims(fault)))
            self.fault_counts[fault.__name__.lstrip("_")] += 1
            self._repairs[victim] = self._cluster.background.submit(self._inject, fault, victim)
        for repair in self._repairs.values():
            repair.result()

    def _victims(self, fault):
        for node, repair in list(self._repairs.items()):
            if repair.done():
                self._repairs.pop(node).result()
        healthy = [node for node in self._nodes if node not in self._repairs and node.entry]
        spared = self.survivor if fault in (self._kill, self._drain) else None
        return [node for node in healthy if node is not spared] if len(healthy) > 1 else []

    def _inject(self, fault, node):
        fault(node)
        time.sleep(0.5)  # for the master to notice
        eventually(lambda: node.entry)

    def _kill(self, node):
        node.process.kill()
        node.process.wait()
        node.start()

    def _drain(self, node):
        if self._random.random() < 0.5:
            node.process.terminate()
        else:
            result = self._cluster.command("drain", eventually(lambda: node.entry)["id"], "--cluster-token=chaos")
            assert result.returncode == 0, result.stderr
        assert node.process.wait(PATIENCE_S) == 0
        node.start()

    def _switch(self, node):
        """Switches the node's role for a while, and back. On a busy machine the master may drop it meanwhile."""
        entry = eventually(lambda: node.entry)
        other = self._random.choice([role for role in ("prefill", "decode", "unified") if role != entry["role"]])
        for role in (other, entry["role"]):
            arguments = "role", entry["id"], role, "--cluster-token=chaos"
            eventually(lambda arguments=arguments: self._cluster.command(*arguments).returncode == 0)
            self._wait_around_the_timeout()

    def _freeze(self, node):
        node.process.send_signal(signal.SIGSTOP)
        self._wait_around_the_timeout()
        node.process.send_signal(signal.SIGCONT)

    def _cut(self, node):
        node.kv.cut()
        node.link.cut()

    def _stall(self, node):
        with node.link.holding(), node.kv.holding():
            self._wait_around_the_timeout()

    def _wait_around_the_timeout(self):
        time.sleep(self._random.uniform(0.5, 2) * NODE_TIMEOUT_S)
