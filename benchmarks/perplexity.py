"""What quantization costs on the text file in `TEXT`: `make bench-perplexity`.

As in llama-perplexity, the text is cut into windows, and the second half of each is scored. `WINDOWS` is the most
to score, and `MODEL` the model. `VARIANTS` chooses among none, int8, int4 and kv-int8, and `GGUF` may add files of the
same model; both have spaces between. The rise is over the first row.
"""

import math
import os
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import httpx

from benchmarks.cluster import chosen, given_model, serving, weight_bytes

WINDOWS, WINDOW_TOKENS = 80, 512
VARIANTS = {
    "none": "--quantization=none",
    "int8": "--quantization=int8",
    "int4": "--quantization=int4",
    "kv-int8": "--kv-cache-dtype=int8",
}


class TextScores(NamedTuple):
    token_ids: list[int]  # of the whole text
    logprobs: list[float]
    weight_bytes: int


def measure(text: str, windows: int, *flags: str) -> TextScores:
    with serving("--unified=1", *flags) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        token_ids = http.post("/tokenize", json={"prompt": text}).raise_for_status().json()["tokens"]
        if len(token_ids) < WINDOW_TOKENS:
            sys.exit(f"TEXT has {len(token_ids)} tokens, and a window needs {WINDOW_TOKENS}.")
        logprobs = []
        for window in range(min(windows, len(token_ids) // WINDOW_TOKENS)):
            prompt = token_ids[window * WINDOW_TOKENS :][:WINDOW_TOKENS]
            reply = http.post("/v1/completions", json={"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 0})
            (choice,) = reply.raise_for_status().json()["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][WINDOW_TOKENS // 2 + 1 :]
        return TextScores(token_ids, logprobs, weight_bytes(http.get("/model").raise_for_status().json()))


def main() -> None:
    if "TEXT" not in os.environ:
        print("Perplexity is left out, since TEXT names no file.")
        return
    text, windows = Path(os.environ["TEXT"]).read_text(), int(os.environ.get("WINDOWS") or WINDOWS)
    variants = {name: [given_model(), VARIANTS[name]] for name in chosen("VARIANTS", VARIANTS)}
    variants |= {Path(file).name: [file] for file in os.environ.get("GGUF", "").split()}
    first = None
    for name, arguments in variants.items():  # a row takes minutes, so each is printed at once
        scores = measure(text, windows, *arguments)
        if first is None:
            first = scores
            print(f"| {len(first.logprobs):,} tokens | Weights | Perplexity | Rise | Same token ids |\n|{'---|' * 5}")
        size = f"{scores.weight_bytes / 1e6:,.0f} MB" if scores.weight_bytes else ""
        loss, is_same = -fmean(scores.logprobs), scores.token_ids == first.token_ids
        rise = math.expm1(loss + fmean(first.logprobs))
        print(f"| {name} | {size} | {math.exp(loss):.3f} | {rise:.2%} | {is_same} |", flush=True)


if __name__ == "__main__":
    main()
