"""The kernel interface that model files are written against.

A model asks the back end for its layers, naming the weights of each. Nothing is read until
`load_weights`, so the memory that a model needs is known before it is spent.

Layers run only inside a `chain`. A back end may call them just once, to record what they do, so they must do the same
for every batch, and look at no tensor's values.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec, Store
from model_engine.sampler import Draw
from model_engine.weights import Weight

# `[rows, features]` in the back end's own array type. Others only pass it on, or pick rows from it.
Tensor: TypeAlias = Any
Layer: TypeAlias = Callable[[Tensor, Batch], Tensor]


class Chain(Protocol):
    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        """The result is valid until the next call. `on_progress` tells a slow step from a stuck one."""


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + x @ weight.T`. The residual's memory may be reused for the result."""


class Backend(Protocol):
    @property
    def numerics(self) -> str:
        """Names everything about this back end that can change a result's bits."""

    @property
    def weight_bytes(self) -> int:
        """The memory that the layers made so far will need."""

    def free_bytes(self) -> int: ...

    def load_weights(self) -> None: ...

    def store(self, spec: StateSpec, count: int) -> Store:
        """Memory for that many pages or slots of one state."""

    def chain(self, layers: Sequence[Layer]) -> Chain:
        """The layers, one after another."""

    def embedding(self, table: Weight) -> Callable[[Indices], Tensor]: ...

    def linear(self, *stacked: Weight) -> Linear:
        """One product with several matrices, whose outputs lie side by side."""

    def swiglu(self, gate: Weight, up: Weight) -> Callable[[Tensor], Tensor]:
        """`silu(x @ gate.T) * (x @ up.T)`."""

    def rms_norm(self, scale: Weight, eps: float) -> Callable[[Tensor], Tensor]: ...

    def rope(self, table: NDArray[np.float32], heads: int) -> Layer:
        """Rotates the first `heads` heads of each row in place, pairing each head's two halves."""

    def attention(self, state: StateSpec, heads: int) -> Layer:
        """From rows of queries, keys and values: stores the last two, then attends causally to what is stored."""

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def sample(self, logits: NDArray[np.float32], draws: Sequence[Draw]) -> list[int | None]:
        """One token for each row, as `model_engine.sampler` defines it."""
