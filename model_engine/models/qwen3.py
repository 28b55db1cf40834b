"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from typing import Any

from model_engine.models import llama, qwen2
from model_engine.models.interface import Model
from model_engine.models.scope import WeightScope

options = qwen2.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    biased = config.attention_bias
    variant = llama.LlamaVariant(qkv_bias=biased, out_bias=biased, head_norms=True, windows=qwen2.windows(config))
    return llama.build_variant(config, root, max_positions, variant)
