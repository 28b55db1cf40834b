"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all of its layers."""

from functools import partial
from typing import Any

from model_engine.backends.interface import Routing
from model_engine.models import mistral, qwen3
from model_engine.models.interface import Model
from model_engine.models.layers import Mlp, decoder, gated_mlp
from model_engine.models.layers.experts import sparse_mlp
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope

options = mistral.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    return decoder(config, root, partial(qwen3.block, config, rotary_table(config, max_positions), mlp))


def mlp(config: Any, layer: WeightScope, number: int) -> Mlp:
    if not config.num_experts or number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step:
        return gated_mlp(config, layer / "mlp")
    routing = Routing(config.num_experts_per_tok, normalized=getattr(config, "norm_topk_prob", True))
    return sparse_mlp(config, layer / "mlp", config.num_experts, config.moe_intermediate_size, routing)
