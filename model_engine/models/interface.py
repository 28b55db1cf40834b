"""What the engine needs from a model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Map, Tensor
from model_engine.cache.state import StateSpec
from model_engine.models.scope import WeightScope

ConfigOptions: TypeAlias = dict[str, tuple[Any, Collection[Any]]]  # by name: the config's value, and those that work


class StatefulLayer(Protocol):
    @property
    def state(self) -> Sequence[StateSpec]:
        """What it keeps for each sequence."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class Encoder(Protocol):
    @property
    def frame_shape(self) -> tuple[int, int]:
        """The tokens in one frame of latents, and the model's hidden size."""

    def __call__(self, piece: bytes) -> NDArray[np.float32]:
        """Encodes one image tile or spectrogram into the `[tokens, hidden]` that replace its placeholders."""


@dataclass(frozen=True)
class EmbeddingAndHead:
    embed: Callable[[Batch], Tensor]  # to [rows, hidden]
    logits: Map  # to [rows, this rank's part of the vocabulary]


@dataclass(frozen=True)
class Model:
    """As much as one rank has."""

    layers: Sequence[StatefulLayer]  # each from [rows, hidden] to the same
    ends: EmbeddingAndHead | None  # on the last stage
    encoder: Encoder | None = None  # on the leader
    skipped: tuple[str, ...] = ()  # how the names of tensors begin that it has no use for

    @property
    def state(self) -> list[StateSpec]:
        return [spec for layer in self.layers for spec in layer.state]


class ModelFamily(Protocol):
    """A module. `config` is the checkpoint's, as `transformers` reads it."""

    def options(self, config: Any) -> ConfigOptions: ...

    def build(self, config: Any, root: WeightScope, max_positions: int) -> Model: ...
