"""What the image and audio encoders share. They run beside the steps, on the same kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Backend, Layer, Map
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.layers import ACTIVATIONS, Mlp, plain_mlp
from model_engine.models.layers.attention import Attention
from model_engine.models.scope import WeightScope

Rows: TypeAlias = NDArray[np.float32]
RowsMap: TypeAlias = Callable[[Rows], Rows]


def sequential(
    backend: Backend, layers: Sequence[Layer], scratch: LayerCacheSpec | None = None, max_rows: int = 0
) -> RowsMap:
    """Runs layers on NumPy rows, with bidirectional attention. Each layer in turn keeps its KV in `scratch`."""
    layer_stack = backend.encoder_stack(layers)
    stores = {scratch: backend.store(scratch, -(-max_rows // backend.page_size))} if scratch else {}

    def run(rows: Rows) -> Rows:
        assert len(rows) <= max_rows or not scratch
        batch = Batch.for_encoder(len(rows), backend.page_size, stores)
        with backend.device_lock:
            return backend.to_numpy(layer_stack(backend.from_numpy(rows), batch, lambda: None)).copy()

    return run


def rowwise(backend: Backend, *maps: Map) -> RowsMap:
    return sequential(backend, [as_layer(each) for each in maps])


def as_layer(function: Map) -> Layer:
    return lambda x, _: function(x)


def learned_positions(scope: WeightScope, module: str, count: int, hidden: int) -> Callable[[], Rows]:
    embedding = scope.backend.embedding(scope.weight(module, count, hidden))

    @cache
    def table() -> Rows:
        with scope.backend.device_lock:
            return scope.backend.to_numpy(embedding(np.arange(count)))

    return table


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


def mlp(config: Any, scope: WeightScope, activation: str) -> Mlp:
    hidden, inner = config.hidden_size, config.intermediate_size
    up, down = scope.linear(hidden, fc1=inner, biased=True), scope.linear(inner, fc2=hidden, biased=True)
    return plain_mlp(up, scope.backend.activation(ACTIVATIONS[activation]), down)
