"""Granite and GraniteMoE: Llama with constant factors on the embedding, the scores, each branch and the logits."""

from typing import Any

from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Routing, Tensor
from model_engine.models import llama
from model_engine.models.interface import Model
from model_engine.models.layers import Block, Mlp, decoder, gated_mlp
from model_engine.models.layers.attention import biases_of, self_attention
from model_engine.models.layers.experts import sparse_mlp
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope

options = llama.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> Block:
        scaling = AttentionOptions(scale=config.attention_multiplier)
        attention = self_attention(config, scope / "self_attn", rotary, biased=biases_of(config), options=scaling)
        parts = llama.block(config, scope, attention, _mlp(config, scope))

        def forward(x: Tensor, batch: Batch) -> Tensor:
            x = add(attention(parts.mixer_norm(x), batch, None), x)
            return add(parts.mlp(parts.mlp_norm(x), None), x)

        return Block(attention.state, forward)

    rotary, add = rotary_table(config, max_positions), root.backend.add(config.residual_multiplier)
    scale_logits = root.backend.add(1 / config.logits_scaling)
    return decoder(config, root, layer, embedding_scale=config.embedding_multiplier, after_head=scale_logits)


def _mlp(config: Any, layer: WeightScope) -> Mlp:
    if config.model_type == "granite":
        return gated_mlp(config, layer / "mlp", biased=config.mlp_bias)
    scope, routing = layer / "block_sparse_moe", Routing(config.num_experts_per_tok)
    router = "router.layer" if scope.has("router.layer") else "router"
    return sparse_mlp(config, scope, config.num_local_experts, config.intermediate_size, routing, router)
