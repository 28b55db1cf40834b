"""What a picture costs SmolVLM, and the stream that runs beside it: `python -m benchmarks.pictures`."""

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


def fresh_picture(detail: str) -> dict[str, Any]:
    Image.frombytes("RGB", (640, 480), os.urandom(640 * 480 * 3)).save(file := BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def first_token_s(llm: baton.LLM, picture: dict[str, Any], question: str) -> float:
    began_at = perf_counter()
    llm.chat([{"role": "user", "content": [picture, {"type": "text", "text": question}]}], max_tokens=2)
    return perf_counter() - began_at


def gaps_s(llm: baton.LLM, meanwhile: Callable[[], object]) -> list[float]:
    """Of one stream, for as long as the other work takes."""
    times: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        other: Future[Any] | None = None
        for _ in llm.stream("Count.", max_tokens=4000, ignore_eos=True):
            times.append(perf_counter())
            if (other := other or thread.submit(meanwhile)).done():
                break
    return [later - sooner for sooner, later in pairwise(times)]


def main() -> None:
    print(
        "| | Low detail | 13 tiles | A second question | Gap alone, p50 and p99 | Gap beside the tiles, and longest |"
    )
    print("|---|---|---|---|---|---|")
    for name, split in {"1+1": 1, "unified": 0}.items():
        with baton.LLM(MODEL, prefill=split, decode=split, unified=1 - split) as llm:
            rounds, alone, beside = [], list[float](), list[float]()
            for _ in range(ROUNDS):
                questions = [
                    (fresh_picture("low"), "What?"),
                    (tiled := fresh_picture("high"), "What?"),
                    (tiled, "Why?"),
                ]
                rounds.append([first_token_s(llm, *question) for question in questions])
                alone += gaps_s(llm, partial(sleep, QUIET_S))
                beside += gaps_s(llm, partial(first_token_s, llm, fresh_picture("high"), "What?"))
        waits = [f"{median(column):.2f} s" for column in zip(*rounds, strict=True)]
        gaps = [np.percentile(alone, (50, 99)), np.percentile(beside, (50, 99, 100))]
        print(
            "|", " | ".join([name, *waits, *(", ".join(f"{1e3 * s:.0f}" for s in each) + " ms" for each in gaps)]), "|"
        )


if __name__ == "__main__":
    main()
