"""The backend interface in plain torch and float32: slow, short, and the oracle for the other backends.

torch picks its order of summation by shape, so results here depend on the batch in their last bits.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton_common.settings import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from baton_common.system.host import free_memory_bytes
from model_engine.backends import interface
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.host_backend import HostBackend
from model_engine.backends.interface import (
    Activation,
    ActivationKind,
    AttentionOptions,
    DeviceMemory,
    ExpertShard,
    Layer,
    LayerStack,
    Linear,
    Map,
    RankSums,
    RotaryTable,
    Routing,
)
from model_engine.backends.reference import mixers
from model_engine.backends.reference.routing import route
from model_engine.backends.reference.store import TorchLayerCacheStore, tensor_of, usable_device
from model_engine.cache.state import Indices, LayerCacheSpec
from model_engine.sampling import sampler
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec

_ACTIVATIONS: dict[ActivationKind, Map] = {
    ActivationKind.SIGMOID: torch.sigmoid,
    ActivationKind.SILU: functional.silu,
    ActivationKind.GELU: functional.gelu,
    ActivationKind.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    ActivationKind.RELU: functional.relu,
    ActivationKind.RELU_SQUARED: lambda x: functional.relu(x).square(),
}


class ReferenceBackend(HostBackend):
    def __init__(self, weights: WeightLoader, page_size: int, cores: CoreShare, device: str) -> None:
        self._device = usable_device(device)
        self.device = str(self._device)
        self.page_size = page_size
        self.chunk_tokens = CPU_CHUNK_TOKENS if self.device == "cpu" else GPU_CHUNK_TOKENS
        self.device_lock = threading.RLock() if self._device.type == "mps" else nullcontext()
        self.numerics = f"reference/{self._device.type}/{weights.precision}/torch-{torch.__version__}"
        self._cores = cores
        self._weights = weights
        self._stacks: dict[tuple[WeightSpec, ...], WeightPrecision] = {}
        self._vectors: set[WeightSpec] = set()
        self._tensors: dict[tuple[WeightSpec, ...] | WeightSpec, Tensor] = {}
        self._biases: dict[tuple[WeightSpec, ...], Tensor] = {}
        self._adapter_bytes = 0
        self._angles = cache(lambda table: self.from_numpy(table.angles))  # layers share a table

    @property
    def weight_bytes(self) -> int:
        weights = [*self._vectors, *(weight for stack in self._stacks for weight in stack)]
        return self._adapter_bytes + 4 * sum(weight.size for weight in weights)

    def memory(self) -> DeviceMemory:
        if self._device.type == "cuda":
            return DeviceMemory(*torch.cuda.mem_get_info(self._device))
        if self._device.type not in ("cpu", "mps"):
            with suppress(RuntimeError, ValueError):  # not every kind of device can tell
                return DeviceMemory(*torch.accelerator.get_memory_info(self._device))
        return DeviceMemory(free_memory_bytes())

    def load_weights(self) -> None:
        for weight in self._vectors:
            self._tensors[weight] = self.from_numpy(self._weights.read(weight).astype(np.float32))
        for stack, precision in self._stacks.items():
            matrices = [torch.from_numpy(self._read(weight, precision)) for weight in stack]
            self._tensors[stack] = torch.cat(matrices).to(self._device)
            if any(weight.bias for weight in stack):
                self._biases[stack] = self.from_numpy(self._weights.read_biases(stack))

    def store(self, spec: LayerCacheSpec, count: int) -> TorchLayerCacheStore:
        cells = count * self.page_size if spec.kind == "pages" else count
        return TorchLayerCacheStore(spec, cells, self._device, self.device_lock)

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        return partial(_run, layers, self._cores)

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        return partial(_run, layers, self._encoder_cores)

    def all_reduce(self, ranks: RankSums) -> Map:
        return self.callback(ranks.sum)

    def callback(self, function: Map) -> Map:
        return function

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]:
        self._stacks[table,] = self._weights.precision_of(table)
        return lambda token_ids: self._tensors[table,][token_ids]

    def linear(self, *stacked: WeightSpec) -> Linear:
        self._stacks[stacked] = self._weights.precision_of(*stacked)

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = functional.linear(x, self._tensors[stacked])
            if stacked in self._biases:
                product = product + self._biases[stacked]
            return product if residual is None else residual + product

        return multiply

    def head_linear(self, heads: Sequence[WeightSpec]) -> Map:
        self._stacks[stack := tuple(heads)] = self._weights.precision_of(*heads)

        def multiply(x: Tensor) -> Tensor:
            matrices = self._tensors[stack].view(len(stack), *stack[0].shape)
            return torch.einsum("rhd,hwd->rhw", x.reshape(len(x), len(stack), -1), matrices).flatten(1)

        return multiply

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
        both, activate = self.linear(gate, up), self.activation(kind)
        return lambda x: activate(*both(x).chunk(2, dim=1))

    def experts(self, shard: ExpertShard, routing: Routing) -> interface.Mixture:
        inputs = tuple(weight for expert in shard.weights for weight in (expert.gate, expert.up))
        outputs = tuple(expert.down for expert in shard.weights)
        self._stacks |= {stack: self._weights.precision_of(*stack) for stack in (inputs, outputs)}
        self._declare(*filter(None, (routing.choice_biases, routing.expert_scales)))
        activate, count = self.activation(shard.activation, shard.limit), len(outputs)

        def multiply(stack: tuple[WeightSpec, ...], x: Tensor, bounds: Tensor) -> Tensor:
            matrices, biases = self._tensors[stack].view(count, -1, x.shape[1]), self._biases.get(stack)
            return mixers.multiply_grouped(x, bounds, matrices, biases)

        def mix(x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
            vectors = (self._tensors[each] if each else None for each in (routing.choice_biases, routing.expert_scales))
            chosen, weights = route(logits, routing, *vectors)  # [rows, top_k]
            experts, order = chosen.flatten().sort(stable=True)
            bounds = torch.searchsorted(experts, torch.arange(shard.first, shard.first + count + 1, device=x.device))
            inner = activate(*multiply(inputs, x[order // routing.top_k], bounds).chunk(2, dim=1))
            results = multiply(outputs, inner, bounds)[order.argsort()].view(*chosen.shape, -1)
            total = (results * weights[..., None]).sum(dim=1)
            return total if residual is None else residual + total

        return mix

    def low_rank(self, down: NDArray[np.float32], up: NDArray[np.float32], column: int) -> interface.LowRankUpdate:
        downs, ups = (self.from_numpy(each).flatten(0, 1) for each in (down, up))
        owners = torch.arange(1, len(down) + 1, device=self._device).repeat_interleave(down.shape[1])
        self._adapter_bytes += down.nbytes + up.nbytes

        def update(x: Tensor, out: Tensor, batch: Batch) -> Tensor:
            is_own = torch.as_tensor(batch.adapters, device=x.device)[:, None] == owners
            out[:, column : column + ups.shape[1]] += torch.where(is_own, x @ downs.T, 0) @ ups
            return out

        return update

    def activation(self, kind: ActivationKind, limit: float = 0.0) -> Activation:
        return partial(activated, kind, limit)

    def add(self, factor: float | WeightSpec = 1.0) -> Linear:
        if isinstance(factor, WeightSpec):
            self._declare(factor)

        def add(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x = x * (self._tensors[factor] if isinstance(factor, WeightSpec) else factor)
            return x if residual is None else residual + x

        return add

    def clamp(self, low: WeightSpec, high: WeightSpec) -> Map:
        self._declare(low, high)
        return lambda x: x.clamp_(self._tensors[low], self._tensors[high])

    def select(self, features: Sequence[int] | Indices) -> Callable[..., Tensor]:
        indices = torch.as_tensor(np.asarray(features), device=self._device)
        return lambda *inputs: torch.cat(inputs, dim=1).index_select(1, indices)

    def rms_norm(self, scale: WeightSpec, eps: float) -> Map:
        self._declare(scale)
        return lambda x: functional.rms_norm(x, scale.shape, self._tensors[scale], eps)

    def head_norm(self, scale: WeightSpec, eps: float, heads: range) -> Map:
        norm, features = self.rms_norm(scale, eps), slice(heads.start * scale.size, heads.stop * scale.size)

        def normalize(x: Tensor) -> Tensor:
            x[:, features] = norm(x[:, features].reshape(len(x), len(heads), -1)).flatten(1)
            return x

        return normalize

    def layer_norm(self, scale: WeightSpec, eps: float) -> Map:
        bias = scale.bias
        assert bias is not None
        self._declare(scale, bias)
        return lambda x: functional.layer_norm(x, scale.shape, self._tensors[scale], self._tensors[bias], eps)

    def rope(self, table: RotaryTable, heads: int, head_dim: int) -> Layer:
        angles, count = self._angles(table), table.angles.shape[2]
        pairs = torch.arange(count, device=self._device)
        axes = 0 * pairs if table.axes is None else torch.as_tensor(table.axes, device=self._device)

        def rotate(x: Tensor, batch: Batch) -> Tensor:
            positions = torch.as_tensor(batch.rope_positions, device=x.device)[:, None, axes]  # [rows, 1, pairs]
            cos, sin = angles[positions, 0, pairs], angles[positions, 1, pairs]
            rotated = x[:, : heads * head_dim].view(len(x), heads, head_dim)
            first, second = rotated[..., :count], rotated[..., table.distance : table.distance + count]
            first[:], second[:] = first * cos - second * sin, second * cos + first * sin
            return x

        return rotate

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> Layer:
        self._declare(*filter(None, [options.sinks, options.distance_biases]))

        def attend(qkv: Tensor, batch: Batch) -> Tensor:
            pool = tensor_of(batch.stores[state]).view(-1, self.page_size, *state.shape)
            weights = {"sinks": options.sinks, "distance_biases": options.distance_biases}
            tensors = {name: self._tensors[weight] for name, weight in weights.items() if weight}
            return mixers.attend(qkv, batch, pool, heads, state.window, options, **tensors)

        return attend

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        self._declare(taps)
        return lambda x, batch: mixers.convolve(x, batch, tensor_of(batch.stores[state]), self._tensors[taps])

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> interface.RecurrentLayer:
        self._declare(log_rates, offsets)
        return lambda qkv, gates, batch: mixers.delta_rule(
            qkv, gates, batch, tensor_of(batch.stores[state]), self._tensors[log_rates], self._tensors[offsets]
        )

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self._device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().numpy()

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[list(rows)]

    def synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def sample(self, logits: Tensor, specs: Sequence[sampler.SampleSpec]) -> list[int | None]:
        return [sampler.sample(row, spec) for row, spec in zip(self.to_numpy(logits), specs, strict=True)]

    @cached_property
    def _encoder_cores(self) -> CoreShare:
        return self._cores.sibling()

    def _declare(self, *vectors: WeightSpec) -> None:
        for weight in vectors:
            self._weights.check(weight)
            self._vectors.add(weight)

    def _read(self, weight: WeightSpec, precision: WeightPrecision) -> NDArray[np.float32]:
        own = self._weights.precision_of(weight)  # a quantized matrix keeps its bits, whatever it is stacked with
        if precision.is_integer and own.is_integer:
            return self._weights.read_groups(weight, own).values(weight.shape[1])
        return self._weights.read(weight).astype(np.float32)


def activated(kind: ActivationKind, limit: float, x: Tensor, times: Tensor | None = None) -> Tensor:
    if kind is ActivationKind.CLAMPED_SWIGLU:
        assert times is not None
        x = x.clamp(max=limit)
        return x * torch.sigmoid(1.702 * x) * (times.clamp(-limit, limit) + 1)
    x = limit * torch.tanh(x / limit) if kind is ActivationKind.SOFT_CAP else _ACTIVATIONS[kind](x)
    return x if times is None else x * times


def _run(layers: Sequence[Layer], cores: CoreShare, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
    with cores.in_use():
        for layer in layers:
            torch.set_num_threads(cores.claim())
            x = layer(x, batch)
            on_progress()
    return x
