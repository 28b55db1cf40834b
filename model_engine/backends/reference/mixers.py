"""The token mixers, which read and write the KV pool, one chunk at a time. `backends.interface` defines them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.backends.batch import Batch

_SCORES_AT_ONCE = 1 << 23  # a GPU has little room beside its pool


def attend(qkv: Tensor, batch: Batch, pool: Tensor, heads: int, window: int | None) -> Tensor:
    """The pool is `[pages, page_size, 2, kv_heads, head_dim]`."""
    head_dim, largest = pool.shape[-1], torch.finfo(pool.dtype).max
    queries = qkv[:, : heads * head_dim].reshape(len(qkv), pool.shape[3], -1, head_dim)
    new = qkv[:, heads * head_dim :].reshape(-1, *pool.shape[2:])
    pool.flatten(0, 1)[batch.cells] = new.clamp(-largest, largest).to(pool.dtype)
    outputs = []
    for (first, end), pages in zip(pairwise(batch.row_bounds), batch.block_tables, strict=True):
        length = batch.positions[end - 1] + 1
        keys, values = pool[pages].flatten(0, 1)[:length].float().permute(1, 2, 0, 3)  # [kv_heads, length, head_dim]
        for start in range(first, end, count := max(1, _SCORES_AT_ONCE // (heads * length))):
            rows = slice(start, min(start + count, end))
            distances = batch.positions[rows, None] - np.arange(length)
            hidden = torch.from_numpy((distances < 0) | (distances >= (window or length))).to(qkv.device)
            scores = torch.einsum("rhgd,hld->hgrl", queries[rows], keys) / head_dim**0.5
            weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=3)
            outputs.append(torch.einsum("hgrl,hld->rhgd", weights, values).flatten(1))
    return torch.cat(outputs)


def convolve(x: Tensor, batch: Batch, slots: Tensor, taps: Tensor) -> Tensor:
    outputs = []
    for rows, previous in _chunks(batch, slots):
        history = torch.cat([previous, x[rows]])
        outputs.append((history.unfold(0, len(taps), 1) * taps.T).sum(dim=2))
        previous[:] = history[-len(previous) :]
    return functional.silu(torch.cat(outputs))


def delta_rule(qkv: Tensor, gates: Tensor, batch: Batch, slots: Tensor, log_rates: Tensor, offsets: Tensor) -> Tensor:
    _, heads, key_dim, value_dim = slots.shape
    directions = qkv[:, : -heads * value_dim].reshape(len(qkv), 2, -1, key_dim)
    directions = directions * torch.rsqrt(directions.square().sum(dim=3, keepdim=True) + 1e-6)
    queries, keys = directions.repeat_interleave(heads // directions.shape[2], dim=2)[..., None, :].unbind(1)
    values = qkv[:, -heads * value_dim :].reshape(-1, heads, 1, value_dim)
    strengths = gates[:, :heads].sigmoid()[..., None, None]
    decays = torch.exp(-log_rates.exp() * functional.softplus(gates[:, heads:] + offsets))[..., None, None]
    outputs = []
    for rows, state in _chunks(batch, slots):
        for row in range(rows.start, rows.stop):
            state *= decays[row]
            state += keys[row].mT * (strengths[row] * (values[row] - keys[row] @ state))
            outputs.append((queries[row] @ state).flatten() / key_dim**0.5)
    return torch.stack(outputs)


def _chunks(batch: Batch, slots: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk's rows and its state, which starts as zeros at position 0."""
    for (first, end), slot in zip(pairwise(batch.row_bounds), batch.slots, strict=True):
        yield slice(first, end), slots[slot] if batch.positions[first] else slots[slot].zero_()
