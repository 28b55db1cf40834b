"""What the benchmarks share: the clusters that they start, the peers that they compare with, and their metrics."""

import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from baton.bench.target import BenchTarget
from baton.client.api_client import ApiClient
from baton_common.protocol.messages import Address
from baton_common.settings import DEFAULT_MODEL


def given_model() -> str:
    """`MODEL`, or else the one that `baton serve` would take."""
    return os.environ.get("MODEL") or os.environ.get("BATON_MODEL") or DEFAULT_MODEL


def given_flags() -> list[str]:
    return shlex.split(os.environ.get("ARGS", ""))


def chosen(variable: str, known: Collection[str]) -> list[str]:
    """The names that an environment variable lists, with spaces between, or else all that are known."""
    names = os.environ.get(variable, "").split() or list(known)
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"{variable} has {unknown[0]}; choose among {', '.join(known)}, with spaces between.")
    return names


@contextmanager
def serving(*flags: str) -> Iterator[tuple[str, int]]:
    """Runs `baton serve`, and yields its URL and its launcher's process id once it is ready.

    Random prompts make a model repeat itself, which would flatter n-gram drafts. So they are off unless a flag asks.
    """
    command = [sys.executable, "-m", "baton", "serve", "--port=0", "--log-level=warning", "--speculative=none", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            address = next(filter(None, (re.search(r"http://\S+", line) for line in launcher.stdout)), None)
            if address is None:
                sys.exit("baton serve did not start")
            yield address.group(), launcher.pid
        finally:
            launcher.terminate()


def target_at(name: str, url: str) -> BenchTarget:
    return BenchTarget(name, ApiClient(url), {}, idle_timeout_s=3600)  # a long prefill is silent for many minutes


@contextmanager
def baton_target(name: str, *flags: str) -> Iterator[BenchTarget]:
    with serving(*flags) as (url, _):
        yield target_at(name, url)


def peers() -> list[BenchTarget]:
    """The running servers that `PEER` lists, as `[NAME=]URL` with spaces between."""
    named = (given.rpartition("=") for given in os.environ.get("PEER", "").split())
    return [target_at(name or url, url) for name, _, url in named]


def weight_bytes(model: dict[str, Any]) -> int:
    """The size of one node's weights, in the reply of /model. It is 0 for an external engine, which does not tell."""
    return sum(rank["weight_bytes"] for rank in model["nodes"][0]["ranks"])


def free_address() -> Address:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Address(*probe.getsockname())


def metric_total(metrics: str, name: str, **labels: str) -> float:
    """The sum of a metric's samples with these labels, in the text of /metrics."""
    samples = (sample for family in text_string_to_metric_families(metrics) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
