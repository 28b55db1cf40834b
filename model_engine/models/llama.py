"""Llama 2 and 3: pre-norm blocks of grouped-query attention with RoPE, and a SwiGLU MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from model_engine.backends.interface import Layer
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import Attention, TransformerBlock, decoder, decoder_scope, gated_mlp, head_norms
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import HeadRanges, scaled
from model_engine.weights import WeightSpec


@dataclass(frozen=True)
class LlamaVariant:
    """How the families that derive from Llama differ from it."""

    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False
    windows: Sequence[int | None] = ()  # each layer's sliding window


def options(config: Any) -> ConfigOptions:
    mlp_bias = getattr(config, "mlp_bias", False)
    return {"hidden_act": (config.hidden_act, ["silu"]), "mlp_bias": (mlp_bias, [False]), **rope_options(config)}


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    return build_variant(config, root, max_positions, LlamaVariant(config.attention_bias, config.attention_bias))


def build_variant(config: Any, root: WeightScope, max_positions: int, variant: LlamaVariant) -> Model:
    model, hidden, eps = decoder_scope(config, root), config.hidden_size, config.rms_norm_eps
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    heads = root.layout.heads(config.num_attention_heads, config.num_key_value_heads)
    rope = root.backend.rope(rotary_table(config, head_dim, max_positions), heads.rotated, head_dim)
    windows = variant.windows or [None] * config.num_hidden_layers
    blocks = [
        TransformerBlock(
            layer.rms_norm("input_layernorm", hidden, eps),
            _attention(config, layer / "self_attn", heads, head_dim, rope, variant, windows[number]),
            layer.rms_norm("post_attention_layernorm", hidden, eps),
            gated_mlp(config, layer / "mlp"),
        )
        for number, layer in model.own_layers("layers", config.num_hidden_layers).items()
    ]
    return decoder(config, model, blocks, model.rms_norm("norm", hidden, eps), tied=config.tie_word_embeddings)


def _attention(
    config: Any,
    scope: WeightScope,
    heads: HeadRanges,
    head_dim: int,
    rope: Layer,
    variant: LlamaVariant,
    window: int | None,
) -> Attention:
    def projection(scope: WeightScope, module: str, width: int, own: range) -> WeightSpec:
        return scope.weight(module, width, hidden, biases=width * variant.qkv_bias).rows(scaled(own, head_dim))

    hidden, state = config.hidden_size, scope.kv_state(heads, head_dim)
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    out = scope.weight("o_proj", hidden, queries, biases=hidden * variant.out_bias)
    return Attention(
        [state],
        scope.backend.linear(
            projection(scope, "q_proj", queries, heads.queries),
            projection(scope.kv_scope(config), "k_proj", keys, heads.keys),
            projection(scope.kv_scope(config), "v_proj", keys, heads.keys),
        ),
        scope.backend.attention(state, len(heads.queries), window),
        scope.row_parallel(out, scaled(heads.queries, head_dim)),
        head_norms(config, scope, heads, head_dim) if variant.head_norms else [],
        rope,
    )
