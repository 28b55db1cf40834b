"""The definition of sampling and of logprobs, in plain NumPy. The backends' kernels follow it.

Sampling is Gumbel-max, with no state. Each token gets a uniform number, hashed from (seed, choice, position, token id),
and the token with the largest `weight / -log(uniform)` wins, the lowest id on a tie. So a sample depends on nothing
that a node remembers, and any node repeats it. top-k, then top-p, then min-p, each keep the most likely tokens,
together with any that tie with the last one kept.

Logprobs are the model's own: from before any logits processor, temperature or cut-off.
"""

import struct
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton_common.protocol.messages import Logprobs
from baton_common.protocol.sampling_params import SamplingParams

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
STRIDE, FIRST_MIX, SECOND_MIX = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
LEAST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI says this instead


@dataclass(frozen=True, slots=True)
class SampleSpec:
    sampling: SamplingParams
    position: int
    choice: int = 0

    @property
    def key(self) -> int:
        return xxhash.xxh3_64_intdigest(struct.pack("<3Q", self.sampling.seed, self.choice, self.position))


def uniforms(key: int, count: int) -> NDArray[np.float64]:
    """Returns one number strictly between 0 and 1 for each token id."""
    bits = np.uint64(key) + np.arange(count, dtype=np.uint64) * STRIDE
    bits = (bits ^ (bits >> 30)) * FIRST_MIX
    bits = (bits ^ (bits >> 27)) * SECOND_MIX
    return np.asarray(((bits ^ (bits >> 31)) >> 12) + 0.5, np.float64) / 2.0**52


def sample(logits: NDArray[np.float32], spec: SampleSpec) -> int | None:
    """Returns the sampled token, or None if the logits are not finite."""
    sampling = spec.sampling
    if not np.isfinite(logits.max()):
        return None
    if sampling.greedy:
        return int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    if 0 < sampling.top_k < len(logits):
        weights[logits < np.sort(logits)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        order = np.argsort(-logits)
        mass = np.cumsum(weights[order])
        weights[logits < logits[order[np.searchsorted(mass, sampling.top_p * mass[-1])]]] = 0
    weights[weights < sampling.min_p] = 0
    return int(np.argmax(weights / -np.log(uniforms(spec.key, len(logits)))))


def logprobs_of(logits: NDArray[np.float32], token_id: int, top_count: int) -> Logprobs | None:
    """Returns None if the logits are not finite. Among equals the lowest id comes first, as in sampling."""
    best = logits.max()
    if not np.isfinite(best):
        return None
    gaps = logits - best
    logprobs = np.maximum(gaps - np.log(np.exp(gaps).sum()), LEAST_LOGPROB)
    top_ids = _top_ids(logits, min(top_count, len(logits))) if top_count else []
    return Logprobs(float(logprobs[token_id]), tuple((top_id, float(logprobs[top_id])) for top_id in top_ids))


def _top_ids(logits: NDArray[np.float32], count: int) -> list[int]:
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    token_ids: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return token_ids
