"""What quantization costs on the text file in `TEXT`: `python -m benchmarks.perplexity`.

As in llama-perplexity, the text is cut into windows, and the second half of each is scored. `GGUF` may list files of
the same model, with spaces between.
"""

import math
import os
from pathlib import Path
from statistics import fmean

import httpx

from benchmarks.cluster import serving

WINDOWS, WINDOW_TOKENS = 80, 512


def measure(text: str, *flags: str) -> tuple[list[int], list[float]]:
    """The text's token ids, and the scores."""
    with serving("--unified=1", *flags) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        token_ids = http.post("/tokenize", json={"prompt": text}).raise_for_status().json()["tokens"]
        scores = []
        for window in range(min(WINDOWS, len(token_ids) // WINDOW_TOKENS)):
            prompt = token_ids[window * WINDOW_TOKENS :][:WINDOW_TOKENS]
            reply = http.post("/v1/completions", json={"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 0})
            scores += reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][
                WINDOW_TOKENS // 2 + 1 :
            ]
    return token_ids, scores


def main() -> None:
    if "TEXT" not in os.environ:
        print("Perplexity is left out, since TEXT names no file.")
        return
    text = Path(os.environ["TEXT"]).read_text()
    variants = {name: f"--quantization={name}" for name in ("none", "int8", "int4")}
    variants |= {Path(file).name: file for file in os.environ.get("GGUF", "").split()}
    results = {name: measure(text, flag) for name, flag in variants.items()}
    original_ids, original_scores = results["none"]
    print(f"| {len(original_scores):,} tokens | Perplexity | Rise | Same token ids |\n|---|---|---|---|")
    for name, (token_ids, scores) in results.items():
        rise = math.expm1(fmean(original_scores) - fmean(scores))
        print(f"| {name} | {math.exp(-fmean(scores)):.3f} | {rise:.2%} | {token_ids == original_ids} |")


if __name__ == "__main__":
    main()
