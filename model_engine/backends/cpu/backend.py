"""Binds the kernels to the kernel interface. An operation computes nothing: it adds its instructions to a trace."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import numpy as np

from baton_common.settings import AMX_CHUNK_TOKENS, CPU_CHUNK_TOKENS, CpuIsa
from baton_common.system.host import free_memory_bytes
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.isa import multiplies
from model_engine.backends.cpu.kernels import activations, attention, recurrence, rowwise, sampling
from model_engine.backends.cpu.kernels.jit import Floats, StepArgs
from model_engine.backends.cpu.matmul_calls import Matmul, MatmulPart, PendingSwiglu, matmul_parts
from model_engine.backends.cpu.packed_file import PackedArray, PackedWeightFile
from model_engine.backends.cpu.packing import PackedBiases, PackedKQuantMatrix, PackedMatrix, PackedVector
from model_engine.backends.cpu.program import KernelCall, KernelProgram, SymbolicTensor, table_of
from model_engine.backends.cpu.stores import KvStore, SlotStore
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.backends.cpu.thread_pool import ThreadPool
from model_engine.backends.interface import Activation, ActivationKind, DeviceMemory, Layer, Linear, Map, RecurrentLayer
from model_engine.cache.state import Indices, StateSpec, StateStore
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import Precision, Weight, Weights

_NO_WINDOW = 1 << 62


class CpuBackend:
    device = "cpu"
    device_lock = nullcontext()

    def __init__(
        self, weights: Weights, page_size: int, cores: CoreShare, team: ThreadPool, file: PackedWeightFile, isa: CpuIsa
    ) -> None:
        self.numerics = f"cpu/{INSTRUCTION_SET if isa is CpuIsa.BASELINE else isa}/{weights.precision}"
        # A model that is mostly in float16 or float32 keeps those digits in attention too.
        self._main_isa = isa if multiplies(isa, weights.main_precision) else CpuIsa.BASELINE
        self.chunk_tokens = AMX_CHUNK_TOKENS if self._main_isa is CpuIsa.AMX else CPU_CHUNK_TOKENS
        self._isa = isa
        self._weights = weights
        self._file = file
        self.page_size = page_size
        self._cores = cores
        self._team = team

    @property
    def weight_bytes(self) -> int:
        return self._file.size_bytes

    def memory(self) -> DeviceMemory:
        return DeviceMemory(free_memory_bytes())

    def load_weights(self) -> None:
        self._file.load()

    def store(self, spec: StateSpec, count: int) -> StateStore:
        return KvStore(spec, count, self.page_size) if spec.kind == "pages" else SlotStore(spec, count)

    def layer_stack(self, layers: Sequence[Layer]) -> KernelProgram:
        return KernelProgram(layers, self._team)

    def encoder_stack(self, layers: Sequence[Layer]) -> KernelProgram:
        return KernelProgram(layers, self._side_team)

    def host_callback(self, function: Map) -> Map:
        return lambda x: x.trace.pause(function, x)

    def embedding(self, table: Weight) -> Callable[[Indices], Floats]:
        panels = self._panels((table,))
        packed = self._file.declare(panels)
        return lambda token_ids: panels.unpack_rows(packed.array, token_ids)

    def linear(self, *stacked: Weight) -> Linear:
        biases = self._file.declare(PackedBiases(stacked)) if any(weight.bias for weight in stacked) else None
        return self._product(matmul_parts(stacked, self._panels), biases)

    def swiglu(self, gate: Weight, up: Weight) -> Map:
        return partial(PendingSwiglu, self._product([MatmulPart(self._panels((gate,), (up,)))]))

    def activation(self, curve: ActivationKind) -> Activation:
        def activate(x: SymbolicTensor, times: SymbolicTensor | None = None) -> SymbolicTensor:
            operands = activations.ActivationArgs(x.place, x.width, curve.value, (times or x).place, times is not None)
            x.trace.add(activations.activate, operands, units_per_row=1)
            return x

        return activate

    def rms_norm(self, scale: Weight, eps: float) -> Map:
        packed = self._scales(scale)
        return lambda x: _normalize(x, range(1), packed, eps, x.trace.symbol(x.width))

    def head_norm(self, scale: Weight, eps: float, heads: range) -> Map:
        packed = self._scales(scale)
        return lambda x: _normalize(x, heads, packed, eps, x)

    def layer_norm(self, scale: Weight, eps: float) -> Map:
        scales, biases = self._scales(scale), self._file.declare(PackedBiases((scale,)))

        def normalize(x: SymbolicTensor) -> SymbolicTensor:
            out = x.trace.symbol(x.width)
            operands = rowwise.LayerNormArgs(x.place, x.width, scales.array, biases.array, float(eps), out.place)
            x.trace.add(rowwise.layer_norm, operands, units_per_row=1)
            return out

        return normalize

    def rope(self, table: Floats, heads: int, head_dim: int) -> Layer:
        def rotate(x: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            operands = rowwise.RopeArgs(x.place, x.width, heads, head_dim, table.shape[2], table)
            x.trace.add(rowwise.rope, operands, units_per_row=1)
            return x

        return rotate

    def attention(self, state: StateSpec, heads: int, window: int | None = None) -> Layer:
        return attention_layer(self._main_isa, state, heads, self.page_size, window)

    def convolution(self, state: StateSpec, taps: Weight) -> Layer:
        packed = self._scales(taps)

        def convolve(x: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            operands = recurrence.ConvolutionArgs(x.place, x.width, packed.array, state.shape[0], _slots(batch, state))
            x.trace.add(recurrence.convolve, operands, units=-(-x.width // recurrence.STRIP))
            return x

        return convolve

    def delta_rule(self, state: StateSpec, log_rates: Weight, offsets: Weight) -> RecurrentLayer:
        heads, key_dim, value_dim = state.shape
        packed = self._scales(log_rates), self._scales(offsets)

        def recur(qkv: SymbolicTensor, gates: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            out = qkv.trace.symbol(heads * value_dim)
            shape = (qkv.width - out.width) // (2 * key_dim), heads, key_dim, value_dim
            arrays = packed[0].array, packed[1].array, _slots(batch, state)
            operands = recurrence.DeltaRuleArgs(qkv.place, qkv.width, gates.place, *shape, *arrays, out.place)
            qkv.trace.add(recurrence.delta_rule, operands, units_per_row=heads)
            return out

        return recur

    def from_numpy(self, x: Floats) -> Floats:
        return x

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def sample(self, logits: Floats, draws: Sequence[SampleSpec]) -> list[int | None]:
        assert logits.strides[1] == logits.itemsize
        options = [draw.sampling for draw in draws]
        operands = sampling.SampleArgs(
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
        instruction = KernelCall(sampling.sample, operands, units_per_row=1)
        self._team.run(table_of([instruction]), StepArgs(len(draws)), on_progress=lambda: None)
        return [None if token_id == sampling.NO_TOKEN else token_id for token_id in operands.out.tolist()]

    @cached_property
    def _side_team(self) -> ThreadPool:
        return ThreadPool(self._cores.another_seat())

    def _panels(self, *parts: tuple[Weight, ...]) -> PackedMatrix:
        precision = self._weights.precision_of(*(weight for part in parts for weight in part))
        return panels_for(self._isa, parts, precision, self._weights.group_size(precision))

    def _scales(self, weight: Weight) -> PackedArray:
        self._weights.check(weight)
        return self._file.declare(PackedVector(weight))

    def _product(self, pieces: Iterable[MatmulPart], biases: PackedArray | None = None) -> Matmul:
        return Matmul({piece: self._file.declare(piece.panels) for piece in pieces}, biases, self._isa)


def panels_for(isa: CpuIsa, parts: tuple[tuple[Weight, ...], ...], precision: Precision, group: int) -> PackedMatrix:
    return (PackedKQuantMatrix if precision.is_k_quant else PackedMatrix)(
        parts, precision, group, multiplies(isa, precision)
    )


def attention_layer(isa: CpuIsa, state: StateSpec, heads: int, page_size: int, window: int | None = None) -> Layer:
    _, kv_heads, head_dim = state.shape
    shape, kernel = (kv_heads, head_dim, page_size, heads // kv_heads, window or _NO_WINDOW), attention.attend
    if multiplies(isa, Precision.BFLOAT16):
        from model_engine.backends.cpu.kernels.x86.attention import attend as kernel

    def attend(qkv: SymbolicTensor, batch: Batch) -> SymbolicTensor:
        store, out = batch.stores[state], qkv.trace.symbol(heads * head_dim)
        assert isinstance(store, KvStore)
        pages = store.keys, store.values
        operands = attention.AttentionArgs(qkv.place, qkv.width, *pages, *shape, out.place, isa is CpuIsa.AMX)
        qkv.trace.add(attention.store_kv, operands, units=kv_heads)
        qkv.trace.add(kernel, operands, units_per_row=kv_heads)
        return out

    return attend


def _normalize(x: SymbolicTensor, heads: range, scale: PackedArray, eps: float, out: SymbolicTensor) -> SymbolicTensor:
    size = len(scale.array)
    operands = rowwise.RmsNormArgs(x.place, x.width, heads.start, heads.stop, size, scale.array, float(eps), out.place)
    x.trace.add(rowwise.rms_norm, operands, units_per_row=1)
    return out


def _slots(batch: Batch, state: StateSpec) -> Floats:
    store = batch.stores[state]
    assert isinstance(store, SlotStore)
    return store.array
