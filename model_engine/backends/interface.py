"""The backend interface that model files are written against.

A model asks the backend for its layers, naming the weights of each. Nothing is read until
`load_weights`, so the memory that a model needs is known before it is spent.

Layers run only inside a `layer_stack`. A backend may call them just once, to record what they do, so they must do the
same for every batch, and look at no tensor's values.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightSpec

# `[rows, features]` in the backend's own array type. Outside a layer stack, rows may be indexed, set and added.
Tensor: TypeAlias = Any
Layer: TypeAlias = Callable[[Tensor, Batch], Tensor]
RecurrentLayer: TypeAlias = Callable[[Tensor, Tensor, Batch], Tensor]  # takes qkv and gates
Map: TypeAlias = Callable[[Tensor], Tensor]


class ActivationKind(Enum):
    SIGMOID, SILU, GELU, GELU_TANH = range(4)


class DeviceMemory(NamedTuple):
    free_bytes: int
    total_bytes: int | None = None  # None for a device that uses the host's memory


class LayerStack(Protocol):
    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        """The result is valid until the next call. Calls to `on_progress` show that a slow step is not stuck."""


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + x @ weight.T + bias`. The residual's memory may be reused for the result."""


class Activation(Protocol):
    def __call__(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        """`activation(x) * times`. The memory of `x` may be reused for the result."""


class Backend(Protocol):
    device: str
    page_size: int
    chunk_tokens: int  # enough prompt tokens to keep the device busy for a step
    numerics: str  # names everything about this backend that can change a result's bits, beyond `build_digest`

    @property
    def device_lock(self) -> AbstractContextManager[Any]:
        """Hold this while working on tensors, since some devices serve one thread at a time. Stores take it too."""

    @property
    def weight_bytes(self) -> int:
        """The memory that the layers made so far will need."""

    def memory(self) -> DeviceMemory: ...

    def load_weights(self) -> None: ...

    def store(self, spec: LayerCacheSpec, count: int) -> LayerCacheStore:
        """Allocates that many pages or state slots for one `LayerCacheSpec`."""

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """Returns a callable that runs the layers one after another."""

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """A layer stack that may run while a step does. All encoder stacks must be called from one thread."""

    def host_callback(self, function: Map) -> Map:
        """Wraps a function that, unlike a layer, is called at every run with real values, to change them in place."""

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]: ...

    def linear(self, *stacked: WeightSpec) -> Linear:
        """One fused matmul with several matrices, whose outputs lie side by side."""

    def swiglu(self, gate: WeightSpec, up: WeightSpec) -> Map:
        """`silu(x @ gate.T) * (x @ up.T)`. The result may only be passed straight to one `linear`."""

    def activation(self, kind: ActivationKind) -> Activation: ...

    def rms_norm(self, scale: WeightSpec, eps: float) -> Map: ...

    def head_norm(self, scale: WeightSpec, eps: float, heads: range) -> Map:
        """The RMS norm of each of those heads, in place. A head is as wide as the scale."""

    def layer_norm(self, scale: WeightSpec, eps: float) -> Map:
        """The bias is `scale.bias`."""

    def rope(self, table: NDArray[np.float32], heads: int, head_dim: int) -> Layer:
        """Rotates the first `heads` heads of a row in place: the features that the table covers, paired by halves."""

    def attention(self, state: LayerCacheSpec, heads: int, window: int | None = None) -> Layer:
        """Takes rows of queries, keys and values, stores the keys and values, and attends to the KV cache.

        A row sees the positions up to its own, and with a sliding window only the last `window` of them.
        """

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        """SiLU of a causal depthwise convolution. The state slot holds the previous input rows, oldest first.

        `taps` is `[width, features]`, and the slot `[width - 1, features]`. A slot counts as zeros at position 0.
        """

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> RecurrentLayer:
        """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). The state is `[heads, key_dim, value_dim]`.

        A row of `gates` is `b` for each head, then `a`. Several heads may share a query and a key, which are scaled
        to unit length. For each head, with its state `S`:

            S *= exp(-exp(log_rate) * softplus(a + offset))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int | None]:
        """Samples one token for each row, as `model_engine.sampling.sampler` defines it."""
