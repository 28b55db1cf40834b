"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import Any, Protocol

from model_engine.backends.interface import Backend, Layer, Tensor
from model_engine.cache.state import Indices, StateSpec


class Model(Protocol):
    @property
    def state(self) -> Sequence[StateSpec]:
        """What the layers keep for each sequence."""

    @property
    def layers(self) -> Sequence[Layer]:
        """Each maps `[rows, hidden]` to `[rows, hidden]`."""

    def embed(self, token_ids: Indices) -> Tensor: ...

    def logits(self, x: Tensor) -> Tensor: ...


class Family(Protocol):
    """A model's class. `config` is the checkpoint's, as `transformers` reads it."""

    def __call__(self, config: Any, backend: Backend, max_positions: int) -> Model: ...

    def unsupported_options(self, config: Any) -> list[str]: ...
