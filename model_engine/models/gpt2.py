"""GPT-2: learned positions, layer norms, and a bias everywhere. Its matrices are stored input first."""

from typing import Any

from model_engine.backends.interface import Linear
from model_engine.cache.state import StateSpec
from model_engine.models.interface import Model, Options
from model_engine.models.layers import CURVES, Attention, Block, plain_mlp
from model_engine.models.scope import Scope
from model_engine.weights.weight import Transposed


def options(config: Any) -> Options:
    return {
        "activation_function": (config.activation_function, CURVES),
        "scale_attn_weights": (config.scale_attn_weights, [True]),
        "scale_attn_by_inverse_layer_idx": (config.scale_attn_by_inverse_layer_idx, [False]),
        "add_cross_attention": (config.add_cross_attention, [False]),
    }


def build(config: Any, root: Scope, max_positions: int) -> Model:
    model, backend, shape = root.holding("wte"), root.backend, (config.vocab_size, config.n_embd)
    table = model.with_care().weight("wte", *shape)
    words = backend.embedding(table)
    places = backend.embedding(model.with_care().weight("wpe", config.n_positions, config.n_embd))
    blocks = [_block(config, layer) for layer in model.stack("h", config.n_layer)]
    norm = model.layer_norm("ln_f", config.n_embd, config.layer_norm_epsilon)
    head = backend.linear(table if config.tie_word_embeddings else root.with_care().weight("lm_head", *shape))
    return Model(lambda batch: words(batch.token_ids) + places(batch.positions), blocks, lambda x: head(norm(x)))


def _block(config: Any, layer: Scope) -> Block:
    def linear(module: str, depth: int, width: int) -> Linear:
        return backend.linear(layer.weight(module, depth, width, biases=width).viewed(Transposed()))

    backend, hidden, inner = layer.backend, config.n_embd, config.n_inner or 4 * config.n_embd
    state = StateSpec.attention(layer.prefix, config.n_head, hidden // config.n_head)
    attend, activate = backend.attention(state, config.n_head), backend.activation(CURVES[config.activation_function])
    return Block(
        layer.layer_norm("ln_1", hidden, config.layer_norm_epsilon),
        Attention([state], linear("attn.c_attn", hidden, 3 * hidden), attend, linear("attn.c_proj", hidden, hidden)),
        layer.layer_norm("ln_2", hidden, config.layer_norm_epsilon),
        plain_mlp(linear("mlp.c_fc", hidden, inner), activate, linear("mlp.c_proj", inner, hidden)),
    )
