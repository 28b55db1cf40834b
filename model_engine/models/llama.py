"""Llama 2 and 3: pre-norm blocks of grouped-query attention with RoPE, and a SwiGLU MLP."""

from functools import partial
from typing import Any

from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import ACTIVATIONS, Mlp, TokenMixer, TransformerBlock, decoder, gated_mlp
from model_engine.models.layers.attention import biases_of, self_attention
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope


def options(config: Any, *, partial_rope: bool = False) -> ConfigOptions:
    return {
        "hidden_act": (config.hidden_act, ACTIVATIONS),
        **rope_options(config.rope_parameters, partial=partial_rope),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        attention = self_attention(config, scope / "self_attn", rotary, biased=biases_of(config))
        return block(config, scope, attention, gated_mlp(config, scope / "mlp", biased=config.mlp_bias))

    rotary = rotary_table(config, max_positions)
    return decoder(config, root, layer)


def block(config: Any, scope: WeightScope, attention: TokenMixer, mlp: Mlp) -> TransformerBlock:
    norm = partial(scope.rms_norm, size=config.hidden_size, eps=config.rms_norm_eps)
    return TransformerBlock(norm("input_layernorm"), attention, norm("post_attention_layernorm"), mlp)


def dense_mlp(config: Any, scope: WeightScope, number: int) -> Mlp:
    return gated_mlp(config, scope / "mlp")
