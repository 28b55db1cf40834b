"""gpt-oss: sliding and full attention in turn, both with sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from functools import partial
from typing import Any

from model_engine.backends.interface import (
    ActivationKind,
    AttentionOptions,
    ExpertWeights,
    Routing,
)
from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import (
    Mlp,
    TransformerBlock,
    decoder,
)
from model_engine.models.layers.attention import (
    biases_of,
    own_heads,
    self_attention,
    window_of,
)
from model_engine.models.layers.experts import expert_finder, mixture, router_linear
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import (
    DeinterleaveTransform,
    TransposeTransform,
    WeightSpec,
)


def options(config: Any) -> ConfigOptions:
    alpha: ConfigOptions = {"swiglu_alpha": (getattr(config, "swiglu_alpha", 1.702), [1.702])}
    return alpha | rope_options(config.rope_parameters) | layer_options(config, "full_attention", "sliding_attention")


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        inner = scope / "self_attn"
        sinks = AttentionOptions(
            sinks=inner.tensor("sinks", config.num_attention_heads).rows(own_heads(config, scope).queries)
        )
        attention = self_attention(
            config, inner, rotary, biased=biases_of(config), window=window_of(config, number), options=sinks
        )
        return llama.block(config, scope, attention, _experts(config, scope / "mlp"))

    rotary = rotary_table(config, max_positions)
    return decoder(config, root, layer)


def _experts(config: Any, scope: WeightScope) -> Mlp:
    count = config.num_local_experts
    routing = Routing(config.num_experts_per_tok)
    limit = getattr(config, "swiglu_limit", 7.0)
    logits = router_linear(scope, scope.weight("router", count, config.hidden_size, biases=count))
    mix = mixture(scope, count, routing, partial(_expert, config, scope), ActivationKind.CLAMPED_SWIGLU, limit)
    return lambda x, residual: mix(x, logits(x), residual)


def _expert(config: Any, scope: WeightScope, number: int) -> ExpertWeights:
    """Stacks hold the matrices transposed, with a row of the gate and one of the up in turn."""

    def stacked(name: str, *shape: int) -> WeightSpec:
        return scope.tensor(f"experts.{name}", count, *shape).at(number)

    def halves(both: WeightSpec) -> list[WeightSpec]:
        return [both.viewed(DeinterleaveTransform(which, 1)) for which in (0, 1)]

    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    if scope.has("experts.0.gate_proj"):
        matrices = list(expert_finder(config, scope, count, inner)(number))
    else:
        both = stacked("gate_up_proj", hidden, 2 * inner).viewed(TransposeTransform())
        matrices = [*halves(both), stacked("down_proj", inner, hidden).viewed(TransposeTransform())]
    if f"{scope.prefix}experts.down_proj_bias" in scope.names:
        biases = [*halves(stacked("gate_up_proj_bias", 2 * inner)), stacked("down_proj_bias", hidden)]
    else:
        biases = [WeightSpec(f"{each.name.removesuffix('weight')}bias", each.shape[:1]) for each in matrices]
    return ExpertWeights(*(replace(matrix, bias=bias) for matrix, bias in zip(matrices, biases, strict=True)))
