"""What an image costs SmolVLM in TTFT, and a stream beside it in ITL: `make bench-pictures`."""

import base64
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import pairwise
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
from PIL import Image

import baton

MODEL, ROUNDS, QUIET_S = "HuggingFaceTB/SmolVLM-256M-Instruct", 3, 3.0


def random_image(detail: str) -> dict[str, Any]:
    Image.frombytes("RGB", (640, 480), os.urandom(640 * 480 * 3)).save(file := BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def first_token_s(llm: baton.LLM, image: dict[str, Any], text: str) -> float:
    began_at = perf_counter()
    llm.chat([{"role": "user", "content": [image, {"type": "text", "text": text}]}], max_tokens=2)
    return perf_counter() - began_at


def gaps_s(llm: baton.LLM, meanwhile: Callable[[], object]) -> list[float]:
    """The gaps between the tokens of one stream, for as long as `meanwhile` runs."""
    times: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        other: Future[Any] | None = None
        for _ in llm.stream("Count.", max_tokens=4000, ignore_eos=True):
            times.append(perf_counter())
            if (other := other or thread.submit(meanwhile)).done():
                break
    return [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    print("| | Low detail | 13 tiles | A second question | ITL alone, p50 and p99 | ITL beside tiles, and longest |")
    print("|---|---|---|---|---|---|")
    for name, split in {"1+1": 1, "unified": 0}.items():
        with baton.LLM(MODEL, prefill=split, decode=split, unified=1 - split) as llm:
            rounds, alone, beside = [], list[float](), list[float]()
            for _ in range(ROUNDS):
                low, tiled = random_image("low"), random_image("high")
                requests = (low, "What?"), (tiled, "What?"), (tiled, "Why?")
                rounds.append([first_token_s(llm, *request) for request in requests])
                alone += gaps_s(llm, partial(sleep, QUIET_S))
                beside += gaps_s(llm, partial(first_token_s, llm, random_image("high"), "What?"))
        waits = [f"{median(column):.2f} s" for column in zip(*rounds, strict=True)]
        gaps = [np.percentile(alone, (50, 99)), np.percentile(beside, (50, 99, 100))]
        cells = [name, *waits, *(", ".join(f"{1e3 * s:.0f}" for s in each) + " ms" for each in gaps)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
