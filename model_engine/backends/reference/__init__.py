"""The backend interface in plain torch and float32: slow, short, and the oracle for the other backends.

torch picks its order of summation by shape, so results here depend on the batch in their last bits.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton_common.errors import SetupError, first_line
from baton_common.settings import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from baton_common.system.host import free_memory_bytes
from model_engine.backends import interface
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.interface import Activation, ActivationKind, DeviceMemory, Layer, LayerStack, Linear, Map
from model_engine.backends.reference import mixers
from model_engine.cache.state import Indices, LayerCacheSpec, PageCopier
from model_engine.sampling import sampler
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec

_ACTIVATIONS: dict[ActivationKind, Map] = {
    ActivationKind.SIGMOID: torch.sigmoid,
    ActivationKind.SILU: functional.silu,
    ActivationKind.GELU: functional.gelu,
    ActivationKind.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


class TorchLayerCacheStore:
    """One state's memory on a torch device. Copies to and from CUDA go through pinned memory, which torch caches."""

    def __init__(
        self, spec: LayerCacheSpec, cells: int, device: torch.device, lock: AbstractContextManager[Any]
    ) -> None:
        self._device_lock = lock
        self.tensor = torch.empty((cells, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)

    def read(self, cells: Indices) -> NDArray[Any]:
        with self._device_lock:
            return self._staging(len(cells)).copy_(self.tensor[cells]).numpy()

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        staging = self._staging(len(cells))
        np.copyto(staging.numpy(), values)
        with self._device_lock:
            self.tensor[cells] = staging.to(self.tensor.device, non_blocking=self.tensor.is_cuda)

    def copy(self, sources: Indices, targets: Indices) -> None:
        with self._device_lock:
            self.tensor[targets] = self.tensor[sources]

    def read_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        with self._device_lock:
            both = self.tensor[:, :, heads][torch.from_numpy(cells)]  # [tiles, positions, 2, heads, head_dim]
            torch.from_numpy(keys).copy_(both[:, :, 0].permute(0, 2, 3, 1))
            torch.from_numpy(values).copy_(both[:, :, 1].permute(0, 2, 1, 3))

    def write_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        with self._device_lock:
            for index, (tiles, order) in enumerate([(keys, (0, 3, 1, 2)), (values, (0, 2, 1, 3))]):
                moved = torch.tensor(tiles, device=self.tensor.device)
                self.tensor[:, index, heads][torch.from_numpy(cells)] = moved.permute(order)

    @classmethod
    def page_copier(cls, parts: Sequence[tuple[Self, slice]]) -> PageCopier | None:
        return None

    def _staging(self, cells: int) -> Tensor:
        return torch.empty((cells, *self.tensor.shape[1:]), dtype=self.tensor.dtype, pin_memory=self.tensor.is_cuda)


class ReferenceBackend:
    def __init__(self, weights: WeightLoader, page_size: int, cores: CoreShare, device: str) -> None:
        try:
            self._device = torch.ones(1, device=device).device  # runs a kernel, which a GPU may have no code for
        except (RuntimeError, AssertionError, ImportError) as error:
            raise SetupError(f"Cannot use --device {device}: {first_line(error)}.") from error
        self.device = str(self._device)
        self.page_size = page_size
        self.chunk_tokens = CPU_CHUNK_TOKENS if self.device == "cpu" else GPU_CHUNK_TOKENS
        self.device_lock = threading.RLock() if self._device.type == "mps" else nullcontext()
        self.numerics = f"reference/{self._device.type}/{weights.precision}/torch-{torch.__version__}"
        self._cores = cores
        self._weights = weights
        self._mixers: Any = mixers  # `CudaBackend` puts its Triton kernels here
        self._stacks: dict[tuple[WeightSpec, ...], WeightPrecision] = {}
        self._vectors: set[WeightSpec] = set()
        self._tensors: dict[tuple[WeightSpec, ...] | WeightSpec, Tensor] = {}
        self._biases: dict[tuple[WeightSpec, ...], Tensor] = {}

    @property
    def weight_bytes(self) -> int:
        stacks = self._stacks.items()
        matrices = sum(self._dtype(precision).itemsize * each.size for stack, precision in stacks for each in stack)
        return matrices + 4 * sum(weight.size for weight in self._vectors)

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
            matrices = [torch.from_numpy(self._read(weight, precision)).to(self._dtype(precision)) for weight in stack]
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

    def host_callback(self, function: Map) -> Map:
        return function

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]:
        self._stacks[table,] = self._weights.precision_of(table)
        return lambda token_ids: self._tensors[table,][token_ids].float()

    def linear(self, *stacked: WeightSpec) -> Linear:
        self._stacks[stacked] = self._weights.precision_of(*stacked)

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            matrix = self._tensors[stacked]
            product = functional.linear(x.to(matrix.dtype), matrix)
            if stacked in self._biases:
                product = product + self._biases[stacked]
            return product.float() if residual is None else residual + product

        return multiply

    def swiglu(self, gate: WeightSpec, up: WeightSpec) -> Map:
        both, silu = self.linear(gate, up), self.activation(ActivationKind.SILU)
        return lambda x: silu(*both(x).chunk(2, dim=1))

    def activation(self, kind: ActivationKind) -> Activation:
        return lambda x, times=None: _ACTIVATIONS[kind](x) if times is None else _ACTIVATIONS[kind](x) * times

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

    def rope(self, table: NDArray[np.float32], heads: int, head_dim: int) -> Layer:
        angles, half = self.from_numpy(table), table.shape[2]

        def rotate(x: Tensor, batch: Batch) -> Tensor:
            cos, sin = angles[batch.positions][:, None].unbind(2)  # [rows, 1, half]
            rotated = x.view(len(x), -1, head_dim)[:, :heads, : 2 * half]
            first, second = rotated.chunk(2, dim=2)
            rotated[:] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
            return x

        return rotate

    def attention(self, state: LayerCacheSpec, heads: int, window: int | None = None) -> Layer:
        pages = -1, self.page_size, *state.shape
        return lambda qkv, batch: self._mixers.attend(qkv, batch, _memory(batch, state).view(pages), heads, window)

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        self._declare(taps)
        return lambda x, batch: self._mixers.convolve(x, batch, _memory(batch, state), self._tensors[taps])

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> interface.RecurrentLayer:
        self._declare(log_rates, offsets)
        return lambda qkv, gates, batch: self._mixers.delta_rule(
            qkv, gates, batch, _memory(batch, state), self._tensors[log_rates], self._tensors[offsets]
        )

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self._device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().numpy()

    def sample(self, logits: Tensor, specs: Sequence[sampler.SampleSpec]) -> list[int | None]:
        return [sampler.sample(row, spec) for row, spec in zip(self.to_numpy(logits), specs, strict=True)]

    @cached_property
    def _encoder_cores(self) -> CoreShare:
        return self._cores.sibling()

    def _dtype(self, precision: WeightPrecision) -> torch.dtype:
        """The type in which a matrix of that precision is kept and multiplied."""
        return torch.float32

    def _declare(self, *vectors: WeightSpec) -> None:
        for weight in vectors:
            self._weights.check(weight)
            self._vectors.add(weight)

    def _read(self, weight: WeightSpec, precision: WeightPrecision) -> NDArray[np.float32]:
        own = self._weights.precision_of(weight)  # a quantized matrix keeps its bits, whatever it is stacked with
        if precision.is_integer and own.is_integer:
            return self._weights.read_groups(weight, own).values(weight.shape[1])
        return self._weights.read(weight).astype(np.float32)


def _run(layers: Sequence[Layer], cores: CoreShare, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
    with cores.in_use():
        for layer in layers:
            torch.set_num_threads(cores.claim())
            x = layer(x, batch)
            on_progress()
    return x


def _memory(batch: Batch, state: LayerCacheSpec) -> Tensor:
    store = batch.stores[state]
    assert isinstance(store, TorchLayerCacheStore)
    return store.tensor
