"""Servers as `baton bench` measures them: clusters of the benchmark's own, and peers that already run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from baton.bench.target import BenchTarget
from baton.client.api_client import ApiClient
from benchmarks.cluster import serving

_SILENCE_S = 600


@contextmanager
def own(name: str, *flags: str) -> Iterator[BenchTarget]:
    with serving(*flags) as (url, _):
        yield BenchTarget(name, ApiClient(url), {}, _SILENCE_S)


def peers(variable: str = "PEER") -> list[BenchTarget]:
    """The variable lists them as `[NAME=]URL`, with spaces between."""
    named = (given.rpartition("=") for given in os.environ.get(variable, "").split())
    return [BenchTarget(name or url, ApiClient(url), {}, _SILENCE_S) for name, _, url in named]
