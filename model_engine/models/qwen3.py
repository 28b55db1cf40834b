"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from functools import partial
from typing import Any

from model_engine.backends.interface import RotaryTable
from model_engine.models import llama, qwen2
from model_engine.models.interface import Model
from model_engine.models.layers import MlpBuilder, TransformerBlock, decoder
from model_engine.models.layers.attention import biases_of, head_norms, self_attention, window_of
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope

options = qwen2.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    return decoder(config, root, partial(block, config, rotary_table(config, max_positions), llama.dense_mlp))


def block(config: Any, rotary: RotaryTable, mlp: MlpBuilder, number: int, layer: WeightScope) -> TransformerBlock:
    scope, window = layer / "self_attn", window_of(config, number)
    attention = self_attention(
        config, scope, rotary, biased=biases_of(config), window=window, norms=head_norms(config, scope)
    )
    return llama.block(config, layer, attention, mlp(config, layer, number))
