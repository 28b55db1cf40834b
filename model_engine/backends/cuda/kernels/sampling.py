"""The sampling that `model_engine.sampling.sampler` defines, so that only token ids leave the GPU.

A token's *gap* is how far its logit lies below the best, and top-k and top-p each keep the tokens up to some gap. One
program has a whole row, and a pass over it takes microseconds, so the point is to make few passes.

For top-k, each of a block's lanes has kept its best logit. The k-th best of those is nearly always the row's too, and
otherwise bounds a bisection. top-p needs no limit at all: the winner among all tokens is the winner among those that
are kept, if it is one of them. If it is not, neither is any worse token, and the race is run again without those.
"""

from collections.abc import Sequence

import numpy as np
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import await_inputs, block_for, jit, launch
from model_engine.backends.cuda.transfers import Download, upload
from model_engine.sampling.sampler import FIRST_MIX, SECOND_MIX, STRIDE, SampleSpec

ROW_BLOCK, ROW_WARPS = 8192, 16
_STRIDE, _FIRST_MIX, _SECOND_MIX = (tl.constexpr(int(x)) for x in (STRIDE, FIRST_MIX, SECOND_MIX))
_INFINITY_BITS = tl.constexpr(0x7F800000)


def sample(logits: Tensor, specs: Sequence[SampleSpec]) -> Download[int | None]:
    params, size = [spec.sampling for spec in specs], logits.shape[1]
    settings = [(0 if each.greedy else each.temperature, each.top_k, each.top_p, each.min_p) for each in params]
    keys = np.array([spec.key for spec in specs], np.uint64).view(np.int64)
    table, in_out = upload(logits.device, np.array(settings, np.float32), keys)
    block = min(block_for(size), ROW_BLOCK)
    launch(sample_rows, (len(specs),), logits.contiguous(), table, in_out, size, block, num_warps=ROW_WARPS)
    return Download(in_out, lambda token_ids: [None if each < 0 else each for each in token_ids.tolist()])


@jit
def _winner(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(scores, 0)
    return top, tl.min(tl.where(scores == top, tokens, 2**31 - 1), 0)


@jit
def best_of_lanes(row: tl.tensor, size: int, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's highest logit, and the first token that has it. A NaN counts as infinite."""
    best, winners = tl.full([block], float("-inf"), tl.float32), tl.full([block], -1, tl.int32)
    for first in range(0, size, block):
        tokens = first + tl.arange(0, block)
        values = tl.load(row + tokens, tokens < size, other=float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        best, winners = tl.maximum(best, values), tl.where(values > best, tokens, winners)
    return best, winners


@jit
def mass_within(
    row: tl.tensor, top: tl.tensor, limit: tl.tensor, inv_temp: tl.tensor, size: int, block: tl.constexpr
) -> tl.tensor:
    """Sums the weights of the tokens whose gap has bits up to `limit`. With `inv_temp` zero, that counts them."""
    total = tl.zeros([block], tl.float32)
    for first in range(0, size, block):
        tokens = first + tl.arange(0, block)
        gaps = tl.abs(top - tl.load(row + tokens, tokens < size, other=float("-inf")))
        is_within = gaps.to(tl.int32, bitcast=True) <= tl.minimum(limit, _INFINITY_BITS - 1)
        total += tl.where(is_within, tl.exp(-tl.minimum(gaps, 1e30) * inv_temp), 0.0)
    return tl.sum(total, 0)


@jit
def _top_k_limit(
    row: tl.tensor, top: tl.tensor, best: tl.tensor, top_k: tl.tensor, size: int, block: tl.constexpr
) -> tl.tensor:
    lanes = tl.abs(top - best).to(tl.int32, bitcast=True)
    low, high = tl.full([], 0, tl.int32), tl.full([], _INFINITY_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        count = tl.sum((lanes <= middle).to(tl.float32), 0)
        low, high = tl.where(count > top_k, low, middle + (count < top_k)), tl.where(count >= top_k, middle, high)
    low, middle = 0 * low, tl.max(tl.where(lanes <= high, lanes, 0), 0)
    while low < high:
        count = mass_within(row, top, middle, 0.0, size, block)
        low, high = tl.where(count > top_k, low, middle + (count < top_k)), tl.where(count >= top_k, middle, high)
        middle = tl.maximum(low + (high - low) // 2, high - (1 << 20))  # the limit is likely to be close to the bound
    return high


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
def _race(
    row: tl.tensor,
    top: tl.tensor,
    limit: tl.tensor,
    inv_temp: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    size: int,
    block: tl.constexpr,
) -> tl.tensor:
    best, winners = tl.zeros([block], tl.float32), tl.zeros([block], tl.int32)
    for first in range(0, size, block):
        tokens = first + tl.arange(0, block)
        gaps = tl.abs(top - tl.load(row + tokens, tokens < size, other=float("-inf")))
        weights = tl.exp(-gaps * inv_temp)
        is_kept = (gaps.to(tl.int32, bitcast=True) <= limit) & (weights >= min_p)
        scores = tl.where(is_kept, weights / _exponentials(key, tokens), 0.0)
        best, winners = tl.maximum(best, scores), tl.where(scores > best, tokens, winners)
    return _winner(best, winners)[1]


@jit
def sample_rows(logits: tl.tensor, settings: tl.tensor, in_out: tl.tensor, size: int, block: tl.constexpr) -> None:
    """Replaces each row's key by its token, or by -1 if the row describes no distribution."""
    number = tl.program_id(0).to(tl.int64)
    row, own = logits + number * size, settings + 4 * number
    await_inputs()
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    key = tl.load(in_out + number).to(tl.uint64, bitcast=True)
    best, winners = best_of_lanes(row, size, block)
    top, winner = _winner(best, winners)
    winner = tl.where(top == float("inf"), -1, winner)

    if (temperature > 0) & (winner >= 0):
        inv_temp, limit = 1 / temperature, tl.full([], _INFINITY_BITS, tl.int32)
        if (top_k > 0) & (top_k < size):
            limit = _top_k_limit(row, top, best, top_k, size, block)
        wanted = tl.full([], 0, tl.float32)
        if top_p < 1:
            wanted = top_p * mass_within(row, top, limit, inv_temp, size, block)
        while limit >= 0:
            winner = _race(row, top, limit, inv_temp, min_p, key, size, block)
            limit = tl.where(top_p < 1, tl.abs(top - tl.load(row + winner)).to(tl.int32, bitcast=True) - 1, -1)
            if limit >= 0:
                limit = tl.where(mass_within(row, top, limit, inv_temp, size, block) < wanted, -1, limit)
    tl.store(in_out + number, winner.to(tl.int64))
