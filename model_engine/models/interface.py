"""What the engine needs from a model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Map, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.scope import WeightScope

# For each setting that changes the mathematics: the config's value, and the values that Baton implements.
ConfigOptions: TypeAlias = dict[str, tuple[Any, Collection[Any]]]


class StatefulLayer(Protocol):
    @property
    def state(self) -> Sequence[LayerCacheSpec]:
        """The KV or recurrent state that the layer keeps for each sequence."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class Encoder(Protocol):
    @property
    def frame_shape(self) -> tuple[int, int]:
        """The tokens in one frame of latents, and the width of each."""

    def __call__(self, encoder_input: bytes) -> NDArray[np.float32]:
        """Encodes one picture, tile or spectrogram into the `[tokens, hidden]` that replace its placeholders.

        The rows may be wider, and then also replace the first of the model's side inputs.
        """


@dataclass(frozen=True)
class EmbeddingAndHead:
    embed: Callable[[Batch], Tensor]  # to [rows, hidden]
    logits: Map  # to [rows, this rank's part of the vocabulary]
    last_norm: Map = lambda x: x  # the first step of `logits`, which gives an MTP head its input


@dataclass(frozen=True)
class Model:
    """One rank's shard of a model."""

    layers: Sequence[StatefulLayer]  # each maps [rows, hidden] to [rows, hidden]
    numbers: range  # of the decoder layers among them
    ends: EmbeddingAndHead | None  # only on the last pipeline stage
    encoder: Encoder | None = None  # only on the leader rank
    unused_prefixes: tuple[str, ...] = ()  # name prefixes of the checkpoint's tensors that it leaves unused on purpose
    side_width: int = 0  # features that follow the hidden ones from the embedding to the last stage; see `SideInputs`
    bidirectional_tokens: int = 0  # the most that an image has, if they attend to each other and so share a chunk
    own_bytes: int = 0  # of the weights that it holds itself, and not through the backend
    # Gives it each step's `on_progress`, which is otherwise called only between layers.
    listen: Callable[[Callable[[], None]], None] = lambda on_progress: None

    @property
    def state(self) -> list[LayerCacheSpec]:
        return [spec for layer in self.layers for spec in layer.state]


ModelBuilder: TypeAlias = Callable[[Any, WeightScope, int], Model]


class ModelFamily(Protocol):
    """What each family's module defines. `config` is the checkpoint's, as `transformers` reads it.

    One that has an MTP head also defines `build_mtp_head`, which is called like `build`.
    """

    def options(self, config: Any) -> ConfigOptions: ...

    def build(self, config: Any, root: WeightScope, max_positions: int) -> Model: ...


def layer_options(config: Any, *kinds: str) -> ConfigOptions:
    """Refuses a config whose `layer_types` has anything but these kinds."""
    others = [kind for kind in getattr(config, "layer_types", None) or () if kind not in kinds]
    return {"layer_types": (others[0], kinds)} if others else {}
