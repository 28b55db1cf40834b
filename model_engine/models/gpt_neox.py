"""GPT-NeoX and Pythia: layer norms, RoPE on a part of each head, and attention and MLP side by side."""

from functools import partial
from typing import Any

from model_engine.backends.interface import AttentionOptions, RotaryTable
from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, EmbeddingAndHead, Model, StatefulLayer
from model_engine.models.layers import (
    Block,
    TransformerBlock,
    activation_of,
    decoder_scope,
    own_blocks,
    plain_mlp,
    token_tables,
)
from model_engine.models.layers.attention import Attention, head_size
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled


def options(config: Any) -> ConfigOptions:
    return llama.options(config, partial_rope=True)


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    model, hidden, rotary = decoder_scope(config, root), config.hidden_size, rotary_table(config, max_positions)
    blocks, numbers = own_blocks(
        model, "layers", config.num_hidden_layers, lambda _, layer: _block(config, layer, rotary)
    )
    if not root.layout.is_last:
        return Model(blocks, numbers, None)
    head = "lm_head" if root.has("lm_head") else "embed_out"
    table, outputs = token_tables(
        model, "embed_in", (config.vocab_size, hidden), tied=config.tie_word_embeddings, head=head
    )
    embedding, logits = model.embedding(table), model.backend.linear(model.vocab_shard(outputs))
    norm = model.layer_norm("final_layer_norm", hidden, config.layer_norm_eps)
    return Model(blocks, numbers, EmbeddingAndHead(lambda batch: embedding(batch.token_ids), lambda x: logits(norm(x))))


def _block(config: Any, layer: WeightScope, rotary: RotaryTable) -> StatefulLayer:
    hidden, inner = config.hidden_size, config.intermediate_size
    own, norm = layer.layout.features(inner), partial(layer.layer_norm, size=hidden, eps=config.layer_norm_eps)
    attention_norm, mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
    attention = _attention(config, layer / "attention", rotary)
    mlp = plain_mlp(
        layer.backend.linear(layer.weight("mlp.dense_h_to_4h", inner, hidden, biases=inner).rows(own)),
        layer.backend.activation(activation_of(config)),
        layer.row_parallel(layer.weight("mlp.dense_4h_to_h", hidden, inner, biases=hidden), own),
    )
    if not config.use_parallel_residual:
        return TransformerBlock(attention_norm, attention, mlp_norm, mlp)
    # Both norms come first, since a sum takes the memory of its residual.
    return Block(attention.state, lambda x, batch: mlp(mlp_norm(x), attention(attention_norm(x), batch, x)))


def _attention(config: Any, scope: WeightScope, rotary: RotaryTable) -> Attention:
    backend, hidden, head_dim, biased = scope.backend, config.hidden_size, head_size(config), config.attention_bias
    heads = scope.layout.heads(config.num_attention_heads, config.num_attention_heads)
    state = scope.kv_state(heads, head_dim)
    # The matrix holds each head's query, key and value in turn.
    runs = (scaled(range(1), head_dim, (3 * head + part) * head_dim) for part in range(3) for head in heads.queries)
    return Attention(
        [state],
        backend.linear(scope.weight("query_key_value", 3 * hidden, hidden, biases=3 * hidden * biased).rows(*runs)),
        backend.attention(state, len(heads.queries), AttentionOptions()),
        scope.row_parallel(
            scope.weight("dense", hidden, hidden, biases=hidden * biased), scaled(heads.queries, head_dim)
        ),
        rope=backend.rope(rotary, heads.rotated, head_dim),
    )
