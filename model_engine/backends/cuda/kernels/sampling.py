"""The sampling that `model_engine.sampling.sampler` defines, in one kernel, so that only token ids leave the GPU.

A token's gap is how far its logit lies below the best. top-k and top-p each keep the tokens up to some gap, which is
found by bisection on the bits of a float32.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import block_for, jit
from model_engine.sampling.sampler import FIRST_MIX, SECOND_MIX, STRIDE, SampleSpec

_STRIDE, _FIRST_MIX, _SECOND_MIX = (tl.constexpr(int(x)) for x in (STRIDE, FIRST_MIX, SECOND_MIX))


def sample(logits: Tensor, specs: Sequence[SampleSpec]) -> list[int | None]:
    params, size = [spec.sampling for spec in specs], logits.shape[1]
    settings = [(0 if each.greedy else each.temperature, each.top_k, each.top_p, each.min_p) for each in params]
    keys = torch.from_numpy(np.array([spec.key for spec in specs], np.uint64).view(np.int64)).to(logits.device)
    table, out = torch.tensor(settings, dtype=torch.float32, device=logits.device), torch.empty_like(keys)
    sample_rows[len(specs),](logits.contiguous(), table, keys, out, size, min(block_for(size), 4096), num_warps=8)
    return [None if token_id < 0 else token_id for token_id in out.tolist()]


@jit
def _mass_within(
    row: tl.tensor, top: tl.tensor, limit: tl.tensor, inv_temp: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """Sums the weights of the tokens whose gap is within `limit`. With `inv_temp` zero, that counts them."""
    total = tl.zeros([block], tl.float32)
    for first in range(0, size, block):
        tokens = first + tl.arange(0, block)
        gaps = tl.minimum(top - tl.load(row + tokens, tokens < size, other=0.0), 1e30)
        total += tl.where((tokens < size) & (gaps <= limit), tl.exp(-gaps * inv_temp), 0.0)
    return tl.sum(total, 0)


@jit
def _smallest_gap_with(
    row: tl.tensor, top: tl.tensor, wanted: tl.tensor, inv_temp: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    low, high = tl.full([], 0, tl.int32), tl.full([], 0x7F800000, tl.int32)
    for _ in range(31):
        middle = low + (high - low) // 2
        enough = _mass_within(row, top, middle.to(tl.float32, bitcast=True), inv_temp, size, block) >= wanted
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
    return high.to(tl.float32, bitcast=True)


@jit
def _exponentials(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`-log(uniform)`. The winner's is tiny, and float32 holds it well only if it is worked out from `1 - uniform`."""
    bits = key + tokens.to(tl.uint64) * tl.full([], _STRIDE, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full([], _FIRST_MIX, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], _SECOND_MIX, tl.uint64)
    steps = ((bits ^ (bits >> 31)) >> 12).to(tl.int64)
    uniform, rest = (steps.to(tl.float32) + 0.5) / 2.0**52, ((2**52 - steps).to(tl.float32) - 0.5) / 2.0**52
    return tl.where(rest < 0.03, rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest / 4))), -tl.log(uniform))


@jit
def _better(
    best: tl.tensor, winner: tl.tensor, scores: tl.tensor, tokens: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(scores, 0)
    return tl.maximum(best, top), tl.where(top > best, tl.min(tl.where(scores == top, tokens, size), 0), winner)


@jit
def sample_rows(
    logits: tl.tensor, settings: tl.tensor, keys: tl.tensor, out: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    """Writes -1 for a row that describes no distribution."""
    number = tl.program_id(0).to(tl.int64)
    row, own = logits + number * size, settings + 4 * number
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    top, winner = tl.full([], float("-inf"), tl.float32), tl.full([], -1, tl.int32)
    for first in range(0, size, block):
        tokens = first + tl.arange(0, block)
        values = tl.load(row + tokens, tokens < size, other=float("-inf"))
        top, winner = _better(top, winner, tl.where(values == values, values, float("inf")), tokens, size)
    winner = tl.where(top == float("inf"), -1, winner)

    if (temperature > 0) & (winner >= 0):
        inv_temp, limit = 1 / temperature, tl.full([], float("inf"), tl.float32)
        if (top_k > 0) & (top_k < size):
            limit = _smallest_gap_with(row, top, top_k, 0 * inv_temp, size, block)
        if top_p < 1:
            wanted = top_p * _mass_within(row, top, limit, inv_temp, size, block)
            limit = _smallest_gap_with(row, top, wanted, inv_temp, size, block)
        key, best = tl.load(keys + number).to(tl.uint64, bitcast=True), tl.full([], 0, tl.float32)
        for first in range(0, size, block):
            tokens = first + tl.arange(0, block)
            gaps = top - tl.load(row + tokens, tokens < size, other=float("-inf"))
            weights = tl.exp(-gaps * inv_temp)
            scores = tl.where((gaps <= limit) & (weights >= min_p), weights / _exponentials(key, tokens), 0.0)
            best, winner = _better(best, winner, scores, tokens, size)
    tl.store(out + number, winner.to(tl.int64))
