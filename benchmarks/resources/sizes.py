"""How a request's cost grows with its size, and whether other streams notice: `make bench-sizes`.

The model is the default one's tokenizer on one small layer, so that the server's own work shows and not
the model's. It needs Linux.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import httpx
import psutil

from benchmarks.cluster import serving
from benchmarks.small_model import save_small_model

REPEATS = 3
_SENTENCE = "The quick brown fox jumps over the lazy dog. "  # ten tokens
_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_HELLO = [{"role": "user", "content": "Hello"}]
_fresh = count()  # makes every schema new, so that none hits the grammar cache


def _schema(properties: int) -> dict[str, Any]:
    names = [f"field_{next(_fresh)}" for _ in range(properties)]
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def _tools(number: int) -> dict[str, Any]:
    tools = [{"function": {"name": f"tool_{i}", "parameters": _schema(3)}} for i in range(number)]
    return {"messages": _HELLO, "tools": tools, "tool_choice": "required"}


# For each thing that can grow: the route, a usual size, and a function that builds a body of a given size.
CASES: dict[str, tuple[str, int, Callable[[int], dict[str, Any]]]] = {
    "tokens of text to count": ("/tokenize", 20_000, lambda n: {"prompt": _SENTENCE * (n // 10)}),
    "messages to count": ("/tokenize", 1000, lambda n: {"messages": _HELLO * n}),
    "bytes in an unknown field": (_COMPLETE, 1_500_000, lambda n: {"prompt": "a", "x": "a" * n}),
    "prompts": (_COMPLETE, 200, lambda n: {"prompt": [_SENTENCE] * n}),
    "choices of 32 tokens": (_COMPLETE, 12, lambda n: {"prompt": "a", "n": n, "max_tokens": 32}),
    "stop strings, 200 tokens": (_COMPLETE, 6, lambda n: {"prompt": "a", "stop": ["\1" * 1000] * n, "max_tokens": 200}),
    "biased tokens": (_COMPLETE, 4000, lambda n: {"prompt": "a", "logit_bias": dict.fromkeys(range(n), 1)}),
    "echoed tokens, 20 alternatives": (_COMPLETE, 800, lambda n: {"prompt": [9] * n, "echo": True, "logprobs": 20}),
    "schema properties": (_COMPLETE, 300, lambda n: {"prompt": "a", "structured_outputs": {"json": _schema(n)}}),
    "required tools": (_CHAT, 12, _tools),
}


def peak_mb(process: psutil.Process, *, reset: bool = False) -> float:
    if reset:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


@contextmanager
def neighbour(client: httpx.Client) -> Iterator[list[float]]:
    """Runs another stream during the block, and yields the arrival times of its tokens."""
    times, started, done = list[float](), threading.Event(), threading.Event()

    def listen() -> None:
        request = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True, "stream": True}
        with client.stream("POST", _COMPLETE, json=request) as reply:
            for _ in reply.iter_lines():
                times.append(perf_counter())
                started.set()
                if done.is_set():
                    return

    (listener := threading.Thread(target=listen)).start()
    started.wait()
    yield times
    done.set()
    listener.join()


def seconds_for(client: httpx.Client, route: str, body: dict[str, Any]) -> float:
    data = json.dumps({"max_tokens": 2, "ignore_eos": True, **body} if route != "/tokenize" else body)
    began = perf_counter()
    client.post(route, content=data).raise_for_status()
    return perf_counter() - began


def measure(model: str, route: str, usual: int, body: Callable[[int], dict[str, Any]]) -> str:
    """Measures one row on a new cluster, whose master has no freed memory to reuse."""
    with serving(model) as (url, pid), httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        master = next(child for child in psutil.Process(pid).children() if "master" in child.cmdline())
        seconds_for(client, route, body(1))
        before_mb, times, peaks = peak_mb(master, reset=True), [], []
        for size in (usual, 10 * usual):
            times.append(median(seconds_for(client, route, body(size)) for _ in range(REPEATS)))
            peaks.append(peak_mb(master) - before_mb)
        with neighbour(client) as token_times:
            seconds_for(client, route, body(10 * usual))
    pause_s = max(later - earlier for earlier, later in pairwise(token_times))
    return (
        f"{usual:,} | {times[0] * 1000:.0f} ms | {times[1] * 1000:.0f} ms | {times[1] / times[0]:.1f}x | "
        f"{peaks[0]:.0f} MB | {peaks[1]:.0f} MB | {pause_s * 1000:.0f} ms"
    )


def main() -> None:
    print("| What grows | Size | Time | At ten times | Ratio | Memory | At ten times | Longest gap |")
    print("|---" * 8 + "|")
    with TemporaryDirectory() as model:
        save_small_model(model)
        for name, case in CASES.items():
            print(f"| {name} | {measure(model, *case)} |", flush=True)


if __name__ == "__main__":
    main()
