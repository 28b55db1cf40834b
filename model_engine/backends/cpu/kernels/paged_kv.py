"""Writes keys and values into their pages, and finds them there again.

For each KV head, a page has its keys as `[features, positions]` and its values as `[positions, features]`, in float16
or int8. In int8, a key or a value has two more bytes after its features: the low and the high byte of its scale in
bfloat16. A few features of a key tend to dwarf the rest, so int8 keys and their queries are rotated by a Hadamard
matrix, which leaves their products as they were.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from model_engine.backends.cpu.kernels.input_quantization import max_abs
from model_engine.backends.cpu.kernels.jit import BytesAt, FloatsAt, KernelStepArgs, Pointer, Vector, kernel, routine
from model_engine.backends.cpu.kernels.vectors import (
    LANES,
    address,
    advance,
    hadamard,
    load,
    load_bytes,
    load_halves,
    pointer_to,
    splat,
    store,
    store_halves,
    store_rounded,
    sum_of_squares,
)
from model_engine.backends.cpu.kernels.workspace import row_of
from model_engine.cache.state import KV_SCALE_BYTES

Range: TypeAlias = tuple[int, int]  # the first, and one past the last


class AttentionArgs(NamedTuple):
    keys: BytesAt
    values: BytesAt
    qkv: int
    width: int
    is_int8: int
    kv_heads: int
    head_dim: int
    page_size: int
    group: int  # query heads for each KV head
    window: int
    kind: int  # which of the step's block tables is this layer's
    # These are as in `AttentionOptions`.
    scale: float
    soft_cap: float
    sinks: FloatsAt
    has_sinks: int
    distance_biases: FloatsAt
    reach: int  # of those, or 0 if there are none
    bidirectional: int
    latent: int
    out: int
    partials: FloatsAt  # see `blocked_attention`
    amx: int  # only `x86.attention` reads this


@routine
def item_bytes(op: AttentionArgs) -> int:
    return 1 if op.is_int8 else 2


@routine
def value_bytes(op: AttentionArgs) -> int:
    """The size of one position's key or value."""
    return op.head_dim + KV_SCALE_BYTES if op.is_int8 else 2 * op.head_dim


@routine
def keys_at(op: AttentionArgs, page: int, head: int, offset: int) -> Pointer:
    return advance(op.keys, (page * op.kv_heads + head) * op.page_size * value_bytes(op) + offset * item_bytes(op))


@routine
def values_at(op: AttentionArgs, page: int, head: int, offset: int) -> Pointer:
    return advance(op.values, ((page * op.kv_heads + head) * op.page_size + offset) * value_bytes(op))


@routine
def load_stored(op: AttentionArgs, items: Pointer, index: int) -> Vector:
    """Loads a whole vector of a page's items, without their scales."""
    return load_bytes(advance(items, index)) if op.is_int8 else load_halves(advance(items, 2 * index))


@routine
def load_scales(op: AttentionArgs, pages: Pointer, head: int, of_keys: bool, seen: Range, scales: Pointer) -> None:
    """Copies the int8 scales of those positions' keys or values to `scales`, as floats."""
    at, bits = seen[0], pointer_to(scales, np.uint32)
    while at < seen[1]:
        index, offset = divmod(at, op.page_size)
        count, target = min(op.page_size - offset, seen[1] - at), advance(bits, at - seen[0])
        if of_keys:
            low = advance(keys_at(op, pages[index], head, offset), op.head_dim * op.page_size)
            for position in range(count):
                target[position] = low[position] << 16 | low[op.page_size + position] << 24
        else:
            low = advance(values_at(op, pages[index], head, offset), op.head_dim)
            for position in range(count):
                target[position] = pointer_to(advance(low, position * value_bytes(op)), np.uint16)[0] << 16
        at += count


