"""Llama 2 and 3: pre-norm blocks of grouped-query attention with RoPE, and a SwiGLU MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from model_engine.backends.interface import Layer
from model_engine.cache.state import StateSpec
from model_engine.models.interface import Model, Options
from model_engine.models.layers import Attention, Block, decoder, gated_mlp, head_norms
from model_engine.models.rotary import rope_options, rotary_table
from model_engine.models.scope import Scope


@dataclass(frozen=True)
class Variant:
    """How Llama's descendants differ from it."""

    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False
    windows: Sequence[int | None] = ()  # for each layer


def options(config: Any) -> Options:
    mlp_bias = getattr(config, "mlp_bias", False)
    return {"hidden_act": (config.hidden_act, ["silu"]), "mlp_bias": (mlp_bias, [False]), **rope_options(config)}


def build(config: Any, root: Scope, max_positions: int) -> Model:
    return descendant(config, root, max_positions, Variant(config.attention_bias, config.attention_bias))


def descendant(config: Any, root: Scope, max_positions: int, variant: Variant) -> Model:
    model, hidden, eps = root.holding("embed_tokens"), config.hidden_size, config.rms_norm_eps
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    rotated_heads = config.num_attention_heads + config.num_key_value_heads
    rope = root.backend.rope(rotary_table(config, head_dim, max_positions), rotated_heads, head_dim)
    layers = model.stack("layers", config.num_hidden_layers)
    blocks = [
        Block(
            layer.rms_norm("input_layernorm", hidden, eps),
            _attention(config, layer / "self_attn", head_dim, rope, variant, window),
            layer.rms_norm("post_attention_layernorm", hidden, eps),
            gated_mlp(config, layer / "mlp"),
        )
        for layer, window in zip(layers, variant.windows or [None] * len(layers), strict=True)
    ]
    return decoder(config, model, blocks, model.rms_norm("norm", hidden, eps), tied=config.tie_word_embeddings)


def _attention(
    config: Any, scope: Scope, head_dim: int, rope: Layer, variant: Variant, window: int | None
) -> Attention:
    heads, kv_heads, hidden = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
    queries, keys = heads * head_dim, kv_heads * head_dim
    state = StateSpec.attention(scope.prefix, kv_heads, head_dim)
    return Attention(
        [state],
        scope.linear(hidden, q_proj=queries, k_proj=keys, v_proj=keys, biased=variant.qkv_bias),
        scope.backend.attention(state, heads, window),
        scope.linear(queries, o_proj=hidden, biased=variant.out_bias),
        head_norms(config, scope, head_dim) if variant.head_norms else [],
        rope,
    )
