"""Implements the backend interface on the CPU. An operation computes nothing: it adds kernel calls to a trace."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import chain

import numpy as np

from baton_common.settings import AMX_CHUNK_TOKENS, CPU_CHUNK_TOKENS, CpuIsa
from baton_common.system.host import free_memory_bytes
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.attention_calls import attention_layer
from model_engine.backends.cpu.expert_calls import CpuMixture
from model_engine.backends.cpu.isa import numerics_name, uses_bfloat16
from model_engine.backends.cpu.kernels import activations, all_reduce, recurrence, rowwise, sampling
from model_engine.backends.cpu.kernels.jit import Floats, KernelStepArgs
from model_engine.backends.cpu.matmul_calls import CpuLinear, KernelCallWeights, PendingSwiglu, split_matrix
from model_engine.backends.cpu.packed_file import PackedFileEntry, PackedWeightFile
from model_engine.backends.cpu.packing import PackedBiases, PackedMatrix, PackedVector, packed_matrix
from model_engine.backends.cpu.program import KernelCall, SymbolicTensor, TracedLayerStack, call_table
from model_engine.backends.cpu.stores import CpuPagedKvStore, RecurrentStateStore
from model_engine.backends.cpu.thread_pool import KernelThreadPool
from model_engine.backends.host_backend import HostBackend
from model_engine.backends.interface import (
    Activation,
    ActivationKind,
    AttentionOptions,
    DeviceMemory,
    ExpertShard,
    Layer,
    Linear,
    LowRankUpdate,
    Map,
    Mixture,
    RankSums,
    RecurrentLayer,
    RotaryTable,
    Routing,
    unfused_gated_linear,
)
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import GROUP


class CpuBackend(HostBackend):
    device = "cpu"
    device_lock = nullcontext()

    def __init__(
        self,
        weights: WeightLoader,
        page_size: int,
        cores: CoreShare,
        pool: KernelThreadPool,
        file: PackedWeightFile,
        isa: CpuIsa,
    ) -> None:
        self.numerics = f"cpu/{numerics_name(isa, weights.matrix_precisions)}/{weights.precision}"
        # A model that is mostly in float16 or float32 keeps those digits in attention too.
        self._main_isa = isa if uses_bfloat16(isa, weights.main_precision) else CpuIsa.BASELINE
        self.chunk_tokens = AMX_CHUNK_TOKENS if self._main_isa is CpuIsa.AMX else CPU_CHUNK_TOKENS
        self._isa = isa
        self._weights = weights
        self._file = file
        self.page_size = page_size
        self._cores = cores
        self._threads = pool
        self._adapter_bytes = 0

    @property
    def weight_bytes(self) -> int:
        return self._file.size_bytes + self._adapter_bytes

    def memory(self) -> DeviceMemory:
        return DeviceMemory(free_memory_bytes())

    def load_weights(self) -> None:
        self._file.load()

    def store(self, spec: LayerCacheSpec, count: int) -> LayerCacheStore:
        return (
            CpuPagedKvStore(spec, count, self.page_size) if spec.kind == "pages" else RecurrentStateStore(spec, count)
        )

    def layer_stack(self, layers: Sequence[Layer]) -> TracedLayerStack:
        return TracedLayerStack(layers, self._threads)

    def encoder_stack(self, layers: Sequence[Layer]) -> TracedLayerStack:
        return TracedLayerStack(layers, self._encoder_threads)

    def callback(self, function: Map) -> Map:
        return lambda x: x.trace.add_callback(function, x)

    def all_reduce(self, ranks: RankSums) -> Map:
        if (memory := ranks.exchange_memory) is None:
            return self.callback(ranks.sum)

        def add_up(x: SymbolicTensor) -> SymbolicTensor:
            x.trace.add(all_reduce.all_reduce, all_reduce.AllReduceArgs(x.offset, x.width, *memory), units=1)
            return x

        return add_up

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Floats]:
        matrix = self._matrix((table,))
        packed = self._file.declare(matrix)
        return lambda token_ids: matrix.unpack_rows(packed.array, token_ids)

    def linear(self, *stacked: WeightSpec) -> CpuLinear:
        return self._matmul(split_matrix(stacked, self._weights.precision_of, self._matrix), self._biases(stacked))

    def head_linear(self, heads: Sequence[WeightSpec]) -> Map:
        (width, depth), precision = heads[0].shape, self._weights.precision_of(*heads)
        if depth % GROUP:  # narrower types pad the depth, and would read past the last head
            precision = WeightPrecision.FLOAT32
        matrices = (packed_matrix(self._isa, ((head,),), precision) for head in heads)
        return self._matmul(KernelCallWeights(each, at * depth, at * width) for at, each in enumerate(matrices))

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
        if kind is not ActivationKind.SILU or gate.bias or up.bias:
            return unfused_gated_linear(self, gate, up, kind)
        return partial(PendingSwiglu, self._matmul([KernelCallWeights(self._matrix((gate,), (up,)))]))

    def experts(self, shard: ExpertShard, routing: Routing) -> Mixture:
        def matmuls(*parts: Sequence[WeightSpec]) -> list[CpuLinear]:
            precision = self._weights.precision_of(*chain(*parts))
            packed = partial(packed_matrix, self._isa, precision=precision)
            if len(parts) == 2:
                return [
                    self._matmul([KernelCallWeights(packed(((gate,), (up,))))]) for gate, up in zip(*parts, strict=True)
                ]
            splits = (split_matrix((each,), lambda _: precision, lambda stack: packed((stack,))) for each in parts[0])
            return [self._matmul(split, self._biases((each,))) for split, each in zip(splits, parts[0], strict=True)]

        # An expert sees only its share of a chunk's tokens, so it takes more of them to repay reading its weights.
        self.chunk_tokens = max(
            self.chunk_tokens, min(AMX_CHUNK_TOKENS, CPU_CHUNK_TOKENS * shard.total // routing.top_k)
        )
        gates, ups, downs = zip(*shard.weights, strict=True)
        is_swiglu = shard.activation is ActivationKind.SILU and not (gates[0].bias or ups[0].bias)
        inputs = (matmuls(gates, ups), []) if is_swiglu else (matmuls(gates), matmuls(ups))
        scales, biases = (
            self._vector(each) if each else None for each in (routing.expert_scales, routing.choice_biases)
        )
        activate = self.activation(shard.activation, shard.limit)
        return CpuMixture(shard, routing, scales, biases, *inputs, activate, matmuls(downs))

    def low_rank(self, down: Floats, up: Floats, column: int) -> LowRankUpdate:
        self._adapter_bytes += down.nbytes + up.nbytes

        def update(x: SymbolicTensor, out: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            _, rank, width = up.shape
            args = rowwise.LowRankArgs(x.offset, x.width, down, up, rank, width, out.offset, out.width, column)
            x.trace.add(rowwise.add_low_rank, args, units_per_row=1)
            return out

        return update

    def activation(self, kind: ActivationKind, limit: float = 0.0) -> Activation:
        def activate(x: SymbolicTensor, times: SymbolicTensor | None = None) -> SymbolicTensor:
            factor = (times or x).offset, times is not None
            args = activations.ActivationArgs(x.offset, x.width, kind.value, float(limit), *factor)
            x.trace.add(activations.activate, args, units_per_row=x.height)
            return x

        return activate

    def add(self, factor: float | WeightSpec = 1.0) -> Linear:
        packed = self._vector(factor) if isinstance(factor, WeightSpec) else None

        def add(x: SymbolicTensor, residual: SymbolicTensor | None = None) -> SymbolicTensor:
            out, array = residual or x, packed.array if packed else np.array([factor], np.float32)
            args = rowwise.AddArgs(x.offset, x.width, array, out.offset, residual is not None)
            x.trace.add(rowwise.add, args, units_per_row=1)
            return out

        return add

    def clamp(self, low: WeightSpec, high: WeightSpec) -> Map:
        """Only an encoder clamps, and its matmuls take far longer, so this needs no kernel."""
        lowest, highest = self._vector(low), self._vector(high)
        return self.callback(lambda x: np.clip(x, lowest.array[0], highest.array[0], out=x))

    def select(self, features: Sequence[int] | Indices) -> Callable[..., SymbolicTensor]:
        def copy(*inputs: SymbolicTensor) -> SymbolicTensor:
            out, sources = inputs[0].trace.tensor(len(features)), np.array(features, np.int64)
            for x in inputs:
                (places,) = np.nonzero((sources >= 0) & (sources < x.width))
                moves = np.stack([sources[places], places], axis=1)
                args = rowwise.SelectArgs(x.offset, x.width, moves, len(moves), out.offset, out.width)
                x.trace.add(rowwise.select, args, units_per_row=1)
                sources -= x.width
            return out

        return copy

    def rms_norm(self, scale: WeightSpec, eps: float) -> Map:
        packed = self._vector(scale)
        return lambda x: _normalize(x, range(1), packed, eps, x.trace.tensor(x.width))

    def head_norm(self, scale: WeightSpec, eps: float, heads: range) -> Map:
        packed = self._vector(scale)
        return lambda x: _normalize(x, heads, packed, eps, x)

    def layer_norm(self, scale: WeightSpec, eps: float) -> Map:
        scales, biases = self._vector(scale), self._file.declare(PackedBiases((scale,)))

        def normalize(x: SymbolicTensor) -> SymbolicTensor:
            out = x.trace.tensor(x.width)
            args = rowwise.LayerNormArgs(x.offset, x.width, scales.array, biases.array, float(eps), out.offset)
            x.trace.add(rowwise.layer_norm, args, units_per_row=1)
            return out

        return normalize

    def rope(self, table: RotaryTable, heads: int, head_dim: int) -> Layer:
        has_axes = table.axes is not None
        angles = int(table.angles.shape[2]), table.distance, table.angles, table.axes if has_axes else 0, has_axes

        def rotate(x: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            x.trace.add(rowwise.rope, rowwise.RopeArgs(x.offset, x.width, heads, head_dim, *angles), units_per_row=1)
            return x

        return rotate

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> Layer:
        sinks, biases = (self._vector(each) if each else None for each in (options.sinks, options.distance_biases))
        return attention_layer(self._main_isa, state, heads, self.page_size, options, sinks, biases)

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        packed = self._vector(taps)

        def convolve(x: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            args = recurrence.ConvolutionArgs(x.offset, x.width, packed.array, state.shape[0], _slots(batch, state))
            x.trace.add(recurrence.convolve, args, units=-(-x.width // recurrence.STRIP))
            return x

        return convolve

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> RecurrentLayer:
        heads, key_dim, value_dim = state.shape
        packed = self._vector(log_rates), self._vector(offsets)

        def recur(qkv: SymbolicTensor, gates: SymbolicTensor, batch: Batch) -> SymbolicTensor:
            out = qkv.trace.tensor(heads * value_dim)
            shape = (qkv.width - out.width) // (2 * key_dim), heads, key_dim, value_dim
            arrays = packed[0].array, packed[1].array, _slots(batch, state)
            args = recurrence.DeltaRuleArgs(qkv.offset, qkv.width, gates.offset, *shape, *arrays, out.offset)
            qkv.trace.add(recurrence.delta_rule, args, units_per_row=heads * -(-value_dim // recurrence.BAND))
            return out

        return recur

    def from_numpy(self, x: Floats) -> Floats:
        return x

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def take(self, x: Floats, rows: Sequence[int]) -> Floats:
        return x if rows == [*range(len(x))] else x[rows]

    def synchronize(self) -> None:
        pass

    def sample(self, logits: Floats, specs: Sequence[SampleSpec]) -> list[int | None]:
        assert logits.strides[1] == logits.itemsize
        params = [spec.sampling for spec in specs]
        args = sampling.SampleArgs(
            logits,
            logits.shape[1],
            logits.strides[0] // logits.itemsize,
            np.array([0 if each.greedy else each.temperature for each in params], np.float32),
            np.array([each.top_k for each in params], np.int64),
            np.array([each.top_p for each in params], np.float32),
            np.array([each.min_p for each in params], np.float32),
            np.array([spec.key for spec in specs], np.uint64),
            np.empty(len(specs), np.int64),
        )
        call = KernelCall(sampling.sample, args, units_per_row=1)
        self._threads.run(call_table([call]), KernelStepArgs(len(specs)), on_progress=lambda: None)
        return [None if token_id == sampling.NO_TOKEN else token_id for token_id in args.out.tolist()]

    @cached_property
    def _encoder_threads(self) -> KernelThreadPool:
        return KernelThreadPool(self._cores.sibling())

    def _matrix(self, *parts: tuple[WeightSpec, ...]) -> PackedMatrix:
        precision = self._weights.precision_of(*(weight for part in parts for weight in part))
        return packed_matrix(self._isa, parts, precision)

    def _vector(self, weight: WeightSpec) -> PackedFileEntry:
        self._weights.check(weight)
        return self._file.declare(PackedVector(weight))

    def _biases(self, stacked: tuple[WeightSpec, ...]) -> PackedFileEntry | None:
        return self._file.declare(PackedBiases(stacked)) if any(weight.bias for weight in stacked) else None

    def _matmul(self, submatrices: Iterable[KernelCallWeights], biases: PackedFileEntry | None = None) -> CpuLinear:
        return CpuLinear({each: self._file.declare(each.matrix) for each in submatrices}, biases, self._isa)


def _normalize(
    x: SymbolicTensor, heads: range, scale: PackedFileEntry, eps: float, out: SymbolicTensor
) -> SymbolicTensor:
    size = len(scale.array)
    args = rowwise.RmsNormArgs(x.offset, x.width, heads.start, heads.stop, size, scale.array, float(eps), out.offset)
    x.trace.add(rowwise.rms_norm, args, units_per_row=1)
    return out


def _slots(batch: Batch, state: LayerCacheSpec) -> Floats:
    store = batch.stores[state]
    assert isinstance(store, RecurrentStateStore)
    return store.array
