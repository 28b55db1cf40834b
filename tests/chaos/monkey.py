"""The chaos monkey: every few seconds it injects a fault, and repairs it. One node is always left healthy."""

import itertools
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress

import httpx

from tests.support.deployment import PATIENCE_S, eventually
from tests.support.small_disk import filled

NODE_TIMEOUT_S = 2
COUNTERS = "kv_transfers", "kv_transfer_failures", "failovers", "moves", "preemptions", "local_prefills"
COUNTERS += "cached_tokens", "role_switches", "tokens_loaded", "kv_copy_bytes"


class ChaosMonkey:
    def __init__(self, cluster, start_master, nodes, kv_folder, disk):
        """`disk` is the small file system of `kv_folder`, or None if it is on the machine's own."""
        self._cluster, self._start_master, self._nodes = cluster, start_master, nodes
        self._kv_folder, self._disk = kv_folder, disk
        self.survivor = nodes[-1]  # this node is never made to exit, so that a leak in it has time to show
        self.master = start_master()
        self._random = random.Random(0)
        self._node_faults = [self._kill, self._freeze, self._drain, self._cut, self._stall, self._switch]
        self._disk_faults = [self._damage_disk, *[self._fill_disk] * bool(disk)]
        self._faults = itertools.cycle([*self._node_faults, *self._disk_faults, self._kill_master])
        self._repairs = {}
        self._earlier_counts = Counter()
        self.fault_counts = Counter()

    @property
    def counts(self):
        """The metrics of all masters so far."""
        metrics = self._cluster.metrics()
        return self._earlier_counts + Counter({name: int(metrics.sum(f"{name}_total")) for name in COUNTERS})

    def inject_faults(self, is_done, *, spare_master=False):
        """Injects faults until it is done and has used each, and returns once all is healthy again."""
        while not is_done() or "kill_master" not in self.fault_counts:
            time.sleep(self._random.uniform(0.7, 2))
            if (fault := next(self._faults)) in self._node_faults:
                victim = self._random.choice(eventually(lambda fault=fault: self._victims(fault)))
                self._repairs[victim] = self._cluster.background.submit(self._inject, fault, victim)
            elif fault in self._disk_faults or not spare_master:
                fault()
            else:
                continue
            self.fault_counts[fault.__name__.lstrip("_")] += 1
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
            node_id, outages = eventually(lambda: node.entry)["id"], self._cluster.outages
            result = self._cluster.command("drain", node_id, "--cluster-token=chaos")
            if result.returncode:
                assert self._cluster.outages != outages, result.stderr
                node.process.terminate()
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

    def _kill_master(self):
        """Nodes may be down or frozen meanwhile."""

        def is_ready():
            with suppress(httpx.TransportError):
                return self._cluster.http.get("/health").is_success

        self._earlier_counts = self.counts
        self._cluster.outages += 1
        self.master.kill()
        self.master.wait()
        self.master = self._start_master()
        eventually(is_ready)
        self._cluster.outages += 1

    def _damage_disk(self):
        files = list(self._kv_folder.glob("kv-*/*"))
        for file in self._random.sample(files, len(files) // 4):
            with suppress(OSError), file.open("r+b") as opened:
                opened.seek(self._random.randrange(1000))
                opened.truncate() if self._random.random() < 0.3 else opened.write(b"damage")
        if self._random.random() < 0.2:
            shutil.rmtree(self._kv_folder, ignore_errors=True)

    def _fill_disk(self):
        with filled(self._disk):
            time.sleep(1)

    def _wait_around_the_timeout(self):
        time.sleep(self._random.uniform(0.5, 2) * NODE_TIMEOUT_S)
