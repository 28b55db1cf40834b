"""OLMo 2: Llama with its norms after each branch, and one norm over all the queries and one over all the keys."""

from functools import partial
from typing import Any

from model_engine.backends.batch import Batch
from model_engine.backends.interface import RotaryTable, Tensor
from model_engine.models import llama
from model_engine.models.interface import Model
from model_engine.models.layers import Block, decoder, gated_mlp
from model_engine.models.layers.attention import Attention, biases_of, head_size, own_heads, projections, self_attention
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled

options = llama.options


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> Block:
        attention, mlp = _attention(config, scope / "self_attn", rotary), gated_mlp(config, scope / "mlp")
        norm = partial(scope.rms_norm, size=config.hidden_size, eps=config.rms_norm_eps)
        attention_norm, mlp_norm = norm("post_attention_layernorm"), norm("post_feedforward_layernorm")

        def forward(x: Tensor, batch: Batch) -> Tensor:
            x = add(attention_norm(attention(x, batch, None)), x)
            return add(mlp_norm(mlp(x, None)), x)

        return Block(attention.state, forward)

    rotary, add = rotary_table(config, max_positions), root.backend.add()
    return decoder(config, root, layer)


def _attention(config: Any, scope: WeightScope, rotary: RotaryTable) -> Attention:
    """Each rank computes all the queries and keys for the norms' sake, and then keeps its own."""
    backend, eps, group = scope.backend, config.rms_norm_eps, config.num_attention_heads // config.num_key_value_heads
    queries, keys, values = projections(config, scope, biases_of(config))
    own_queries, own_keys = (scaled(heads, head_size(config)) for heads in own_heads(config, scope))
    query_width, key_width = queries.shape[0], keys.shape[0]
    norms = [
        backend.head_norm(scope.weight("q_norm", query_width), eps, range(1)),
        backend.head_norm(scope.weight("k_norm", key_width), eps, range(group, group + 1)),
    ]
    if scope.layout.tp > 1:
        own_values = scaled(range(len(own_keys)), 1, query_width + key_width)
        norms.append(backend.select([*own_queries, *scaled(own_keys, 1, query_width), *own_values]))
    qkv = queries, keys, values.rows(own_keys)
    return self_attention(config, scope, rotary, biased=biases_of(config), qkv=qkv, norms=norms)
