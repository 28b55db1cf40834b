"""2+2 nodes under load and under injected faults. No request may fail or differ, and nothing may leak."""

import gc
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from kv_transfer.transport.ring_buffer import IDLE_RINGS
from tests.chaos.monkey import NODE_TIMEOUT_S, ChaosMonkey
from tests.chaos.workload import Clients, result_of
from tests.support.deployment import eventually
from tests.support.small_disk import small_disk
from tests.support.transfers import ring_descriptors
from tests.support.wired import WiredNode

# Prefixes are copied only among nodes of one page size.
_NODES = [("prefill", "--kv-transport=tcp"), ("prefill", "--page-size=8"), ("decode", "--page-size=16"), ("decode",)]


@dataclass
class ChaosResult:
    counts: Counter
    pss_bytes: list  # memory of the master and of each node, after a fifth of the requests and at the end


def run_trial(cluster, reference, requests, distinct_requests):
    expected = list(reference.background.map(lambda seed: result_of(reference, seed), range(distinct_requests)))
    with ExitStack() as stack:
        # Every node's link is relayed by this process, so a collection of its large heap would silence all at once.
        gc.freeze()
        stack.callback(gc.unfreeze)
        timeouts = f"--node-timeout={NODE_TIMEOUT_S}", "--handoff-timeout=3"
        # With so tight an ITL SLO, even this model's streams are worth a replica.
        start_master = partial(
            cluster.master, *timeouts, "--local-prefill=auto", "--itl-slo=0.01", "--cluster-token=chaos"
        )
        (mount_point := cluster.folder / "disk").mkdir()
        disk = stack.enter_context(small_disk(mount_point, megabytes=32))
        kv_folder = (disk or mount_point) / "kv"
        flags = "--kv-tokens=2048", "--cluster-token=chaos"  # so small that streams are pre-empted
        flags += f"--kv-cache-dir={kv_folder}", "--kv-cache-gb=0.02"
        nodes = [stack.enter_context(WiredNode(cluster, *node, *flags)) for node in _NODES]
        monkey = ChaosMonkey(cluster, start_master, nodes, kv_folder, disk)
        cluster.wait_for_nodes(len(nodes))
        clients, pss_bytes = Clients(cluster, expected), []

        def processes():
            return [psutil.Process(process.pid) for process in (monkey.master, *(node.process for node in nodes))]

        def open_resources():
            """Counts open descriptors and files in /dev/shm. Short-lived ones, even another program's, may show."""
            cluster.wait_until_clean()
            held = Counter(dict(enumerate(_descriptors(process, cluster.port) for process in processes())))
            return held + Counter(Path("/dev/shm").iterdir())

        at_first = open_resources()
        # The last master is spared, so that a leak in it has time to show.
        for share, spare_master in (0.2, False), (0.7, False), (1, True):
            with clients:
                monkey.inject_faults(
                    lambda share=share: len(clients.answered) >= share * requests, spare_master=spare_master
                )
            assert not clients.problems, clients.problems[:10]
            eventually(lambda: open_resources() <= at_first)
            pss_bytes.append([process.memory_full_info().pss for process in processes()])

    counts = monkey.counts + Counter(resumes=cluster.resumes)
    print(f"{len(clients.answered)} requests, of which none failed or differed")
    print(dict(monkey.fault_counts), dict(counts), sep="\n")
    assert min(counts["kv_transfers"], counts["failovers"], counts["cached_tokens"], counts["role_switches"]) > 0
    return ChaosResult(counts, pss_bytes[::2])


def _descriptors(process, master_port):
    """Counts a process's descriptors, except the clients' keep-alive connections and a node's idle ring buffers."""
    descriptors = {int(link.name) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
    descriptors -= {each.fd for each in process.net_connections() if each.laddr.port == master_port}
    return len(descriptors) - min(ring_descriptors(process.pid), 2 * IDLE_RINGS)
