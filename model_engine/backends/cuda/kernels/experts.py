"""A mixture of experts in five launches: choose, list each expert's rows, two grouped matmuls, and add up.

A *choice* is one of a row's `top_k` experts, and is numbered `row * top_k + rank`. A matmul's program has one expert
and a tile of its columns, and loops over that expert's choices. So an expert that no row chose is never read, and the
grid does not depend on the routing, which lets a graph record it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import await_inputs, block_for, ceil_div, jit, launch, new_rows, store
from model_engine.backends.cuda.kernels.matmul import Matrix, gated, tile_product
from model_engine.backends.cuda.kernels.rowwise import KernelActivation, sigmoid
from model_engine.backends.cuda.tiles import MatmulShape
from model_engine.backends.interface import Routing

_STRIP = 1024


class Choices(NamedTuple):
    experts: Tensor  # [rows, top_k], numbered from this rank's first, or -1 for another rank's
    weights: Tensor  # [rows, top_k]
    lists: Tensor  # [experts, rows], each expert's choices
    counts: Tensor  # [experts]


def choose(logits: Tensor, routing: Routing, biases: Tensor | None, scales: Tensor | None, own: range) -> Choices:
    (rows, total), top_k = logits.shape, routing.top_k
    lists, counts = (logits.new_empty(shape, dtype=torch.int32) for shape in ((len(own), rows), len(own)))
    choices = Choices(new_rows(logits, top_k, torch.int32), new_rows(logits, top_k), lists, counts)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    rule = top_k, routing.sigmoid, routing.normalized, groups, routing.top_groups
    operands = logits, biases, scales, choices, float(routing.scale), own.start, own.stop
    launch(route_rows, (rows,), *operands, total, *rule, block_for(total), block_for(top_k), num_warps=1)
    launch(list_choices, (len(own),), choices, rows, top_k, _STRIP)
    return choices


def multiply_grouped(
    x: Tensor, matrix: Matrix, choices: Choices, dtype: torch.dtype, gate: KernelActivation | None = None
) -> Tensor:
    """Gives a row for each choice. `x` has one for each too, or with a gate one for each token."""
    (rows, top_k), experts, depth = choices.experts.shape, len(choices.counts), x.shape[1]
    width = matrix.width // experts
    out = x.new_empty((rows * top_k, width // 2 if gate else width), dtype=dtype)
    busy = min(experts, rows * top_k)
    shape = MatmulShape(busy * width, matrix.depth, x.dtype, matrix.scales is not None)
    tile = shape.tile_for(min(rows, 2 * ceil_div(rows * top_k, busy)))  # a busy expert has about twice the mean
    grid, sizes = (ceil_div(width, tile.columns), experts), (rows, width, depth, top_k if gate else 1)
    launch(multiply_choices, grid, x, matrix, choices, out, gate, *sizes, depth < matrix.depth, **tile.launch_options)
    return out


def add_up(results: Tensor, choices: Choices, residual: Tensor | None) -> Tensor:
    (rows, top_k), width = choices.experts.shape, results.shape[1]
    out = new_rows(choices.experts, width)
    launch(add_choices, (rows, ceil_div(width, _STRIP)), results, choices, residual, out, width, top_k, _STRIP)
    return out


@jit
def _best(merits: tl.tensor, numbers: tl.tensor, is_open: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest of the open merits, and the lowest number that has it."""
    top = tl.max(tl.where(is_open, merits, float("-inf")), 0)
    return top, tl.min(tl.where(is_open & (merits == top), numbers, numbers.shape[0]), 0)


