"""Gemma 2 and 3: norms on both sides of each branch, and sliding layers with a RoPE of their own.

Gemma 2 has one RoPE and no QK-norm, and caps its attention scores.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from model_engine.backends.batch import Batch
from model_engine.backends.interface import (
    ActivationKind,
    AttentionOptions,
    Map,
    Tensor,
)
from model_engine.models.gemma3_vision import Gemma3VisionEncoder
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import (
    ACTIVATIONS,
    Block,
    decoder,
    gated_mlp,
    text_config,
    towers,
)
from model_engine.models.layers.attention import (
    biases_of,
    head_norms,
    self_attention,
    window_of,
)
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import (
    ADD_ONE,
)

_NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
_TOWERS = "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."


def options(config: Any) -> ConfigOptions:
    text = config.get_text_config()
    ropes = [text.rope_parameters[kind] for kind in text.layer_types] if _is_third(text) else [text.rope_parameters]
    return {
        "hidden_activation": (text.hidden_activation, ACTIVATIONS),
        "use_bidirectional_attention": (text.use_bidirectional_attention, [False, None]),
        **layer_options(text, "full_attention", "sliding_attention"),
        **{
            f"{name} of layer {number}": option
            for number, rope in enumerate(ropes)
            for name, option in rope_options(rope).items()
        },
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def norm(scope: WeightScope, module: str) -> Map:
        return scope.rms_norm(module, text.hidden_size, text.rms_norm_eps, ADD_ONE)

    def layer(number: int, scope: WeightScope) -> Block:
        attention = self_attention(
            text,
            scope / "self_attn",
            rotary(text.layer_types[number] if is_third else None),
            biased=biases_of(text),
            window=window_of(text, number),
            norms=head_norms(text, scope / "self_attn", ADD_ONE) if is_third else (),
            options=AttentionOptions(text.query_pre_attn_scalar**-0.5, soft_cap, bidirectional=True),
        )
        mlp = gated_mlp(text, scope / "mlp")
        before, after, before_mlp, after_mlp = (norm(scope, name) for name in _NORMS)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            x = add(after(attention(before(x), batch, None)), x)
            return add(after_mlp(mlp(before_mlp(x), None)), x)

        return Block(attention.state, forward)

    text, add = text_config(config), root.backend.add()
    is_third, rotary = _is_third(text), cache(partial(rotary_table, text, max_positions))
    soft_cap = None if is_third else text.attn_logit_softcapping
    model = decoder(
        text, root, layer, norm=norm, embedding_scale=text.hidden_size**0.5, after_head=logit_cap(text, root)
    )
    model = replace(model, unused_prefixes=_TOWERS, bidirectional_tokens=getattr(config, "mm_tokens_per_image", 0))
    return towers.with_vision(model, config, root, Gemma3VisionEncoder)


def logit_cap(config: Any, scope: WeightScope) -> Map:
    limit = config.final_logit_softcapping
    return scope.backend.activation(ActivationKind.SOFT_CAP, limit) if limit else lambda logits: logits


def _is_third(config: Any) -> bool:
    return bool(config.model_type != "gemma2")
