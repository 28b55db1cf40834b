"""Mixtral: Mistral with a mixture of experts in each layer."""

from typing import Any

from model_engine.backends.interface import Routing
from model_engine.models import mistral
from model_engine.models.interface import Model
from model_engine.models.layers import Mlp
from model_engine.models.layers.experts import sparse_mlp
from model_engine.models.scope import WeightScope

options = mistral.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    return mistral.build(config, root, max_positions, _experts)


def _experts(config: Any, layer: WeightScope, number: int) -> Mlp:
    scope = layer / ("mlp" if layer.has("mlp.gate") else "block_sparse_moe")
    return sparse_mlp(
        config, scope, config.num_local_experts, config.intermediate_size, Routing(config.num_experts_per_tok)
    )
