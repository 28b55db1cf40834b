"""The operations that loop over a batch's chunks or experts. The cuda backend has a kernel for each."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions

_SCORES_AT_ONCE = 1 << 23  # a GPU has little room beside its pool


def attend(
    qkv: Tensor,
    batch: Batch,
    pool: Tensor,
    heads: int,
    window: int | None,
    options: AttentionOptions,
    sinks: Tensor | None = None,
    distance_biases: Tensor | None = None,
) -> Tensor:
    """The pool is `[pages, page_size, 2, kv_heads, head_dim]`."""
    kind, stored = -1 if window else 0, pool.flatten(0, 1)
    stored = stored.view(len(stored), 1, 1, -1) if options.latent else stored
    kv_heads, head_dim = stored.shape[2:]
    queries = qkv[:, : heads * head_dim].reshape(len(qkv), kv_heads, -1, head_dim)
    if options.stores_kv:
        new, largest = qkv[:, heads * head_dim :].reshape(-1, *stored.shape[1:]), torch.finfo(pool.dtype).max
        stored[batch.cells[kind]] = new.clamp(-largest, largest).to(pool.dtype)
    ends = batch.ends if options.bidirectional else batch.positions + 1
    starts = np.maximum(0, batch.positions + 1 - window) if window else 0 * ends
    outputs = []
    for (first, end), pages in zip(pairwise(batch.row_bounds), batch.block_tables[kind], strict=True):
        seen = np.arange(starts[first], ends[end - 1])
        both = stored[pages[seen // pool.shape[1]] * pool.shape[1] + seen % pool.shape[1]].float()
        keys, values = both[:, 0], both[:, -1]  # [seen, kv_heads, head_dim]
        for start in range(first, end, count := max(1, _SCORES_AT_ONCE // (heads * len(seen)))):
            rows = slice(start, min(start + count, end))
            hidden = torch.from_numpy((seen < starts[rows, None]) | (seen >= ends[rows, None])).to(qkv.device)
            scores = torch.einsum("rhgd,lhd->hgrl", queries[rows], keys) * (options.scale or head_dim**-0.5)
            if options.soft_cap:
                scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
            if distance_biases is not None:
                columns = distance_biases.shape[1] // 2 + seen - batch.positions[rows, None]
                scores = scores + distance_biases[:, torch.from_numpy(columns)].view(scores.shape)
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(dim=3)
            if sinks is not None:
                weights = weights * torch.sigmoid(scores.logsumexp(3, keepdim=True) - sinks.view(kv_heads, -1, 1, 1))
            outputs.append(torch.einsum("hgrl,lhd->rhgd", weights, values).flatten(1))
    return torch.cat(outputs)


def multiply_grouped(x: Tensor, bounds: Tensor, matrices: Tensor, biases: Tensor | None) -> Tensor:
    """Multiplies the rows from `bounds[i]` up to `bounds[i + 1]` by matrix `i`. Rows outside all bounds give zeros."""
    out = x.new_zeros(len(x), matrices.shape[1])
    for number, (first, end) in enumerate(pairwise(bounds.tolist())):
        if first < end:
            product = functional.linear(x[first:end], matrices[number])
            out[first:end] = product if biases is None else product + biases.view(len(matrices), -1)[number]
    return out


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
