"""BERT, RoBERTa, DistilBERT and MPNet: encoders with learned positions, and a layer norm after each residual sum."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton_common.checkpoint.pooling import ROBERTA_TYPES, DenseActivation
from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Map, Tensor
from model_engine.cache.state import Indices
from model_engine.models.interface import ConfigOptions, EmbeddingAndHead, Model
from model_engine.models.layers import ACTIVATIONS, Block, plain_mlp
from model_engine.models.layers.attention import Attention
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import Shape, WeightSpec


class _Names(NamedTuple):
    layers: str
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


_BERT = _Names(
    "encoder.layer",
    tuple(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = _Names(
    "transformer.layer",
    tuple(f"attention.{name}_lin" for name in "qkv"),
    *("attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_MPNET = _BERT._replace(
    qkv=tuple(f"attention.attn.{name}" for name in "qkv"), out="attention.attn.o", attention_norm="attention.LayerNorm"
)
_NAMES = {"distilbert": _DISTILBERT, "mpnet": _MPNET}
_BUCKETS = 32


@dataclass(frozen=True)
class _BucketsByDistance:
    """Spreads MPNet's `[buckets, heads]` of attention biases out to `[heads, distances]`.

    Each direction has half of the buckets. The nearest eight distances have one each, and from there two buckets cover
    each doubling of the distance.
    """

    reach: int

    def shape(self, before: Shape) -> Shape:
        return before[1], 2 * self.reach + 1

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        def bucket(distance: int) -> int:
            far = min(7 + (distance**2 // 64).bit_length(), _BUCKETS // 2 - 1)
            return (abs(distance) if abs(distance) < 8 else far) + _BUCKETS // 2 * (distance > 0)

        return np.ascontiguousarray(values[list(map(bucket, range(-self.reach, self.reach + 1)))].T)


def options(config: Any) -> ConfigOptions:
    return {
        "hidden_act": (_activation(config), ACTIVATIONS),
        "position_embedding_type": (getattr(config, "position_embedding_type", "absolute"), ["absolute"]),
        "is_decoder": (getattr(config, "is_decoder", False), [False]),
        **({"pad_token_id": (config.pad_token_id, [1])} if config.model_type == "mpnet" else {}),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    model, names = root.containing("embeddings.word_embeddings"), _NAMES.get(config.model_type, _BERT)
    mixing = AttentionOptions(bidirectional=True)
    if config.model_type == "mpnet":
        biases = model.weight("encoder.relative_attention_bias", _BUCKETS, config.num_attention_heads)
        mixing = replace(mixing, distance_biases=biases.viewed(_BucketsByDistance(max_positions)))
    norm = _layer_norm(config, model, "embeddings.LayerNorm")
    blocks = [_block(config, names, mixing, layer) for layer in model.stack(names.layers, config.num_hidden_layers)]
    ends = EmbeddingAndHead(_embedding(config, model / "embeddings"), lambda x: x)
    unused = f"{model.prefix}pooler.", f"{model.prefix}embeddings.position_ids", "cls.", "lm_head.", "vocab_"
    return Model([Block([], lambda x, _: norm(x)), *blocks], range(len(blocks)), ends, unused_prefixes=unused)


def classifier(config: Any, root: WeightScope) -> list[tuple[WeightSpec, DenseActivation]]:
    """The two dense layers that turn the first token's state into a cross-encoder's score."""
    first, last, hidden = "classifier.dense", "classifier.out_proj", config.hidden_size
    if config.model_type not in ROBERTA_TYPES:
        pooler = f"{root.containing('embeddings.word_embeddings').prefix}pooler.dense"
        first, last = "pre_classifier" if _is_distilled(config) else pooler, "classifier"
    return [
        (root.weight(first, hidden, hidden, biases=hidden), "ReLU" if _is_distilled(config) else "Tanh"),
        (root.weight(last, 1, hidden, biases=1), "Identity"),
    ]


def _embedding(config: Any, scope: WeightScope) -> Callable[[Batch], Tensor]:
    def table(module: str, rows: int) -> Callable[[Indices], Tensor]:
        return scope.embedding(scope.as_sensitive().weight(module, rows, config.hidden_size))

    words = table("word_embeddings", config.vocab_size)
    positions = table("position_embeddings", config.max_position_embeddings)
    has_types = config.model_type not in ("distilbert", "mpnet")
    types = table("token_type_embeddings", config.type_vocab_size) if has_types else None

    def embed(batch: Batch) -> Tensor:
        x = words(batch.token_ids) + positions(_positions(config, batch))  # [rows, hidden]
        return x + types(np.minimum(batch.token_types, config.type_vocab_size - 1)) if types else x

    return embed


def _positions(config: Any, batch: Batch) -> Indices:
    """RoBERTa counts from the padding token's id, and skips that token even where a text spells it out."""
    if config.model_type not in ROBERTA_TYPES:
        return batch.positions
    counts = batch.token_ids != config.pad_token_id
    before = np.concatenate([[0], np.cumsum(counts)])
    positions: Indices = config.pad_token_id + counts * (before[1:] - before[batch.row_bounds[batch.chunk_ids]])
    return positions


def _block(config: Any, names: _Names, mixing: AttentionOptions, layer: WeightScope) -> Block:
    backend, hidden, heads = layer.backend, config.hidden_size, config.num_attention_heads
    inner = config.hidden_dim if _is_distilled(config) else config.intermediate_size
    state = layer.kv_state(layer.layout.heads(heads, heads), hidden // heads)
    attention = Attention(
        [state],
        layer.linear(hidden, biased=True, **dict.fromkeys(names.qkv, hidden)),
        backend.attention(state, heads, mixing),
        layer.linear(hidden, biased=True, **{names.out: hidden}),
    )
    mlp = plain_mlp(
        layer.linear(hidden, biased=True, **{names.up: inner}),
        backend.activation(ACTIVATIONS[_activation(config)]),
        layer.linear(inner, biased=True, **{names.down: hidden}),
    )
    attention_norm, mlp_norm = (_layer_norm(config, layer, name) for name in (names.attention_norm, names.mlp_norm))

    def forward(x: Tensor, batch: Batch) -> Tensor:
        x = attention_norm(attention(x, batch, x))  # [rows, hidden]
        return mlp_norm(mlp(x, x))

    return Block([state], forward)


def _layer_norm(config: Any, scope: WeightScope, module: str) -> Map:
    """Checkpoints that were converted from TensorFlow call the weights gamma and beta."""
    names = ("weight", "bias") if scope.has(module) else ("gamma", "beta")
    scale, bias = (scope.tensor(f"{module}.{name}", config.hidden_size) for name in names)
    return scope.backend.layer_norm(replace(scale, bias=bias), getattr(config, "layer_norm_eps", 1e-12))


def _is_distilled(config: Any) -> bool:
    return bool(config.model_type == "distilbert")


def _activation(config: Any) -> str:
    return str(config.activation if _is_distilled(config) else config.hidden_act)
