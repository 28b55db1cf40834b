"""The kernel interface that model files are written against.

A model asks the back end for its layers, naming the weights of each. Nothing is read until
`load_weights`, so the memory that a model needs is known before it is spent.

Layers run only inside a `layer_stack`. A back end may call them just once, to record what they do, so they must do the
same for every batch, and look at no tensor's values.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch
from model_engine.cache.state import Indices, StateSpec, StateStore
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import Weight

# `[rows, features]` in the back end's own array type. Outside a chain, its rows may be picked, set and added.
Tensor: TypeAlias = Any
Layer: TypeAlias = Callable[[Tensor, Batch], Tensor]
Map: TypeAlias = Callable[[Tensor], Tensor]


class ActivationKind(Enum):
    SIGMOID, SILU, GELU, GELU_TANH = range(4)


class DeviceMemory(NamedTuple):
    free_bytes: int
    card_bytes: int | None = None  # all that the device has, unless it uses the host's


class LayerStack(Protocol):
    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        """The result is valid until the next call. `on_progress` tells a slow step from a stuck one."""


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + x @ weight.T + bias`. The residual's memory may be reused for the result."""


class Activation(Protocol):
    def __call__(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        """`curve(x) * times`. The memory of `x` may be reused for the result."""


class RecurrentLayer(Protocol):
    def __call__(self, qkv: Tensor, gates: Tensor, batch: Batch) -> Tensor: ...


class Backend(Protocol):
    @property
    def device(self) -> str: ...

    @property
    def page_size(self) -> int: ...

    @property
    def chunk_tokens(self) -> int:
        """Enough prompt tokens to keep the device busy for a step."""

    @property
    def device_lock(self) -> AbstractContextManager[Any]:
        """To hold while working on tensors, since some devices serve one thread at a time. Stores do so."""

    @property
    def numerics(self) -> str:
        """Names everything about this back end that can change a result's bits, beyond `build_digest`."""

    @property
    def weight_bytes(self) -> int:
        """The memory that the layers made so far will need."""

    def memory(self) -> DeviceMemory: ...

    def load_weights(self) -> None: ...

    def store(self, spec: StateSpec, count: int) -> StateStore:
        """Memory for that many pages or slots of one state."""

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """The layers, one after another."""

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """One that runs beside the steps. All of these run on one thread."""

    def host_callback(self, function: Map) -> Map:
        """Unlike a layer, the function is called at every run, with real values. It changes them in place."""

    def embedding(self, table: Weight) -> Callable[[Indices], Tensor]: ...

    def linear(self, *stacked: Weight) -> Linear:
        """One product with several matrices, whose outputs lie side by side."""

    def swiglu(self, gate: Weight, up: Weight) -> Map:
        """`silu(x @ gate.T) * (x @ up.T)`, for one `linear` to read, and at once."""

    def activation(self, curve: ActivationKind) -> Activation: ...

    def rms_norm(self, scale: Weight, eps: float) -> Map: ...

    def head_norm(self, scale: Weight, eps: float, heads: range) -> Map:
        """The RMS norm of each of those heads, in place. A head is as wide as the scale."""

    def layer_norm(self, scale: Weight, eps: float) -> Map:
        """The scale has a bias."""

    def rope(self, table: NDArray[np.float32], heads: int, head_dim: int) -> Layer:
        """Rotates the first heads of each row in place: as much of each as the table covers, pairing its halves."""

    def attention(self, state: StateSpec, heads: int, window: int | None = None) -> Layer:
        """From rows of queries, keys and values: stores the last two, then attends to what is stored.

        A row sees up to its own position, and with a window no more than so many positions.
        """

    def convolution(self, state: StateSpec, taps: Weight) -> Layer:
        """SiLU of a causal convolution of each feature by itself. The slot has the rows before, oldest first.

        `taps` is `[width, features]`, and the slot `[width - 1, features]`. A slot counts as zeros at position 0.
        """

    def delta_rule(self, state: StateSpec, log_rates: Weight, offsets: Weight) -> RecurrentLayer:
        """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). The slot is `[heads, key_dim, value_dim]`.

        A row of `gates` is `b` for each head, then `a`. Several heads may share a query and a key, which are scaled
        to unit length. For each head, with its slot `S`:

            S *= exp(-exp(log_rate) * softplus(a + offset))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def sample(self, logits: Tensor, draws: Sequence[SampleSpec]) -> list[int | None]:
        """One token for each row, as `model_engine.sampling.sampler` defines it."""
