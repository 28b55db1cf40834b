"""Recurrent layers, which keep their state in a state slot. They go row by row, so chunks change no bit."""

import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.device_batch import BatchIndices
from model_engine.backends.cuda.kernels.jit import await_inputs, block_for, ceil_div, jit, launch, new_rows

_STRIP = 256  # features of a convolution for each program
_VALUE_STRIP = 32  # the columns of a head's state are independent, so each program keeps this many in registers


def convolve(x: Tensor, batch: BatchIndices, slots: Tensor, taps: Tensor) -> Tensor:
    (_, kept, width), out = slots.shape, new_rows(x, x.shape[1])
    indices, strips = (slots, batch.starts, batch.row_bounds, batch.slots), ceil_div(width, _STRIP)
    launch(convolve_rows, (len(x), strips), x, *indices, batch.chunk_ids, taps, out, kept, width, _STRIP)
    kept_block = 1 << (kept - 1).bit_length()
    launch(update_conv_state, (len(batch.slots), strips), x, *indices, kept, width, _STRIP, kept_block)
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, batch: BatchIndices, slots: Tensor, log_rates: Tensor, offsets: Tensor
) -> Tensor:
    _, heads, key_dim, value_dim = slots.shape
    key_heads, out = (qkv.shape[1] - heads * value_dim) // (2 * key_dim), qkv.new_zeros((len(qkv), heads * value_dim))
    operands = qkv, gates, slots, batch.starts, batch.row_bounds, batch.slots, log_rates, offsets, out
    sizes = key_heads, heads, key_dim, value_dim, block_for(key_dim), _VALUE_STRIP
    grid = len(batch.slots), heads, ceil_div(value_dim, _VALUE_STRIP)
    launch(delta_rule_chunks, grid, *operands, key_dim**-0.5, *sizes)
    return out


@jit
def _history(
    rows: tl.tensor,
    slot: tl.tensor,
    position: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    kept: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Loads the input row at `index`, counted from the chunk's first. Rows before that come from the state slot."""
    is_new = tl.where(live, index, -1) >= 0
    is_kept = (tl.where(live, position, 0) > 0) & ~is_new
    return tl.load(rows + index * width, is_new, other=0.0) + tl.load(slot + (kept + index) * width, is_kept, other=0.0)


@jit
def convolve_rows(
    x: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    row_bounds: tl.tensor,
    slot_numbers: tl.tensor,
    chunk_ids: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    kept: tl.constexpr,
    width: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * strip + tl.arange(0, strip)
    await_inputs()
    chunk = tl.load(chunk_ids + row)
    first, live = tl.load(row_bounds + chunk), features < width
    rows, slot = (
        x + first * width + features,
        slots + tl.load(slot_numbers + chunk).to(tl.int64) * kept * width + features,
    )
    position, total = tl.load(starts + chunk), tl.zeros([strip], tl.float32)
    for tap in tl.static_range(kept + 1):
        values = _history(rows, slot, position, row - first - kept + tap, live, kept, width)
        total += values * tl.load(taps + tap * width + features, live, other=0.0)
    tl.store(out + row * width + features, total * tl.sigmoid(total), live)


@jit
def update_conv_state(
    x: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    row_bounds: tl.tensor,
    slot_numbers: tl.tensor,
    kept: tl.constexpr,
    width: tl.constexpr,
    strip: tl.constexpr,
    kept_block: tl.constexpr,
) -> None:
    chunk, features = tl.program_id(0), (tl.program_id(1) * strip + tl.arange(0, strip))[None, :]
    await_inputs()
    first, ages = tl.load(row_bounds + chunk), tl.arange(0, kept_block)[:, None]
    position, count = tl.load(starts + chunk), tl.load(row_bounds + chunk + 1) - first
    rows, slot = (
        x + first * width + features,
        slots + tl.load(slot_numbers + chunk).to(tl.int64) * kept * width + features,
    )
    live = tl.where((features < width) & (ages < kept), position, -1) >= 0
    values = _history(rows, slot, position, count - kept + ages, live, kept, width)
    tl.debug_barrier()  # every thread has read the old rows before any writes the new
    tl.store(slot + ages * width, values, live)


@jit
def _unit_vector(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    vector = tl.load(at, live, other=0.0)
    return vector / tl.sqrt(tl.sum(vector * vector, 0) + 1e-6)


@jit
def delta_rule_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    row_bounds: tl.tensor,
    slot_numbers: tl.tensor,
    log_rates: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    scale: float,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    features, columns = tl.arange(0, key_block), tl.program_id(2) * strip + tl.arange(0, strip)
    await_inputs()
    first = tl.load(row_bounds + chunk)
    position, rate, offset = tl.load(starts + chunk), tl.exp(tl.load(log_rates + head)), tl.load(offsets + head)
    slot = slots + (tl.load(slot_numbers + chunk).to(tl.int64) * heads + head) * key_dim * value_dim
    cells = slot + features[:, None] * value_dim + columns[None, :]
    age = tl.where((features < key_dim)[:, None] & (columns < value_dim)[None, :], position, -1)
    state = tl.load(cells, age > 0, other=0.0)

    for row in range(first, tl.load(row_bounds + chunk + 1)):
        inputs = qkv + row * (2 * key_heads * key_dim + heads * value_dim)
        query_at = inputs + head * key_heads // heads * key_dim + features
        query = _unit_vector(query_at, features < key_dim)
        key = _unit_vector(query_at + key_heads * key_dim, features < key_dim)
        value = tl.load(inputs + 2 * key_heads * key_dim + head * value_dim + columns, columns < value_dim, other=0.0)
        b, a = tl.load(gates + row * 2 * heads + head), tl.load(gates + (row * 2 + 1) * heads + head) + offset
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        change = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-b))
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], 0) * scale
        tl.store(out + (row * heads + head) * value_dim + columns, result, columns < value_dim)
    tl.store(cells, state, age >= 0)
