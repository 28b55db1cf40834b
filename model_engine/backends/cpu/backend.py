"""Binds the kernels to the kernel interface. An operation computes nothing: it adds its instructions to a trace."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from common.host import free_memory_bytes
from model_engine.backends.cpu.kernels import attention, curves, matmul, recurrence, rowwise, sampling, tile
from model_engine.backends.cpu.kernels.jit import Floats, Step
from model_engine.backends.cpu.packed_file import Packed, PackedFile
from model_engine.backends.cpu.packing import Biases, Panels, Scales
from model_engine.backends.cpu.program import Instruction, Program, Symbol, table_of
from model_engine.backends.cpu.stores import KvStore, SlotStore
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.backends.cpu.team import Team
from model_engine.backends.interface import Activation, Curve, Layer, Linear, Map, Memory, Recurrence
from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec, Store
from model_engine.cores import Cores
from model_engine.sampler import Draw
from model_engine.weights import Precision, Weight, Weights

_ENCODINGS = {
    Precision.BFLOAT16: tile.BFLOAT16,
    Precision.FLOAT16: tile.FLOAT16,
    Precision.FLOAT32: tile.FLOAT32,
    Precision.INT8: tile.INT8,
    Precision.INT4: tile.INT4,
}
_NO_WINDOW = 1 << 62


class CpuBackend:
    device = "cpu"
    turn = nullcontext()

    def __init__(self, weights: Weights, page_size: int, cores: Cores, file: PackedFile) -> None:
        self.numerics = f"cpu/{INSTRUCTION_SET}/{weights.precision}"
        self._weights = weights
        self._file = file
        self.page_size = page_size
        self._cores = cores
        self._team = Team(cores)

    @property
    def weight_bytes(self) -> int:
        return self._file.size_bytes

    def memory(self) -> Memory:
        return Memory(free_memory_bytes())

    def load_weights(self) -> None:
        self._file.load()

    def store(self, spec: StateSpec, count: int) -> Store:
        return KvStore(spec, count, self.page_size) if spec.kind == "pages" else SlotStore(spec, count)

    def chain(self, layers: Sequence[Layer]) -> Program:
        return Program(layers, self._team)

    def side_chain(self, layers: Sequence[Layer]) -> Program:
        return Program(layers, self._side_team)

    def interlude(self, function: Map) -> Map:
        return lambda x: x.trace.pause(function, x)

    def embedding(self, table: Weight) -> Callable[[Indices], Floats]:
        panels = self._panels((table,))
        packed = self._file.declare(panels)
        return lambda token_ids: panels.unpack_rows(packed.array, token_ids)

    def linear(self, *stacked: Weight) -> Linear:
        panels, is_biased = self._panels(stacked), any(weight.bias for weight in stacked)
        return self._product(panels, self._file.declare(Biases(stacked)) if is_biased else None)

    def swiglu(self, gate: Weight, up: Weight) -> Map:
        return self._product(self._panels((gate,), (up,)))

    def activation(self, curve: Curve) -> Activation:
        def activate(x: Symbol, times: Symbol | None = None) -> Symbol:
            operands = curves.Bend(x.place, x.width, curve.value, (times or x).place, times is not None)
            x.trace.add(curves.activate, operands, units_per_row=1)
            return x

        return activate

    def rms_norm(self, scale: Weight, eps: float) -> Map:
        packed = self._scales(scale)
        return lambda x: _normalize(x, range(1), packed, eps, x.trace.symbol(x.width))

    def head_norm(self, scale: Weight, eps: float, heads: range) -> Map:
        packed = self._scales(scale)
        return lambda x: _normalize(x, heads, packed, eps, x)

    def layer_norm(self, scale: Weight, eps: float) -> Map:
        scales, biases = self._scales(scale), self._file.declare(Biases((scale,)))

        def normalize(x: Symbol) -> Symbol:
            out = x.trace.symbol(x.width)
            operands = rowwise.CentredNorm(x.place, x.width, scales.array, biases.array, float(eps), out.place)
            x.trace.add(rowwise.layer_norm, operands, units_per_row=1)
            return out

        return normalize

    def rope(self, table: Floats, heads: int, head_dim: int) -> Layer:
        def rotate(x: Symbol, batch: Batch) -> Symbol:
            operands = rowwise.Rotation(x.place, x.width, heads, head_dim, table.shape[2], table)
            x.trace.add(rowwise.rope, operands, units_per_row=1)
            return x

        return rotate

    def attention(self, state: StateSpec, heads: int, window: int | None = None) -> Layer:
        _, kv_heads, head_dim = state.shape
        shape = kv_heads, head_dim, self.page_size, heads // kv_heads, window or _NO_WINDOW

        def attend(qkv: Symbol, batch: Batch) -> Symbol:
            store, out = batch.stores[state], qkv.trace.symbol(heads * head_dim)
            assert isinstance(store, KvStore)
            operands = attention.Attention(qkv.place, qkv.width, store.keys, store.values, *shape, out.place)
            qkv.trace.add(attention.store_kv, operands, units=kv_heads)
            qkv.trace.add(attention.attend, operands, units_per_row=kv_heads)
            return out

        return attend

    def convolution(self, state: StateSpec, taps: Weight) -> Layer:
        packed = self._scales(taps)

        def convolve(x: Symbol, batch: Batch) -> Symbol:
            operands = recurrence.Convolution(x.place, x.width, packed.array, state.shape[0], _slots(batch, state))
            x.trace.add(recurrence.convolve, operands, units=-(-x.width // recurrence.STRIP))
            return x

        return convolve

    def delta_rule(self, state: StateSpec, log_rates: Weight, offsets: Weight) -> Recurrence:
        heads, key_dim, value_dim = state.shape
        packed = self._scales(log_rates), self._scales(offsets)

        def recur(qkv: Symbol, gates: Symbol, batch: Batch) -> Symbol:
            out = qkv.trace.symbol(heads * value_dim)
            shape = (qkv.width - out.width) // (2 * key_dim), heads, key_dim, value_dim
            arrays = packed[0].array, packed[1].array, _slots(batch, state)
            operands = recurrence.DeltaRule(qkv.place, qkv.width, gates.place, *shape, *arrays, out.place)
            qkv.trace.add(recurrence.delta_rule, operands, units_per_row=heads)
            return out

        return recur

    def from_numpy(self, x: Floats) -> Floats:
        return x

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int | None]:
        assert logits.strides[1] == logits.itemsize
        options = [draw.sampling for draw in draws]
        operands = sampling.Draws(
            logits,
            logits.shape[1],
            logits.strides[0] // logits.itemsize,
            np.array([0 if option.greedy else option.temperature for option in options], np.float32),
            np.array([option.top_k for option in options], np.int64),
            np.array([option.top_p for option in options], np.float32),
            np.array([option.min_p for option in options], np.float32),
            np.array([draw.key for draw in draws], np.uint64),
            np.empty(len(draws), np.int64),
        )
        instruction = Instruction(sampling.sample, operands, units_per_row=1)
        self._team.run(table_of([instruction]), Step(len(draws)), on_progress=lambda: None)
        return [None if token_id == sampling.NO_TOKEN else token_id for token_id in operands.out.tolist()]

    @cached_property
    def _side_team(self) -> Team:
        return Team(self._cores.another_seat())

    def _panels(self, *parts: tuple[Weight, ...]) -> Panels:
        return Panels(parts, self._weights.precision_of(*(weight for part in parts for weight in part)))

    def _scales(self, weight: Weight) -> Packed:
        self._weights.check(weight)
        return self._file.declare(Scales(weight))

    def _product(self, panels: Panels, biases: Packed | None = None) -> Linear:
        packed = self._file.declare(panels)

        def multiply(x: Symbol, residual: Symbol | None = None) -> Symbol:
            assert x.width == panels.depth
            if panels.precision.is_integer:
                x = _quantized(x, panels.padded_depth)
            out = residual or x.trace.symbol(panels.width)
            count, parts, panel_bytes = packed.array.shape
            weights = packed.array, _ENCODINGS[panels.precision], parts, panel_bytes
            additions = residual is not None, biases.array if biases else 0, biases is not None
            operands = matmul.Product(x.place, x.width, *weights, out.place, out.width, *additions)
            x.trace.add(matmul.multiply, operands, units=count)
            return out

        return multiply


def _quantized(x: Symbol, codes: int) -> Symbol:
    out = x.trace.symbol(codes // 2 + 1)
    x.trace.add(rowwise.quantize, rowwise.Rounding(x.place, x.width, out.place, out.width), units_per_row=1)
    return out


def _normalize(x: Symbol, heads: range, scale: Packed, eps: float, out: Symbol) -> Symbol:
    size = len(scale.array)
    operands = rowwise.Norm(x.place, x.width, heads.start, heads.stop, size, scale.array, float(eps), out.place)
    x.trace.add(rowwise.rms_norm, operands, units_per_row=1)
    return out


def _slots(batch: Batch, state: StateSpec) -> Floats:
    store = batch.stores[state]
    assert isinstance(store, SlotStore)
    return store.array
