"""Gemma 4: Gemma 3 with wider heads in its full layers, and three options.

The last layers may read the KV of earlier ones. Each layer may have a small embedding of its own. And a mixture of
experts may run beside the MLP.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from baton_common.protocol.encoder_inputs import GEMMA4_MAX_TOKENS
from model_engine.backends.batch import Batch
from model_engine.backends.interface import (
    AttentionOptions,
    Map,
    RotaryTable,
    Routing,
    Tensor,
)
from model_engine.cache.state import LayerCacheSpec
from model_engine.models import gemma3
from model_engine.models.gemma4_vision import Gemma4PatchEncoder, Gemma4VisionEncoder
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import (
    ACTIVATIONS,
    Block,
    SideInputs,
    activation_of,
    decoder,
    decoder_scope,
    gated_mlp,
    text_config,
    towers,
)
from model_engine.models.layers.attention import (
    Attention,
    biases_of,
    head_norms,
    own_heads,
    own_rows,
    projections,
    self_attention,
    window_of,
)
from model_engine.models.layers.experts import expert_finder, mixture, router_linear
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled
from model_engine.weights.weight import (
    AffineTransform,
)

_NORMS = "input_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
_TOWERS = "model.vision_", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."


def options(config: Any) -> ConfigOptions:
    text = config.get_text_config()
    ropes = {kind: text.rope_parameters[kind] for kind in text.layer_types}
    return {
        "hidden_activation": (text.hidden_activation, ACTIVATIONS),
        "use_bidirectional_attention": (text.use_bidirectional_attention, [None, "vision"]),
        **layer_options(text, "full_attention", "sliding_attention"),
        **{
            f"{name} of {kind}": option
            for kind, rope in ropes.items()
            for name, option in rope_options(rope, partial=rope["rope_type"] == "proportional").items()
        },
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> Block:
        kind, is_reader = text.layer_types[number], number >= first_reader
        own_config, window = text.per_layer_config[number], window_of(text, number)
        attention = _attention(
            own_config, scope / "self_attn", kind, rotary(kind), window, latest[kind] if is_reader else None
        )
        if not is_reader:
            (latest[kind],) = attention.state
        mlp = _mlp(text, scope, text.intermediate_size * (2 if is_reader and text.use_double_wide_mlp else 1))
        before, after, after_mlp = (_norm(text, scope, name) for name in _NORMS)
        add_input = embeddings.layer(number, scope) if embeddings else None
        scale = root.backend.add(scope.tensor("layer_scalar", 1))

        def forward(x: Tensor, batch: Batch) -> Tensor:
            x = add(after(attention(before(x), batch, None)), x)
            x = add(after_mlp(mlp(x)), x)
            return scale(add_input(x) if add_input else x)

        return Block(attention.state, forward)

    text, add = text_config(config), root.backend.add()
    count, latest = text.num_hidden_layers, dict[str, LayerCacheSpec]()  # the last KV of each kind of layer
    first_reader = count - text.num_kv_shared_layers
    writers = {kind: number for number, kind in enumerate(text.layer_types[:first_reader])}
    tail = count - min(writers[kind] for kind in text.layer_types[first_reader:]) if first_reader < count else 1
    rotary = cache(lambda kind: rotary_table(text.per_layer_config[text.layer_types.index(kind)], max_positions, kind))
    has_embeddings = getattr(text, "hidden_size_per_layer_input", 0)
    embeddings = PerLayerEmbeddings(config, decoder_scope(text, root)) if has_embeddings else None
    cap = gemma3.logit_cap(text, root)
    model = decoder(text, root, layer, embedding_scale=text.hidden_size**0.5, after_head=cap, tail=tail)
    prefix = decoder_scope(text, root).prefix
    unused = [f"{prefix}layers.{number}.self_attn.{part}_" for number in range(first_reader, count) for part in "kv"]
    model = replace(model, unused_prefixes=(*unused, *_TOWERS))
    if getattr(config, "vision_config", None) and text.use_bidirectional_attention:
        model = replace(model, bidirectional_tokens=GEMMA4_MAX_TOKENS)
    model = towers.with_vision(model, config, root, Gemma4PatchEncoder if _is_unified(text) else Gemma4VisionEncoder)
    return embeddings.around(model) if embeddings else model


def _is_unified(config: Any) -> bool:
    """Such a model has no vision tower, and a picture's tokens see each other in all of its layers."""
    return "unified" in config.model_type


def _norm(config: Any, scope: WeightScope, module: str) -> Map:
    return scope.rms_norm(module, config.hidden_size, config.rms_norm_eps)


