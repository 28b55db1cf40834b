"""What the image and audio encoders share. They run beside the steps, on the same kernels."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.errors import SetupError
from model_engine.backends.batch import Batch
from model_engine.backends.interface import Activation, AttentionOptions, Backend, Layer, Map, RotaryTable
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import Encoder, Model
from model_engine.models.layers import ACTIVATIONS, Mlp, plain_mlp
from model_engine.models.layers.attention import Attention
from model_engine.models.layers.rotary import waves
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import WeightSpec

logger = logging.getLogger(__name__)

Rows: TypeAlias = NDArray[np.float32]

FRAME_TOKENS = 16  # in the encoder cache, for an encoder whose outputs have any length
HEIGHT, WIDTH = 1, 2  # among a row's three positions for RoPE


class RowsMap(Protocol):
    def __call__(self, rows: Rows, columns: int | None = None) -> Rows:
        """With `columns`, the rows are a grid of patches, which gives them their positions for RoPE."""


def with_vision(model: Model, config: Any, root: WeightScope, encoder: Callable[[Any, WeightScope], Encoder]) -> Model:
    """Gives the leader its encoder. Fine-tunes for text often keep the tower's config and drop its tensors."""
    if not (root.layout.leads and getattr(config, "vision_config", None)):
        return model
    try:
        return replace(model, encoder=encoder(config, root.as_sensitive()))
    except SetupError as error:
        logger.warning("this node takes no pictures or video: %s", error)
        return model


def sequential(
    backend: Backend, layers: Sequence[Layer], scratch: LayerCacheSpec | None = None, max_rows: int = 0
) -> RowsMap:
    """Runs layers on NumPy rows, with bidirectional attention. Each layer in turn keeps its KV in `scratch`."""
    layer_stack = backend.encoder_stack(layers)
    stores = {scratch: backend.store(scratch, -(-max_rows // backend.page_size))} if scratch else {}

    def run(rows: Rows, columns: int | None = None) -> Rows:
        assert len(rows) <= max_rows or not scratch
        batch = Batch.for_encoder(len(rows), backend.page_size, stores, columns)
        with backend.device_lock:
            return backend.to_numpy(layer_stack(backend.from_numpy(rows), batch, lambda: None)).copy()

    return run


def rowwise(backend: Backend, *maps: Map) -> RowsMap:
    return sequential(backend, [as_layer(each) for each in maps])


def as_layer(function: Map) -> Layer:
    return lambda x, _: function(x)


def squares(grid: Rows, side: int) -> Rows:
    """Cuts `[height, width, features]` into `[squares, side * side, features]`, both in reading order."""
    height, width, features = grid.shape
    cut = grid.reshape(height // side, side, width // side, side, features)
    return cut.swapaxes(1, 2).reshape(-1, side * side, features)


def learned_positions(scope: WeightScope, module: str, count: int, hidden: int) -> Callable[[], Rows]:
    return host_table(scope.backend, scope.weight(module, count, hidden))


def host_table(backend: Backend, matrix: WeightSpec) -> Callable[[], Rows]:
    """A matrix in NumPy, once the weights are loaded."""
    embedding = backend.embedding(matrix)

    @cache
    def table() -> Rows:
        with backend.device_lock:
            return backend.to_numpy(embedding(np.arange(matrix.shape[0])))

    return table


def axial_rotary(config: Any, head_dim: int, positions: int, axes: tuple[int, int]) -> RotaryTable:
    """RoPE in two dimensions: the first half of a head's pairs turn with one axis, and the others with the second."""
    count = head_dim // 4
    if head_dim % 4:
        raise SetupError(f"The vision tower's heads have {head_dim} features, which RoPE cannot divide by four.")
    frequencies = config.rope_parameters["rope_theta"] ** -(np.arange(count) / count)
    return RotaryTable(waves(np.tile(frequencies, 2), positions), 2 * count, np.repeat(axes, count))


def activation(backend: Backend, name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise SetupError(f"The encoder uses the activation {name}, which Baton does not implement.")
    return backend.activation(ACTIVATIONS[name])


def scratch_for(config: Any) -> LayerCacheSpec:
    return LayerCacheSpec.attention(
        "scratch", config.num_attention_heads, config.hidden_size // config.num_attention_heads
    )


def attention(config: Any, scope: WeightScope, *, key_bias: bool) -> Attention:
    backend, hidden = scope.backend, config.hidden_size
    biases = {"q_proj": hidden, "k_proj": hidden * key_bias, "v_proj": hidden}
    return Attention(
        [],
        backend.linear(*(scope.weight(module, hidden, hidden, biases=count) for module, count in biases.items())),
        backend.attention(scratch_for(config), config.num_attention_heads, AttentionOptions(bidirectional=True)),
        scope.linear(hidden, out_proj=hidden, biased=True),
    )


def mlp(config: Any, scope: WeightScope, activation_name: str) -> Mlp:
    hidden, inner = config.hidden_size, config.intermediate_size
    up, down = scope.linear(hidden, fc1=inner, biased=True), scope.linear(inner, fc2=hidden, biased=True)
    return plain_mlp(up, activation(scope.backend, activation_name), down)
