"""Penalties, masks and logprobs, as `model_engine.sampling` defines them, so that no row of logits leaves the GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton_common.protocol.messages import Logprobs
from model_engine.backends.cuda.kernels.jit import await_inputs, block_for, jit, launch
from model_engine.backends.cuda.kernels.sampling import ROW_BLOCK, ROW_WARPS, best_of_lanes, mass_within
from model_engine.backends.cuda.transfers import Download, upload
from model_engine.sampling.logits_processors import LARGEST_LOGIT, LogitsEdits, TokenAmounts
from model_engine.sampling.sampler import LEAST_LOGPROB

_LARGEST_LOGIT, _LEAST_LOGPROB = tl.constexpr(LARGEST_LOGIT), tl.constexpr(LEAST_LOGPROB)
_BIASES, _DIVISORS, _PENALTIES, _STOP_IDS, _LISTS = map(tl.constexpr, range(5))
_LIST_BLOCK = tl.constexpr(1024)


def edited(logits: Tensor, edits: Mapping[int, LogitsEdits]) -> Tensor:
    out, size, lists, masks = logits.clone(), logits.shape[1], list[TokenAmounts](), bytearray()
    places = []  # each row's number, and where its mask begins or else -1
    for row, each in edits.items():
        lists += (
            each.biases,
            each.divisors,
            each.penalties,
            TokenAmounts(each.stop_ids, np.full(len(each.stop_ids), -np.inf)),
        )
        places.append((row, len(masks) if each.allowed else -1))
        masks += each.allowed
    bounds = np.cumsum([0, *(len(each.token_ids) for each in lists)])
    token_ids, amounts = (np.concatenate([*column, [0]]) for column in zip(*lists, strict=True))
    arrays = upload(out.device, np.array(places), bounds, token_ids, amounts, np.frombuffer(masks + b"\0", np.uint8))
    launch(edit_rows, (len(edits),), out, *arrays, size, min(block_for(size), ROW_BLOCK), num_warps=ROW_WARPS)
    return out


def logprobs(logits: Tensor, token_ids: Tensor, top_counts: Mapping[int, int]) -> Download[Logprobs | None]:
    size = logits.shape[1]
    counts = [min(count, size) for count in top_counts.values()]
    (wanted,) = upload(logits.device, np.array([*zip(top_counts, counts, strict=True)]))
    out = logits.new_empty((len(counts), 1 + max(counts), 2))  # ids and logprobs, of the row's token and then the best

    def decode(tables: NDArray[Any]) -> list[Logprobs | None]:
        rows = zip(tables[..., 0].view(np.int32).tolist(), tables[..., 1].tolist(), counts, strict=True)
        return [
            None if ids[0] < 0 else Logprobs(scores[0], tuple(zip(ids[1 : 1 + count], scores[1:], strict=False)))
            for ids, scores, count in rows
        ]

    arguments = logits.contiguous(), token_ids, wanted, out, out.shape[1], size, min(block_for(size), ROW_BLOCK)
    launch(score_rows, (len(counts),), *arguments, num_warps=ROW_WARPS)
    return Download(out, decode)


@jit
def _edit_listed(
    row: tl.tensor, bounds: tl.tensor, token_ids: tl.tensor, amounts: tl.tensor, kind: tl.constexpr
) -> None:
    """The stop ids' logits trade places with their amounts, which are -inf. So a second call undoes the first."""
    end = tl.load(bounds + kind + 1)
    for first in range(tl.load(bounds + kind), end, _LIST_BLOCK):
        index = first + tl.arange(0, _LIST_BLOCK)
        at, amount = (
            row + tl.load(token_ids + index, index < end, other=0),
            tl.load(amounts + index, index < end, other=1),
        )
        old = tl.load(at, index < end, other=0.0).to(tl.float64)
        if kind == _BIASES:
            new = old + amount
        elif kind == _PENALTIES:
            new = old - amount
        elif kind == _DIVISORS:
            new = tl.where(old > 0, old / amount, old * amount)
            new = tl.where(
                tl.abs(old) < float("inf"), tl.minimum(tl.maximum(new, -_LARGEST_LOGIT), _LARGEST_LOGIT), old
            )
        else:
            new = amount
            tl.store(amounts + index, old, index < end)
        tl.store(at, new.to(tl.float32), index < end)
    tl.debug_barrier()


@jit
def edit_rows(
    logits: tl.tensor,
    places: tl.tensor,
    all_bounds: tl.tensor,
    token_ids: tl.tensor,
    amounts: tl.tensor,
    masks: tl.tensor,
    size: int,
    block: tl.constexpr,
) -> None:
    place, bounds = places + 2 * tl.program_id(0), all_bounds + _LISTS * tl.program_id(0)
    await_inputs()
    row, mask = logits + tl.load(place) * size, tl.load(place + 1)
    for kind in tl.static_range(_STOP_IDS):
        _edit_listed(row, bounds, token_ids, amounts, kind)
    if mask >= 0:
        for first in range(0, size, block):
            tokens = first + tl.arange(0, block)
            bits = tl.load(masks + mask + tokens // 8, tokens < size, other=0).to(tl.int32) >> tokens % 8
            values = tl.load(row + tokens, tokens < size, other=0.0)
            tl.store(row + tokens, tl.where((bits & 1 == 0) & (values == values), float("-inf"), values), tokens < size)
        tl.debug_barrier()
    if tl.load(bounds + _STOP_IDS) < tl.load(bounds + _STOP_IDS + 1):
        _edit_listed(row, bounds, token_ids, amounts, _STOP_IDS)
        if tl.max(best_of_lanes(row, size, block)[0], 0) == float("-inf"):
            _edit_listed(row, bounds, token_ids, amounts, _STOP_IDS)


@jit
def _put(entry: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(entry, token.to(tl.int32).to(tl.float32, bitcast=True))
    tl.store(entry + 1, tl.maximum(logprob, _LEAST_LOGPROB))


@jit
def score_rows(
    logits: tl.tensor,
    token_ids: tl.tensor,
    wanted: tl.tensor,
    out: tl.tensor,
    entries: int,
    size: int,
    block: tl.constexpr,
) -> None:
    """Each of the best tokens takes a pass, which finds the first in order after the one before it."""
    own, entry = wanted + 2 * tl.program_id(0), out + 2 * entries * tl.program_id(0)
    await_inputs()
    row, token = logits + tl.load(own) * size, tl.load(token_ids + tl.load(own))
    top = tl.max(best_of_lanes(row, size, block)[0], 0)
    if (tl.abs(top) == float("inf")) | (token < 0):
        _put(entry, tl.full([], -1, tl.int32), top)
    else:
        log_total = tl.log(mass_within(row, top, 2**31 - 1, 1.0, size, block))
        _put(entry, token, tl.load(row + token) - top - log_total)
        last, last_token = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
        for rank in range(tl.load(own + 1)):
            best, winners = tl.full([block], float("-inf"), tl.float32), tl.zeros([block], tl.int32) + size
            for first in range(0, size, block):
                tokens = first + tl.arange(0, block)
                values = tl.load(row + tokens, tokens < size, other=float("inf"))
                is_later = (values < last) | ((values == last) & (tokens > last_token) & (tokens < size))
                is_better = is_later & ((values > best) | (winners == size))
                best, winners = tl.where(is_better, values, best), tl.where(is_better, tokens, winners)
            last = tl.max(best, 0)
            last_token = tl.min(tl.where(best == last, winners, size), 0)
            _put(entry + 2 * (1 + rank), last_token, last - top - log_total)
