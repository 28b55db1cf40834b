"""Servers as `baton bench` measures them: clusters of the benchmark's own, and peers that already run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from baton.bench.subject import Subject
from baton.client.server import Server
from benchmarks.cluster import serving

_SILENCE_S = 600


@contextmanager
def own(name: str, *flags: str) -> Iterator[Subject]:
    with serving(*flags) as (url, _):
        yield Subject(name, Server(url), {}, _SILENCE_S)


def peers(variable: str = "PEER") -> list[Subject]:
    """The variable lists them as `[NAME=]URL`, with spaces between."""
    named = (given.rpartition("=") for given in os.environ.get(variable, "").split())
    return [Subject(name or url, Server(url), {}, _SILENCE_S) for name, _, url in named]
