"""What a slow link adds to the wait for a long prompt's second token: `make bench-link`.

The master, prefill and decode each have a network namespace, so this needs root. The second token is the first that
the decode node generates, and so the first that waits for the KV. Run as a module, it takes a MODEL.
"""

import json
import os
import random
import secrets
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from statistics import median
from typing import Any

from baton_common.checkpoint import Checkpoint
from baton_common.settings import DEFAULT_MODEL, ModelSettings
from baton_common.system.host import usable_cores
from benchmarks.cluster import metric_total
from benchmarks.namespaces import NamespaceHost, NamespaceNetwork, why_unavailable

ROUNDS, PROMPT_TOKENS, MBIT_PER_S = 5, 2000, 100
_PORT = 8000


class NetnsCluster(NamespaceNetwork):
    def start(self, model: str, prefill_threads: int) -> None:
        self._environment = os.environ | {"BATON_MODEL": model, "BATON_CLUSTER_TOKEN": secrets.token_hex(16)}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._master, prefill, self.decode = self.add_host(), self.add_host(), self.add_host()
        self._run(self._master, "master", f"--host={self._master.address}", f"--port={_PORT}", "--local-prefill=never")
        flags = f"--master=http://{self._master.address}:{_PORT}", "--kv-transport=tcp", "--kv-tokens=4096"
        self._run(prefill, "prefill", *flags, f"--advertise={prefill.address}", f"--threads={prefill_threads}")
        self._run(self.decode, "decode", *flags, f"--advertise={self.decode.address}")
        while not self._is_ready():
            if any(process.poll() is not None for process in self._processes):
                sys.exit("the cluster did not start")
            time.sleep(0.2)

    def second_token_s(self) -> float:
        prompt = random.choices(range(256), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": 2, "ignore_eos": True, "cache_salt": secrets.token_hex(8)}
        transfers, began_at = self._transfers(), time.perf_counter()
        self._request("/v1/completions", body)
        waited_s = time.perf_counter() - began_at
        assert self._transfers() == transfers + 1, "the KV did not cross the link"
        return waited_s

    def _run(self, host: NamespaceHost, *arguments: str) -> None:
        command = [*host.prefix, sys.executable, "-m", "baton", *arguments, "--log-level=warning"]
        process = self.enter_context(subprocess.Popen(command, env=self._environment, stdout=subprocess.DEVNULL))
        self.callback(process.kill)
        self._processes.append(process)

    def _is_ready(self) -> bool:
        with suppress(ConnectionError):
            return len(json.loads(self._request("/cluster"))["nodes"]) == 2
        return False

    def _transfers(self) -> float:
        return metric_total(self._request("/metrics"), "baton_kv_transfers_total")

    def _request(self, path: str, body: Any = None) -> str:
        with closing(HTTPConnection(self._master.address, _PORT)) as connection:
            connection.sock = self._master.socket()
            connection.sock.connect((self._master.address, _PORT))
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            return reply.read().decode()


def measure(model: str, prefill_threads: int) -> tuple[float, float]:
    """The median time to the second token, on the unshaped link and on the slow one."""
    waits_s: dict[int | None, list[float]] = {None: [], MBIT_PER_S: []}
    with NetnsCluster() as cluster:
        cluster.start(model, prefill_threads)
        cluster.second_token_s()  # the pools' memory is committed on first use
        for rate in [*waits_s] * ROUNDS:
            cluster.decode.shape(rate)
            waits_s[rate].append(cluster.second_token_s())
    return median(waits_s[None]), median(waits_s[MBIT_PER_S])


def main(model: str = DEFAULT_MODEL) -> None:
    if reason := why_unavailable():
        print(f"Not measured: {reason}")
        return
    checkpoint = Checkpoint(ModelSettings(model))
    assert checkpoint.weight_files  # this downloads the weights now, since no namespace has a route out
    print(f"| Prefill's threads | Unshaped link | {MBIT_PER_S} Mbit/s | Added |\n|---|---|---|---|")
    for threads in sorted({1, usable_cores()}):
        free_s, slow_s = measure(str(checkpoint.gguf_file or checkpoint.folder), threads)
        print(f"| {threads} | {free_s:.2f} s | {slow_s:.2f} s | {slow_s / free_s - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
