"""The sampling that `model_engine.sampling.sampler` defines, without a sort and with few logarithms.

A token's gap is how far its logit lies below the best. top-k and top-p each keep the tokens up to some gap, which is
found exactly, by bisection on the bits of a float32.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from model_engine.backends.cpu.kernels.jit import Floats, FloatsAt, IndicesAt, KeysAt, Pointer, kernel, routine
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    exp,
    if_above,
    lane_max,
    lane_sum,
    largest,
    load,
    splat,
    store,
)
from model_engine.sampling.sampler import FIRST_MIX, SECOND_MIX, STRIDE

NO_TOKEN = -1
_INFINITY_BITS = 0x7F800000


@routine
def _argmax(logits: Floats) -> int:
    size, peak = len(logits), largest(address(logits, 0), len(logits))
    valid = splat(0)  # counts the logits that are neither NaN nor +inf
    for at in range(0, size, LANES):
        valid += if_above(splat(math.inf), load(address(logits, at), size - at, math.inf), splat(1), splat(0))
    if lane_sum(valid) < size or peak == -math.inf:
        return NO_TOKEN
    best = 0
    while lane_max(load(address(logits, best), size - best, -math.inf)) < peak:
        best += LANES
    while logits[best] < peak:
        best += 1
    return best


@routine
def _mass_within(gaps: Floats, masses: Floats, limit: float) -> np.float32:
    total = splat(0)
    for at in range(0, len(gaps), LANES):
        left = len(gaps) - at
        total += if_above(load(address(gaps, at), left, 0), splat(limit), splat(0), load(address(masses, at), left, 0))
    return np.float32(lane_sum(total))


@routine
def _float_of(bits: int) -> float:
    return float(np.int32(bits).view(np.float32))


@routine
def _smallest_gap_with(gaps: Floats, masses: Floats, wanted: float) -> float:
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass_within(gaps, masses, _float_of(middle)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return _float_of(low)


@routine
def _uniform(key: np.uint64, token: int) -> float:
    bits = key + np.uint64(token) * STRIDE
    bits = (bits ^ (bits >> np.uint64(30))) * FIRST_MIX
    bits = (bits ^ (bits >> np.uint64(27))) * SECOND_MIX
    return (float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(12))) + 0.5) / 2.0**52


@routine
def _sample(logits: Floats, temperature: float, top_k: int, top_p: float, min_p: float, key: np.uint64) -> int:
    winner, size = _argmax(logits), len(logits)
    if winner == NO_TOKEN or temperature == 0:
        return winner

    gaps, weights = np.empty(size, np.float32), np.empty(size, np.float32)
    for at in range(0, size, LANES):
        gap = splat(logits[winner]) - load(address(logits, at), size - at, 0)
        store(address(gaps, at), size - at, gap)
        store(address(weights, at), size - at, exp(gap / splat(-temperature)))

    limit = math.inf
    if 0 < top_k < size:
        limit = _smallest_gap_with(gaps, np.ones(size, np.float32), float(top_k))
    if top_p < 1:
        limit = _smallest_gap_with(gaps, weights, float(top_p * _mass_within(gaps, weights, limit)))

    best_score = 0.0
    for token in range(size):
        if gaps[token] <= limit and weights[token] >= min_p:
            uniform = _uniform(key, token)
            # -log(u) >= 1 - u, so most tokens are seen to lose without the logarithm.
            if weights[token] > best_score * (1 - uniform):
                score = weights[token] / -math.log(uniform)
                if score > best_score:
                    winner, best_score = token, score
    return winner


class SampleArgs(NamedTuple):
    logits: FloatsAt
    width: int
    pitch: int
    temperatures: FloatsAt  # zero is greedy
    top_ks: IndicesAt
    top_ps: FloatsAt
    min_ps: FloatsAt
    keys: KeysAt
    out: IndicesAt  # `NO_TOKEN` for a row that describes no distribution


@kernel(SampleArgs)
def sample(operands: Pointer, _: Pointer, first: int, end: int) -> None:
    op = operands[0]
    for row in range(first, end):
        logits = numba.carray(advance(op.logits, row * op.pitch), op.width)
        op.out[row] = _sample(
            logits, op.temperatures[row], op.top_ks[row], op.top_ps[row], op.min_ps[row], op.keys[row]
        )