def _attention(
    config: Any, scope: WeightScope, kind: str, rotary: RotaryTable, window: int | None, shared: LayerCacheSpec | None
) -> Attention:
    def norm(module: str, heads: range, *views: AffineTransform) -> Map:
        return scope.backend.head_norm(scope.weight(module, config.head_dim).viewed(*views), config.rms_norm_eps, heads)

    heads, is_sliding = own_heads(config, scope), kind == "sliding_attention"
    queries, keys, values = own_rows(config, scope, projections(config, scope, biases_of(config)))
    if shared:
        qkv, norms = [queries], [norm("q_norm", range(len(heads.queries)))]
    else:
        qkv = [queries, keys, keys if config.attention_k_eq_v and not is_sliding else values]
        unscaled = norm("k_norm", range(heads.rotated, heads.rotated + len(heads.keys)), AffineTransform(0.0, 1.0))
        norms = [*head_norms(config, scope), unscaled]
    options = AttentionOptions(scale=1.0, bidirectional=is_sliding or _is_unified(config))
    return self_attention(
        config,
        scope,
        rotary,
        biased=biases_of(config),
        window=window,
        qkv=qkv,
        norms=norms,
        options=options,
        shared_state=shared,
    )


def _mlp(config: Any, layer: WeightScope, inner: int) -> Map:
    before, dense = _norm(config, layer, "pre_feedforward_layernorm"), gated_mlp(config, layer / "mlp", inner)
    if not getattr(config, "enable_moe_block", False):
        return lambda x: dense(before(x), None)
    backend, hidden, count = layer.backend, config.hidden_size, config.num_experts
    router_scale = layer.tensor("router.scale", hidden).viewed(AffineTransform(hidden**-0.5))
    before_router = backend.rms_norm(router_scale, config.rms_norm_eps)
    logits = router_linear(layer, layer.weight("router.proj", count, hidden))
    routing = Routing(config.top_k_experts, expert_scales=layer.tensor("router.per_expert_scale", count))
    find = expert_finder(config, layer, count, config.moe_intermediate_size)
    mix, add = mixture(layer, count, routing, find, activation_of(config)), backend.add()
    names = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
    after_dense, before_mix, after_mix = (_norm(config, layer, name) for name in names)
    return lambda x: add(
        after_mix(mix(before_mix(x), logits(before_router(x)), None)), after_dense(dense(before(x), None))
    )


class PerLayerEmbeddings:
    """A layer's input is its part of a second embedding, plus a projection of the first. Both are side inputs."""

    def __init__(self, config: Any, scope: WeightScope) -> None:
        self._config, self._scope = config.get_text_config(), scope
        self._hidden, self._size = self._config.hidden_size, self._config.hidden_size_per_layer_input
        self._width = self._config.num_hidden_layers * self._size
        self._side = SideInputs(scope, self._hidden, self._hidden + self._width)
        self._placeholders = [getattr(config, f"{kind}_token_id", None) or -1 for kind in ("image", "video", "audio")]

    def layer(self, number: int, layer: WeightScope) -> Map:
        config, scope, backend, hidden, size = self._config, self._scope, layer.backend, self._hidden, self._size
        own = scaled(range(number, number + 1), size)
        first, second = self._side.reader(range(hidden)), self._side.reader(scaled(own, 1, hidden))
        project = backend.linear(
            scope.as_sensitive().weight("per_layer_model_projection", self._width, hidden).rows(own)
        )
        # A larger epsilon stands for dividing the projection by the root of the hidden size.
        norm = scope.rms_norm(
            "per_layer_projection_norm", size, config.rms_norm_eps * hidden, AffineTransform(0.5**0.5)
        )
        gate, out = layer.linear(hidden, per_layer_input_gate=size), layer.linear(size, per_layer_projection=hidden)
        activate = backend.activation(activation_of(config))
        add = backend.add()
        after = _norm(config, layer, "post_per_layer_input_norm")
        return lambda x: add(after(out(activate(gate(x), times=add(second(), norm(project(first())))))), x)

    def around(self, model: Model) -> Model:
        model = replace(model, layers=self._side.around(model.layers), side_width=self._hidden + self._width)
        if (ends := model.ends) is None:
            return model
        config, scope, hidden = self._config, self._scope, self._hidden
        look_up = scope.embedding(
            scope.weight("embed_tokens_per_layer", config.vocab_size_per_layer_input, self._width)
        )

        def embed(batch: Batch) -> Tensor:
            is_text = ~np.isin(batch.token_ids, self._placeholders) & (
                batch.token_ids < config.vocab_size_per_layer_input
            )
            x = scope.backend.from_numpy(np.empty((len(is_text), hidden + model.side_width), np.float32))
            x[:, :hidden] = x[:, hidden : 2 * hidden] = ends.embed(batch)
            x[:, 2 * hidden :] = (
                look_up(np.where(is_text, batch.token_ids, config.pad_token_id or 0)) * (self._size / 2) ** 0.5
            )
            return x

        return replace(model, ends=replace(ends, embed=embed))
