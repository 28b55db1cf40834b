"""SmolLM3: Llama without RoPE in every few layers."""

from typing import Any

from model_engine.models import llama, qwen2
from model_engine.models.interface import Model
from model_engine.models.layers import TransformerBlock, decoder, gated_mlp
from model_engine.models.layers.attention import biases_of, self_attention, window_of
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope

options = qwen2.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        table = rotary if config.no_rope_layers[number] else None  # the list's name says the opposite
        attention = self_attention(
            config, scope / "self_attn", table, biased=biases_of(config), window=window_of(config, number)
        )
        return llama.block(config, scope, attention, gated_mlp(config, scope / "mlp", biased=config.mlp_bias))

    rotary = rotary_table(config, max_positions)
    return decoder(config, root, layer)
