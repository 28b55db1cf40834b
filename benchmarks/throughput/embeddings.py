"""Embeds the same texts with Baton, over HTTP, and with sentence-transformers, in this process, on the same cores.

The library must be installed beside Baton, or be on `PYTHONPATH`. It gets each load in one call with its defaults, so
it sorts all the texts by length and pads little. Baton gets it in one request, from one client. They take turns, and
each figure is the median of `ROUNDS` (default 5). `MODELS` lists the models, `LOADS` the loads, and `ARGS` has Baton's
flags.
"""

import base64
import os
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.cluster import chosen, given_flags, serving

MODELS = "sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2"
# The number of calls, the texts in each, and the fewest and most words in a text.
LOADS = {"query": (40, 1, 5, 15), "sentences": (1, 512, 5, 25), "passages": (1, 64, 80, 140)}

Vectors = NDArray[np.float32]


def calls_of(load: str) -> list[list[str]]:
    """Runs of words from Python's manual, which every installation has."""
    words = [word for topic in sorted(topics) for word in topics[topic].split() if word.rstrip(".,").isalpha()]
    (calls, count, fewest, most), draw = LOADS[load], random.Random(0)

    def text() -> str:
        start = draw.randrange(len(words) - most)
        return " ".join(words[start : start + draw.randint(fewest, most)])

    return [[text() for _ in range(count)] for _ in range(calls)]


def embed(client: httpx.Client, texts: list[str]) -> Vectors:
    """Asks for base 64, as the `openai` client does."""
    reply = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply.json()["data"]])


def timed(encode: Callable[[list[str]], Vectors], calls: list[list[str]]) -> tuple[float, Vectors]:
    time.sleep(0.3)  # the other side's threads spin for a moment after their work
    began_at = time.perf_counter()
    vectors = [encode(texts) for texts in calls]
    return time.perf_counter() - began_at, np.concatenate(vectors)


def compare(name: str, load: str, client: httpx.Client, library: Any) -> None:
    calls, sides = calls_of(load), (partial(embed, client), library.encode)
    for side in sides:
        side(calls[0][:32])
    rounds = [[timed(side, calls) for side in sides] for _ in range(int(os.environ.get("ROUNDS", "5")))]
    (_, ours), (_, theirs) = rounds[0]
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    own, other = (len(ours) / median(time_s for time_s, _ in results) for results in zip(*rounds, strict=True))
    tokens = np.mean([len(library.tokenizer(text)["input_ids"]) for texts in calls for text in texts])
    print(f"| {name} | {load} | {tokens:.0f} | {own:.1f} | {other:.1f} | {own / other:.2f}x | {cosines.min():.6f} |")


def main() -> None:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        print("This compares with sentence-transformers; install it with .venv/bin/pip.")
        return
    print("| Model | Load | Tokens a text | Baton, texts/s | sentence-transformers, texts/s | Ratio | Least cosine |")
    print("|---|---|---|---|---|---|---|")
    for name in os.environ.get("MODELS", MODELS).split():
        library = SentenceTransformer(name)
        with serving(name, *given_flags()) as (url, _), httpx.Client(base_url=url, timeout=600) as client:
            for load in chosen("LOADS", LOADS):
                compare(name, load, client, library)


if __name__ == "__main__":
    main()
