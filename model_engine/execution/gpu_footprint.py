"""What a rank's part of a model would take of a GPU, known without torch and without loading a tensor.

The model is built as a node builds it, on a backend that only notes which weights its layers ask for.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from baton_common.checkpoint import Checkpoint
from model_engine.backends.cuda.formats import MatrixPlanner, MatrixSpec
from model_engine.backends.interface import ActivationKind, AttentionOptions, Backend, ExpertShard, Routing
from model_engine.cache.state import LayerCacheSpec
from model_engine.models import model_family
from model_engine.models.layers.attention import head_size
from model_engine.models.scope import WeightScope
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec


class GpuFootprint(NamedTuple):
    weight_bytes: int
    state: list[LayerCacheSpec]
    shareable_bytes: int = 0  # see `DeviceMemory`


def gpu_footprint(
    checkpoint: Checkpoint, weights: WeightLoader, layout: ShardLayout, *, in_float32: bool
) -> GpuFootprint:
    """The reference kernels keep all matrices `in_float32`, and share none with other nodes."""
    if (family := model_family(checkpoint)) is None:
        return transformers_footprint(checkpoint, weights, in_float32=False)
    tally = _WeightRecorder(MatrixPlanner(weights))
    scope = WeightScope(cast(Backend, tally), weights.names, Communicator(layout))
    model = family.build(checkpoint.config, scope, checkpoint.max_model_len)
    vector_bytes, state = 4 * sum(vector.size for vector in tally.vectors), [] if checkpoint.pooling else model.state
    if in_float32:
        return GpuFootprint(vector_bytes + 4 * sum(spec.width * spec.depth for spec in tally.matrices), state)
    matrix_bytes = sum(spec.size_bytes for spec in tally.matrices)
    return GpuFootprint(vector_bytes + matrix_bytes, state, matrix_bytes)


def transformers_footprint(checkpoint: Checkpoint, weights: WeightLoader, *, in_float32: bool) -> GpuFootprint:
    """An estimate for a model that runs through `transformers`, which no rank can divide."""
    config = checkpoint.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    layer = LayerCacheSpec.attention("", heads, head_size(config))
    is_wide = in_float32 or weights.main_precision is WeightPrecision.FLOAT32
    size_bytes = (4 if is_wide else 2) * sum(map(math.prod, weights.names.values()))
    return GpuFootprint(size_bytes, [layer] * config.num_hidden_layers)


class _WeightRecorder:
    page_size = 1

    def __init__(self, planner: MatrixPlanner) -> None:
        self.matrices: set[MatrixSpec] = set()  # a set, since a tied head is the embedding's own matrix
        self.vectors: set[WeightSpec] = set()
        self._planner = planner

    def linear(self, *stacked: WeightSpec) -> None:
        self.matrices.update(self._planner.split(stacked))

    embedding = linear

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> None:
        self.matrices.add(self._planner.whole([gate, up], is_gated=True))

    def head_linear(self, heads: Sequence[WeightSpec]) -> None:
        self.matrices.add(self._planner.whole(heads))

    def experts(self, shard: ExpertShard, routing: Routing) -> None:
        self.matrices.update(self._planner.of_experts(shard))
        self.vectors.update(filter(None, (routing.choice_biases, routing.expert_scales)))

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> None:
        self.vectors.update(filter(None, [options.sinks, options.distance_biases]))

    def __getattr__(self, operation: str) -> Callable[..., None]:
        """Every other operation keeps its weights, and their biases, in float32."""

        def note(*arguments: Any, **_: Any) -> None:
            for weight in (each for each in arguments if isinstance(each, WeightSpec)):
                self.vectors.update(filter(None, (weight, weight.bias)))

        return note
