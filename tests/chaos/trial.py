"""2+2 nodes under load and under injected faults. No request may fail or differ, and nothing may leak."""

import gc
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from kv_transfer.transport.ring_buffer import IDLE_RINGS
from tests.chaos.monkey import NODE_TIMEOUT_S, ChaosMonkey
from tests.chaos.workload import Clients, result_of
from tests.support.deployment import eventually
from tests.support.transfers import ring_descriptors
from tests.support.wired import WiredNode

_NODES = [("prefill", "--kv-transport=tcp"), ("prefill", "--page-size=8"), ("decode", "--page-size=16"), ("decode",)]


@dataclass
class ChaosResult:
    requests: int
    migrations: int
    pss_bytes: list  # memory of the master and of each node, after a fifth of the time and at the end


def run_trial(cluster, reference, seconds, distinct_requests):
    expected = list(reference.background.map(lambda seed: result_of(reference, seed), range(distinct_requests)))
    with ExitStack() as stack:
        # Every node's link is relayed by this process, so a collection of its large heap would silence all at once.
        gc.freeze()
        stack.callback(gc.unfreeze)
        timeouts = f"--node-timeout={NODE_TIMEOUT_S}", "--handoff-timeout=3"
        master = cluster.master(*timeouts, "--local-prefill=auto", "--cluster-token=chaos")
        flags = "--kv-tokens=2048", "--cluster-token=chaos"  # so small that streams are pre-empted
        nodes = [stack.enter_context(WiredNode(cluster, *node, *flags)) for node in _NODES]
        cluster.wait_for_nodes(len(nodes))
        clients, monkey, pss_bytes = Clients(cluster, expected), ChaosMonkey(cluster, nodes), []

        def processes():
            return [psutil.Process(process.pid) for process in (master, *(node.process for node in nodes))]

        def open_resources():
            """Counts open descriptors and files in /dev/shm. Short-lived ones, even another program's, may show."""
            cluster.wait_until_clean()
            held = Counter(dict(enumerate(_descriptors(process, cluster.port) for process in processes())))
            return held + Counter(Path("/dev/shm").iterdir())

        at_first = open_resources()
        for share in (0.2, 0.8):
            with clients:
                monkey.inject_faults(share * seconds)
            assert not clients.problems, clients.problems[:10]
            eventually(lambda: open_resources() <= at_first)
            pss_bytes.append([process.memory_full_info().pss for process in processes()])

    counters = "kv_transfers", "kv_transfer_failures", "failovers", "moves", "preemptions", "local_prefills"
    counters += "cached_tokens", "role_switches"
    counts = {name: int(cluster.metric(f"{name}_total")) for name in counters}
    print(f"{len(clients.answered)} requests, of which none failed or differed\n{dict(monkey.fault_counts)}\n{counts}")
    assert min(counts["kv_transfers"], counts["failovers"], counts["cached_tokens"], counts["role_switches"]) > 0
    return ChaosResult(len(clients.answered), counts["moves"], pss_bytes)


def _descriptors(process, master_port):
    """Counts a process's descriptors, except the clients' keep-alive connections and a node's idle ring buffers."""
    descriptors = {int(link.name) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    descriptors -= {each.fd for each in process.net_connections() if each.laddr.port == master_port}
    return len(descriptors) - min(ring_descriptors(process.pid), 2 * IDLE_RINGS)
