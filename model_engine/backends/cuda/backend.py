"""The backend interface on the Triton kernels.

A matmul takes its input in the matrix's 16 bits, and adds in float32. The residual stream stays in float32, and queries
and KV are float16. What torch still does here is elementwise, and so cannot depend on the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from baton_common.protocol.messages import Logprobs
from baton_common.settings import GPU_CHUNK_TOKENS, NodeSettings
from model_engine.backends import interface
from model_engine.backends.batch import Batch
from model_engine.backends.cuda import check
from model_engine.backends.cuda.attention_plan import AttentionTiling
from model_engine.backends.cuda.deferred import ChangedHeads, Deferred, Normed, NormedSum, Value, computed
from model_engine.backends.cuda.graphs import GraphedLayers
from model_engine.backends.cuda.kernels import logits as logits_kernels
from model_engine.backends.cuda.kernels import recurrence, rowwise, sampling
from model_engine.backends.cuda.kernels.attention import PagedAttention
from model_engine.backends.cuda.kernels.heads import HeadNorm, Rope
from model_engine.backends.cuda.kv_storage import GpuKvStorage
from model_engine.backends.cuda.linear import MatrixLayers
from model_engine.backends.cuda.shared_memory import device_id
from model_engine.backends.cuda.transfers import Download, upload, use_device, wait_for_stream
from model_engine.backends.interface import (
    ActivationKind,
    AttentionOptions,
    DeviceMemory,
    Layer,
    LayerStack,
    Linear,
    Map,
    RotaryTable,
)
from model_engine.backends.reference.store import TorchLayerCacheStore, tensor_of, usable_device
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore
from model_engine.sampling.logits_processors import LogitsEdits
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightLoader, WeightSpec


class CudaBackend(MatrixLayers):
    is_asynchronous = True

    def __init__(self, weights: WeightLoader, settings: NodeSettings, device: str, cache_folder: Path) -> None:
        super().__init__(weights, usable_device(device), cache_folder)
        is_gpu = self._device.type == "cuda"
        self.device, self.page_size, self.chunk_tokens = str(self._device), settings.page_size, GPU_CHUNK_TOKENS
        self.device_lock, self.gpu_id = nullcontext(), device_id(self._device) if is_gpu else None
        gpu = torch.cuda.get_device_name(self._device) if is_gpu else "interpreter"
        self.numerics = f"cuda/{gpu}/{weights.precision}/torch-{torch.__version__}/triton-{triton.__version__}"
        self._max_sequences = settings.max_num_seqs
        self._graph_rows = (settings.chunk_tokens or GPU_CHUNK_TOKENS) + settings.max_num_seqs
        self._has_collectives = False
        self._tilings: list[AttentionTiling] = []
        self._conv_width = 0  # of the last convolution, whose output the delta rule reads
        self._angles = cache(lambda table: self.from_numpy(table.angles))  # layers share a table

    def memory(self) -> DeviceMemory:
        return self._matrices.memory()

    def load_weights(self) -> None:
        check.run_all(
            [*self._checks, check.SamplingCheck(self._weights.checkpoint.vocab_size), check.KvCopyCheck()], self._device
        )
        super().load_weights()

    def store(self, spec: LayerCacheSpec, count: int) -> TorchLayerCacheStore:
        cells = count * self.page_size if spec.kind == "pages" else count
        return TorchLayerCacheStore(spec, cells, self._device, self.device_lock)

    def kv_storage(self, stores: Mapping[LayerCacheSpec, LayerCacheStore]) -> GpuKvStorage:
        return GpuKvStorage(stores, self.page_size, self._device)

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        rows = self._graph_rows if len(layers) > 1 else 0  # an LM head has too few launches to gain from a graph
        return GraphedLayers(layers, self._tilings, rows, self._max_sequences, has_collectives=self._has_collectives)

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """Runs on a CUDA stream of its own."""
        stack = GraphedLayers(layers, self._tilings, 0, 0)
        if self._device.type != "cuda":
            return stack
        stream = torch.Stream(self._device)

        def run(x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
            use_device(self._device)
            stream.wait_stream(torch.accelerator.current_stream(x.device))
            with stream:
                out = stack(x, batch, on_progress)
            stream.synchronize()
            return out

        return run

    def callback(self, function: Map) -> Map:
        self._graph_rows = 0
        return lambda x: function(computed(x))

    def all_reduce(self, ranks: interface.RankSums) -> Map:
        if not ranks.is_recordable:
            return self.callback(ranks.sum)
        self._has_collectives = True
        return lambda x: ranks.sum(computed(x))

    def activation(self, kind: ActivationKind, limit: float = 0.0) -> interface.Activation:
        def activate(x: Value, times: Value | None = None) -> Deferred:
            factors = None if times is None else computed(times)
            return Deferred(partial(rowwise.activate, computed(x), factors, rowwise.KernelActivation.of(kind, limit)))

        return activate

    def add(self, factor: float | WeightSpec = 1.0) -> Linear:
        multiplier = self._vector(factor) if isinstance(factor, WeightSpec) else lambda: factor

        def add(x: Value, residual: Value | None = None) -> Value:
            if factor != 1:
                x = computed(x) * multiplier()
            if residual is None:
                return x
            return NormedSum(x, computed(residual)) if isinstance(x, Normed) else computed(x) + computed(residual)

        return add

    def clamp(self, low: WeightSpec, high: WeightSpec) -> Map:
        least, most = self._vector(low), self._vector(high)
        return lambda x: computed(x).clamp(least(), most())

    def select(self, features: Sequence[int] | Indices) -> Callable[..., Tensor]:
        indices = torch.as_tensor(np.asarray(features), device=self._device)

        def select(*inputs: Value) -> Tensor:
            joined = torch.cat([*map(computed, inputs)], dim=1) if len(inputs) > 1 else computed(inputs[0])
            return joined.index_select(1, indices)

        return select

    def rms_norm(self, scale: WeightSpec, eps: float) -> Map:
        scales = self._vector(scale)
        return lambda x: Normed(x, rowwise.Norm(scales(), None, float(eps)))

    def layer_norm(self, scale: WeightSpec, eps: float) -> Map:
        assert scale.bias is not None
        scales, biases = self._vector(scale), self._vector(scale.bias)
        return lambda x: Normed(x, rowwise.Norm(scales(), biases(), float(eps)))

    def head_norm(self, scale: WeightSpec, eps: float, heads: range) -> Map:
        scales = self._vector(scale)
        return lambda x: ChangedHeads.of(x, scale.size).with_norm(HeadNorm(scales(), float(eps), heads))

    def rope(self, table: RotaryTable, heads: int, head_dim: int) -> Layer:
        pairs = table.angles.shape[2]
        axes = torch.tensor(np.zeros(pairs) if table.axes is None else table.axes, device=self._device).int()
        rope = partial(Rope, self._angles(table), axes, pairs, table.distance, heads)

        def rotate(x: Value, batch: Any) -> ChangedHeads:
            return ChangedHeads.of(x, head_dim).with_rope(rope(batch.indices.rope_positions))

        return rotate

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> Layer:
        attention = PagedAttention(state, heads, options, self.page_size)
        self._tilings += {attention.tiling}.difference(self._tilings)
        self._checks.add(check.AttentionCheck.of(state, heads, options, self.page_size))
        sinks, biases = self._vector(options.sinks), self._vector(options.distance_biases)

        def attend(qkv: Value, batch: Any) -> Deferred:
            own, pool = ChangedHeads.of(qkv, attention.head_dim), tensor_of(batch.stores[state])
            return Deferred(partial(attention, own.x, own.norms, own.rope, batch.indices, pool, sinks(), biases()))

        return attend

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        self._conv_width, filters = state.shape[1], self._vector(taps)
        self._checks.add(check.RecurrenceCheck("convolve", (self._conv_width,), state.shape, (taps.shape,)))

        def convolve(x: Value, batch: Any) -> Tensor:
            return recurrence.convolve(computed(x), batch.indices, tensor_of(batch.stores[state]), filters())

        return convolve

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> interface.RecurrentLayer:
        widths, rates, shifts = (self._conv_width, 2 * state.shape[0]), self._vector(log_rates), self._vector(offsets)
        self._checks.add(check.RecurrenceCheck("delta_rule", widths, state.shape, (log_rates.shape, offsets.shape)))

        def mix(qkv: Value, gates: Value, batch: Any) -> Tensor:
            slots = tensor_of(batch.stores[state])
            return recurrence.delta_rule(computed(qkv), computed(gates), batch.indices, slots, rates(), shifts())

        return mix

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self._device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().numpy()

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        if rows == [*range(rows[0], rows[0] + len(rows))] and rows[0] * x.stride(0) % 4 == 0:  # it is still aligned
            return x[rows[0] : rows[0] + len(rows)]
        return x.index_select(0, upload(self._device, np.array(rows))[0])

    def synchronize(self) -> None:
        wait_for_stream(self._device)

    def edited(self, logits: Tensor, edits: Mapping[int, LogitsEdits]) -> Tensor:
        return logits_kernels.edited(logits, edits)

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> Download[int | None]:
        return sampling.sample(logits, specs)

    def take_tokens(self, token_ids: Sequence[int | None], rows: Sequence[int]) -> Tensor:
        return self.take(self._on_device(token_ids), rows)

    def logprobs(
        self, logits: Tensor, token_ids: Sequence[int | None], top_counts: Mapping[int, int]
    ) -> Download[Logprobs | None]:
        return logits_kernels.logprobs(logits, self._on_device(token_ids), top_counts)
