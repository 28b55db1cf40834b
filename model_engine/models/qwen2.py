"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a sliding window in later layers."""

from typing import Any

from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.scope import WeightScope


def options(config: Any) -> ConfigOptions:
    return llama.options(config) | layer_options(config, "full_attention", "sliding_attention")


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    return llama.build_variant(config, root, max_positions, llama.LlamaVariant(qkv_bias=True, windows=windows(config)))


def windows(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
