"""The kernel interface in plain torch and float32: slow, short, and the oracle for the other back ends.

torch picks its order of summation by shape, so results here depend on the batch in their last bits.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from baton_common.errors import SetupError, first_line
from baton_common.settings import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from baton_common.system.host import free_memory_bytes
from model_engine.backends.batch import Batch
from model_engine.backends.core_share import CoreShare
from model_engine.backends.interface import (
    Activation,
    ActivationKind,
    DeviceMemory,
    Layer,
    LayerStack,
    Linear,
    Map,
    RecurrentLayer,
)
from model_engine.backends.reference import mixers
from model_engine.backends.reference.store import TensorStore
from model_engine.cache.state import Indices, StateSpec
from model_engine.sampling import sampler
from model_engine.weights import Precision, Weight, Weights

_CURVES: dict[ActivationKind, Map] = {
    ActivationKind.SIGMOID: torch.sigmoid,
    ActivationKind.SILU: functional.silu,
    ActivationKind.GELU: functional.gelu,
    ActivationKind.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


class ReferenceBackend:
    def __init__(self, weights: Weights, page_size: int, cores: CoreShare, device: str) -> None:
        try:
            self._device = torch.ones(1, device=device).device  # a kernel, which a card may lack the code for
        except (RuntimeError, AssertionError, ImportError) as error:
            raise SetupError(f"Cannot use --device {device}: {first_line(error)}.") from error
        self.device = str(self._device)
        self.page_size = page_size
        self.chunk_tokens = CPU_CHUNK_TOKENS if self.device == "cpu" else GPU_CHUNK_TOKENS
        self.device_lock = threading.RLock() if self._device.type == "mps" else nullcontext()
        self.numerics = f"reference/{self._device.type}/{weights.precision}/torch-{torch.__version__}"
        self._cores = cores
        self._weights = weights
        self._mixers: Any = mixers
        self._stacks: dict[tuple[Weight, ...], Precision] = {}
        self._vectors: set[Weight] = set()
        self._tensors: dict[tuple[Weight, ...] | Weight, Tensor] = {}
        self._biases: dict[tuple[Weight, ...], Tensor] = {}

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

    def store(self, spec: StateSpec, count: int) -> TensorStore:
        return TensorStore(
            spec, count * self.page_size if spec.kind == "pages" else count, self._device, self.device_lock
        )

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        return partial(_run, layers, self._cores)

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        return partial(_run, layers, self._side_cores)

    def host_callback(self, function: Map) -> Map:
        return function

    def embedding(self, table: Weight) -> Callable[[Indices], Tensor]:
        self._stacks[table,] = self._weights.precision_of(table)
        return lambda token_ids: self._tensors[table,][token_ids].float()

    def linear(self, *stacked: Weight) -> Linear:
        self._stacks[stacked] = self._weights.precision_of(*stacked)

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            matrix = self._tensors[stacked]
            product = functional.linear(x.to(matrix.dtype), matrix)
            if stacked in self._biases:
                product = product + self._biases[stacked]
            return product.float() if residual is None else residual + product

        return multiply

    def swiglu(self, gate: Weight, up: Weight) -> Map:
        both, silu = self.linear(gate, up), self.activation(ActivationKind.SILU)
        return lambda x: silu(*both(x).chunk(2, dim=1))

    def activation(self, curve: ActivationKind) -> Activation:
        return lambda x, times=None: _CURVES[curve](x) if times is None else _CURVES[curve](x) * times

    def rms_norm(self, scale: Weight, eps: float) -> Map:
        self._declare(scale)
        return lambda x: functional.rms_norm(x, scale.shape, self._tensors[scale], eps)

    def head_norm(self, scale: Weight, eps: float, heads: range) -> Map:
        norm, features = self.rms_norm(scale, eps), slice(heads.start * scale.size, heads.stop * scale.size)

        def normalize(x: Tensor) -> Tensor:
            x[:, features] = norm(x[:, features].reshape(len(x), len(heads), -1)).flatten(1)
            return x

        return normalize

    def layer_norm(self, scale: Weight, eps: float) -> Map:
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

    def attention(self, state: StateSpec, heads: int, window: int | None = None) -> Layer:
        pages = -1, self.page_size, *state.shape
        return lambda qkv, batch: self._mixers.attend(qkv, batch, _memory(batch, state).view(pages), heads, window)

    def convolution(self, state: StateSpec, taps: Weight) -> Layer:
        self._declare(taps)
        return lambda x, batch: self._mixers.convolve(x, batch, _memory(batch, state), self._tensors[taps])

    def delta_rule(self, state: StateSpec, log_rates: Weight, offsets: Weight) -> RecurrentLayer:
        self._declare(log_rates, offsets)
        return lambda qkv, gates, batch: self._mixers.delta_rule(
            qkv, gates, batch, _memory(batch, state), self._tensors[log_rates], self._tensors[offsets]
        )

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self._device)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().numpy()

    def sample(self, logits: Tensor, draws: Sequence[sampler.SampleSpec]) -> list[int | None]:
        return [sampler.sample(row, draw) for row, draw in zip(self.to_numpy(logits), draws, strict=True)]

    @cached_property
    def _side_cores(self) -> CoreShare:
        return self._cores.another_seat()

    def _dtype(self, precision: Precision) -> torch.dtype:
        """In which such a matrix is kept and multiplied by."""
        return torch.float32

    def _declare(self, *vectors: Weight) -> None:
        for weight in vectors:
            self._weights.check(weight)
            self._vectors.add(weight)

    def _read(self, weight: Weight, precision: Precision) -> NDArray[np.float32]:
        if precision.is_integer:
            return self._weights.read_groups(weight, precision).values(weight.shape[1])
        return self._weights.read(weight).astype(np.float32)


def _run(layers: Sequence[Layer], cores: CoreShare, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
    with cores.in_use():
        for layer in layers:
            torch.set_num_threads(cores.claim())
            x = layer(x, batch)
            on_progress()
    return x


def _memory(batch: Batch, state: StateSpec) -> Tensor:
    store = batch.stores[state]
    assert isinstance(store, TensorStore)
    return store.tensor
