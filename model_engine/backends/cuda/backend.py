"""The reference backend, with 16-bit matrices, Triton kernels and CUDA graphs. Activations stay in float32."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor

from baton_common.errors import SetupError, first_line
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cuda import kernels
from model_engine.backends.cuda.check import GroupedMatmulSelfTest, KernelSelfTest, sampler_passes
from model_engine.backends.cuda.device_batch import DeviceBatch
from model_engine.backends.interface import (
    AttentionOptions,
    ExpertShard,
    Layer,
    LayerStack,
    Map,
    Mixture,
    RecurrentLayer,
    Routing,
)
from model_engine.backends.reference import ReferenceBackend
from model_engine.cache.state import LayerCacheSpec
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec

logger = logging.getLogger(__name__)

Forward: TypeAlias = Callable[[Tensor, DeviceBatch], Tensor]

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_TABLE_ENTRIES = 1 << 20
_CHECK_VOCAB_SIZE = 5000


class CudaGraphs:
    """Decode steps take longer to launch than to run. So a few batch sizes have graphs, and steps are padded."""

    def __init__(self, forward: Forward, x: Tensor, batch: Batch, max_rows: int) -> None:
        """Records every graph on rows of padding, which leave the KV pool unchanged."""
        sizes = [size for size, below in zip(_SIZES, (0, *_SIZES), strict=False) if below < max_rows]
        self._input = x.new_zeros((sizes[-1], x.shape[1]))
        self._indices = x.new_zeros(_MAX_TABLE_ENTRIES + 16 * _SIZES[-1], dtype=torch.int64)
        none, no_tables = np.zeros(0, np.int64), batch.block_tables[:, :0]
        empty = Batch.of_text(none, none, no_tables, 1, none, batch.stores)
        width = forward(self._input[:1], DeviceBatch.of(empty, x.device, 1)).shape[
            1
        ]  # the last stage drops side inputs
        self._output = x.new_zeros((sizes[-1], width))
        memory_pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        self._replays = {size: self._record(forward, empty, size, memory_pool) for size in reversed(sizes)}

    def run(self, x: Tensor, batch: Batch) -> Tensor | None:
        """Replays the smallest graph that fits the batch, or returns None if none does."""
        size = min((size for size in self._replays if size >= len(x)), default=None)
        if size is None or len(x) > len(batch.slots) or batch.block_tables.size > _MAX_TABLE_ENTRIES:
            return None
        DeviceBatch.of(batch, x.device, size - len(x), self._indices)
        self._input[: len(x)] = x
        self._replays[size]()
        return self._output[: len(x)]

    def _record(self, forward: Forward, empty: Batch, size: int, memory_pool: Any) -> Callable[[], None]:
        batch = DeviceBatch.of(empty, self._input.device, size, self._indices)

        def step() -> None:
            self._output[:size] = forward(self._input[:size], batch)

        if memory_pool is None:  # in Triton's interpreter
            return step
        step()  # a kernel cannot be compiled during a recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory_pool):
            step()
        return graph.replay


class CudaBackend(ReferenceBackend):
    def __init__(
        self, weights: WeightLoader, page_size: int, cores: CoreShare, device: str, max_sequences: int
    ) -> None:
        super().__init__(weights, page_size, cores, device)
        self._max_sequences = max_sequences
        self._checks: set[KernelSelfTest | GroupedMatmulSelfTest] = set()
        self._conv_width = 0  # the width of the last convolution, whose output the delta rule reads
        self._use_graphs = True
        self._is_gpu = self._device.type == "cuda"
        if self._is_gpu:
            torch.cuda.set_device(self._device)
        self._has_bfloat16 = not self._is_gpu or torch.cuda.is_bf16_supported(including_emulation=False)

    def load_weights(self) -> None:
        if problem := self._check_kernels():
            logger.warning("%s, so this node uses the slow reference kernels", problem)
            self.numerics += "/16-bit"
        else:
            gpu = torch.cuda.get_device_name(self._device) if self._is_gpu else "interpreter"
            versions = f"torch-{torch.__version__}/triton-{triton.__version__}"
            self._mixers, self.numerics = kernels, f"cuda/{gpu}/{self._weights.precision}/{versions}"
        super().load_weights()

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        if self._mixers is not kernels:
            return super().layer_stack(layers)
        return _GraphedLayers(layers, self._max_sequences, use_graphs=self._use_graphs)

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """Runs on a CUDA stream of its own. It is made before the kernels are checked, and so chooses at each run."""
        plain, stream = super().encoder_stack(layers), torch.Stream(self._device) if self._is_gpu else None

        def run(x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
            if self._mixers is not kernels:
                out: Tensor = plain(x, batch, on_progress)
                return out
            if stream is None:
                return _forward(layers, x, DeviceBatch.of(batch, x.device))
            stream.wait_stream(torch.accelerator.current_stream(x.device))
            with stream:
                out = _forward(layers, x, DeviceBatch.of(batch, x.device))
            stream.synchronize()
            return out

        return run

    def host_callback(self, function: Map) -> Map:
        self._use_graphs = False  # a CUDA graph would not replay the callback
        return function

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> Layer:
        if options.distance_biases:
            raise SetupError("The cuda kernels lack this model's relative attention biases; use --kernels reference.")
        _, kv_heads, head_dim = state.shape
        qkv_width = (heads * (1 + options.latent) + 2 * kv_heads * options.stores_kv) * head_dim
        arguments, sinks = (heads, state.window and 48, replace(options, sinks=None)), ((heads,),) * bool(options.sinks)
        self._checks.add(KernelSelfTest("attend", (qkv_width,), state.shape, sinks, arguments))
        return super().attention(state, heads, options)

    def experts(self, shard: ExpertShard, routing: Routing) -> Mixture:
        gate, up, down = shard.weights[0]
        for weight, parts in ((gate, 2), (down, 1)):
            dtype = self._dtype(self._weights.precision_of(*(gate, up) if parts == 2 else (down,)))
            self._checks.add(GroupedMatmulSelfTest(parts * weight.shape[0], weight.shape[1], dtype, bool(weight.bias)))
        return super().experts(shard, routing)

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        self._conv_width = state.shape[1]
        self._checks.add(KernelSelfTest("convolve", (self._conv_width,), state.shape, (taps.shape,)))
        return super().convolution(state, taps)

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> RecurrentLayer:
        widths = self._conv_width, 2 * state.shape[0]
        self._checks.add(KernelSelfTest("delta_rule", widths, state.shape, (log_rates.shape, offsets.shape)))
        return super().delta_rule(state, log_rates, offsets)

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int | None]:
        return kernels.sample(logits, specs) if self._mixers is kernels else super().sample(logits, specs)

    def _dtype(self, precision: WeightPrecision) -> torch.dtype:
        if precision is WeightPrecision.FLOAT32:
            return torch.float32
        needs_digits = precision is WeightPrecision.FLOAT16 or precision.is_k_quant
        return torch.bfloat16 if self._has_bfloat16 and not needs_digits else torch.float16

    def _check_kernels(self) -> str | None:
        """Says which kernel fails its check and how, or returns None if all pass."""
        checks = [(check.name, partial(check.passes, self._device, self.page_size)) for check in self._checks]
        for name, passes in [*checks, ("sample", partial(sampler_passes, self._device, _CHECK_VOCAB_SIZE))]:
            try:
                if not passes():
                    return f"the cuda kernel {name} differs from the reference"
            except Exception as error:  # Triton's compiler and its launcher raise many unrelated types
                return f"the cuda kernel {name} cannot run here ({first_line(error)}; Triton needs gcc and Python.h)"
        return None


class _GraphedLayers:
    """A layer stack that records CUDA graphs at its first run, and replays one whenever a step fits it."""

    def __init__(self, layers: Sequence[Layer], max_sequences: int, *, use_graphs: bool) -> None:
        self._forward = partial(_forward, layers)
        self._max_sequences = max_sequences
        self._must_record = use_graphs and len(layers) > 1  # an LM head has too few launches to gain from a graph
        self._graphs: CudaGraphs | None = None

    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        if self._must_record:
            self._must_record = False
            try:
                self._graphs = CudaGraphs(self._forward, x, batch, self._max_sequences)
            except RuntimeError as error:
                logger.warning("steps run without CUDA graphs, which could not be recorded (%s)", first_line(error))
        if self._graphs is None or (out := self._graphs.run(x, batch)) is None:
            out = self._forward(x, DeviceBatch.of(batch, x.device))
        if x.is_cuda:  # without this, a step that samples no token would seem to take no time
            torch.cuda.current_stream().synchronize()
        on_progress()
        return out


def _forward(layers: Sequence[Layer], x: Tensor, batch: Any) -> Tensor:
    for layer in layers:
        x = layer(x, batch)
    return x
