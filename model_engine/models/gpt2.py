"""GPT-2: learned positions, layer norms, and a bias everywhere. Its matrices are stored transposed."""

from functools import partial
from typing import Any

from model_engine.backends.interface import AttentionOptions
from model_engine.models.interface import ConfigOptions, EmbeddingAndHead, Model
from model_engine.models.layers import ACTIVATIONS, TransformerBlock, own_blocks, plain_mlp, token_tables
from model_engine.models.layers.attention import Attention
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled
from model_engine.weights.weight import TransposeTransform, WeightSpec


def options(config: Any) -> ConfigOptions:
    return {
        "activation_function": (config.activation_function, ACTIVATIONS),
        "add_cross_attention": (config.add_cross_attention, [False]),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    model, backend, shape = root.containing("wpe"), root.backend, (config.vocab_size, config.n_embd)
    blocks, numbers = own_blocks(model, "h", config.n_layer, partial(_block, config))
    if not root.layout.is_last:
        return Model(blocks, numbers, None)
    table, outputs = token_tables(model, "wte", shape, tied=config.tie_word_embeddings)
    wte = model.embedding(table)
    wpe = model.embedding(model.as_sensitive().weight("wpe", config.n_positions, config.n_embd))
    norm = model.layer_norm("ln_f", config.n_embd, config.layer_norm_epsilon)
    head = backend.linear(model.vocab_shard(outputs))
    ends = EmbeddingAndHead(lambda batch: wte(batch.token_ids) + wpe(batch.positions), lambda x: head(norm(x)))
    return Model(blocks, numbers, ends)


def _block(config: Any, number: int, layer: WeightScope) -> TransformerBlock:
    def matrix(module: str, depth: int, width: int) -> WeightSpec:
        if not getattr(config, "matrices_are_transposed", True):  # as in a GGUF file
            return layer.weight(module, width, depth, biases=width)
        return layer.weight(module, depth, width, biases=width).viewed(TransposeTransform())

    backend, hidden, inner = layer.backend, config.n_embd, config.n_inner or 4 * config.n_embd
    heads, head_dim = layer.layout.heads(config.n_head, config.n_head), hidden // config.n_head
    queries, keys, values = (scaled(heads.queries, head_dim, offset) for offset in (0, hidden, 2 * hidden))
    state, own = layer.kv_state(heads, head_dim), layer.layout.features(inner)
    scale = (head_dim**-0.5 if config.scale_attn_weights else 1) / (
        number + 1 if config.scale_attn_by_inverse_layer_idx else 1
    )
    return TransformerBlock(
        layer.layer_norm("ln_1", hidden, config.layer_norm_epsilon),
        Attention(
            [state],
            backend.linear(matrix("attn.c_attn", hidden, 3 * hidden).rows(queries, keys, values)),
            backend.attention(state, len(heads.queries), AttentionOptions(scale)),
            layer.row_parallel(matrix("attn.c_proj", hidden, hidden), queries),
        ),
        layer.layer_norm("ln_2", hidden, config.layer_norm_epsilon),
        plain_mlp(
            backend.linear(matrix("mlp.c_fc", hidden, inner).rows(own)),
            backend.activation(ACTIVATIONS[config.activation_function]),
            layer.row_parallel(matrix("mlp.c_proj", inner, hidden), own),
        ),
    )