@routine
def copy_head(op: AttentionArgs, source: Pointer, factor: float, target: Pointer) -> None:
    """Copies and scales a query or a key, in whole vectors. For int8 it rotates each vector that the head fills."""
    for at in range(0, op.head_dim, LANES):
        vector = load(advance(source, at), op.head_dim - at, 0) * splat(factor)
        if op.is_int8 and at + LANES <= op.head_dim:
            vector = hadamard(vector * splat(LANES**-0.5))
        store(advance(target, at), LANES, vector)


@routine
def _round_head(op: AttentionArgs, source: Pointer, target: Pointer) -> None:
    """Writes a key or a value as it is stored. In int8, one that is not finite gets a scale that is not."""
    if not op.is_int8:
        for at in range(0, op.head_dim, LANES):
            store_halves(advance(target, 2 * at), load(advance(source, at), op.head_dim - at, 0))
        return
    exact = np.float32(max_abs(source, op.head_dim) / 127 + 0 * sum_of_squares(source, op.head_dim))
    bits = (np.float32(exact).view(np.uint32) + 0xFFFF) >> 16  # rounded up, so that no code exceeds 127
    inverse = splat(1 / np.uint32(bits << 16).view(np.float32))
    for at in range(0, op.head_dim, LANES):
        store_rounded(advance(target, at), load(advance(source, at), op.head_dim - at, 0) * inverse, 8)
    target[op.head_dim], target[op.head_dim + 1] = bits & 255, bits >> 8


@routine
def unpack_latents(op: AttentionArgs, pages: Pointer, seen: Range, unpacked: AttentionArgs) -> None:
    """Lays those positions' latents out as keys and as values, in pages of `unpacked` that are numbered from 0.

    The pool has the first half of each latent as a key, and the second as a value.
    """
    half, size = op.head_dim // 2, op.page_size
    for index in range(seen[0] // size, -(-seen[1] // size)):
        firsts = advance(pointer_to(op.keys, np.uint16), pages[index] * size * half)
        seconds = advance(pointer_to(op.values, np.uint16), pages[index] * size * half)
        keys = pointer_to(keys_at(unpacked, index - seen[0] // size, 0, 0), np.uint16)
        values = pointer_to(values_at(unpacked, index - seen[0] // size, 0, 0), np.uint16)
        for at in range(max(0, seen[0] - index * size), min(size, seen[1] - index * size)):
            for item in range(half):
                keys[item * size + at] = values[2 * half * at + item] = firsts[item * size + at]
                keys[(half + item) * size + at] = values[2 * half * at + half + item] = seconds[at * half + item]


@routine
def _store_head(op: AttentionArgs, step: KernelStepArgs, head: int, row: int, floats: Pointer, stored: Pointer) -> None:
    key = advance(row_of(step, op.qkv, op.width, row), (op.kv_heads * op.group + head) * op.head_dim)
    page, offset = divmod(step.cells[op.kind * step.rows + row], op.page_size)
    keys, values = keys_at(op, page, head, offset), values_at(op, page, head, offset)
    copy_head(op, key, 1, floats)
    _round_head(op, floats, stored)
    if op.is_int8:
        for item in range(value_bytes(op)):
            keys[item * op.page_size] = stored[item]
    else:
        for item in range(op.head_dim):
            pointer_to(keys, np.uint16)[item * op.page_size] = pointer_to(stored, np.uint16)[item]
    _round_head(op, advance(key, op.kv_heads * op.head_dim), stored)
    for item in range(value_bytes(op)):
        values[item] = stored[item]


@kernel(AttentionArgs)
def store_kv(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Writes the step's keys and values into their pages. A unit of work is one row of a KV head."""
    op, step = operands[0], steps[0]
    size = op.head_dim + LANES
    memory = np.empty(2 * size, np.float32)
    for unit in range(first, end):
        head, row = divmod(unit, step.rows)
        _store_head(op, step, head, row, address(memory, 0), pointer_to(address(memory, size), np.uint8))