@jit
def route_rows(
    logits: tl.tensor,
    biases: tl.tensor | None,
    scales: tl.tensor | None,
    choices: Choices,
    scale: float,
    first: int,
    end: int,
    total: tl.constexpr,
    top_k: tl.constexpr,
    is_sigmoid: tl.constexpr,
    is_normalized: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    block: tl.constexpr,
    rank_block: tl.constexpr,
) -> None:
    """See `Routing`. Logits that are NaN still choose experts, and give them weights that are NaN."""
    row, expert, ranks = tl.program_id(0), tl.arange(0, block), tl.arange(0, rank_block)
    is_open = expert < total
    await_inputs()
    scores = tl.load(logits + row * total + expert, is_open, other=float("-inf"))
    if is_sigmoid:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    merits = scores if biases is None else scores + tl.load(biases + expert, is_open, other=0.0)
    merits = tl.where(merits == merits, merits, 0.0)

    if groups > 1:
        group, group_merits = expert // (total // groups), tl.zeros([block], tl.float32)
        for number in range(groups):
            best, winner = _best(merits, expert, group == number)
            second, _ = _best(merits, expert, (group == number) & (expert != winner))
            group_merits = tl.where(group == number, best + second, group_merits)
        is_left = is_open
        for _rank in range(top_groups):
            is_left &= group != _best(group_merits, group, is_left)[1]
        is_open &= ~is_left

    chosen, weights = tl.zeros([rank_block], tl.int32), tl.zeros([rank_block], tl.float32)
    for rank in range(top_k):
        best_expert = _best(merits, expert, is_open)[1]
        is_open &= expert != best_expert
        chosen = tl.where(ranks == rank, best_expert, chosen)
        weights = tl.where(ranks == rank, tl.sum(tl.where(expert == best_expert, scores, 0.0), 0), weights)
    if is_normalized:
        weights /= tl.sum(weights, 0) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + chosen, chosen < total, other=0.0)
    own = tl.where((chosen >= first) & (chosen < end), chosen - first, -1)
    tl.store(choices.experts + row * top_k + ranks, own, ranks < top_k)
    tl.store(choices.weights + row * top_k + ranks, weights * scale, ranks < top_k)


@jit
def list_choices(choices: Choices, rows: int, top_k: tl.constexpr, strip: tl.constexpr) -> None:
    expert, count = tl.program_id(0), tl.full([], 0, tl.int32)
    await_inputs()
    for first in range(0, rows * top_k, strip):
        choice = first + tl.arange(0, strip)
        is_own = tl.load(choices.experts + choice, choice < rows * top_k, other=-1) == expert
        tl.store(choices.lists + expert * rows + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, choice, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(choices.counts + expert, count)


@jit
def multiply_choices(
    x: tl.tensor,
    matrix: Matrix,
    choices: Choices,
    out: tl.tensor,
    gate: KernelActivation | None,
    rows: int,
    width: int,
    depth: int,
    choices_per_input: tl.constexpr,
    is_ragged: tl.constexpr,
    row_block: tl.constexpr,
    column_block: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    expert, out_width = tl.program_id(1), width if gate is None else width // 2
    columns = tl.minimum(tl.program_id(0) * column_block + tl.arange(0, column_block), width - 1)
    columns = (expert * width + columns).to(tl.int64)
    await_inputs()
    count = tl.load(choices.counts + expert)
    for first in range(0, count, row_block):
        index = first + tl.arange(0, row_block)
        choice = tl.load(choices.lists + expert * rows + index, index < count, other=0).to(tl.int64)
        inputs = x + choice // choices_per_input * depth
        sums = gated(tile_product(inputs, index < count, depth, is_ragged, matrix, columns, unroll), gate)
        outputs = tl.program_id(0) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
        store(out + choice[:, None] * out_width + outputs, sums, (index < count)[:, None] & (outputs < out_width))


@jit
def add_choices(
    results: tl.tensor,
    choices: Choices,
    residual: tl.tensor | None,
    out: tl.tensor,
    width: int,
    top_k: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * strip + tl.arange(0, strip)
    total = tl.zeros([strip], tl.float32)
    await_inputs()
    for rank in tl.static_range(top_k):
        choice = row * top_k + rank
        is_own = tl.where(features < width, tl.load(choices.experts + choice), -1) >= 0
        total += tl.load(choices.weights + choice) * tl.load(results + choice * width + features, is_own, other=0.0)
    if residual is not None:
        total += tl.load(residual + row * width + features, features < width, other=0.0)
    tl.store(out + row * width + features, total, features < width)
