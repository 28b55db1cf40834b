"""Mistral: Llama with sliding-window attention."""

from typing import Any

from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.scope import WeightScope


def options(config: Any) -> ConfigOptions:
    return llama.options(config) | {"layer_types": (getattr(config, "layer_types", None), [None])}


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    variant = llama.LlamaVariant(windows=[config.sliding_window] * config.num_hidden_layers)
    return llama.build_variant(config, root, max_positions, variant)
