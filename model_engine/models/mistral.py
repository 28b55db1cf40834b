"""Mistral: Llama with sliding-window attention."""

from typing import Any

from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import MlpBuilder, TransformerBlock, decoder
from model_engine.models.layers.attention import self_attention, window_of
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope


def options(config: Any) -> ConfigOptions:
    return llama.options(config) | layer_options(config, "full_attention", "sliding_attention")


def build(config: Any, root: WeightScope, max_positions: int, mlp: MlpBuilder = llama.dense_mlp) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        attention = self_attention(config, scope / "self_attn", rotary, window=window_of(config, number))
        return llama.block(config, scope, attention, mlp(config, scope, number))

    rotary = rotary_table(config, max_positions)
    return decoder(config, root, layer)
