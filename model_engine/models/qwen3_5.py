"""Qwen3.5 and 3.6: a hybrid of gated delta-net layers and, every few layers, gated attention.

Its MLPs are dense, or each a mixture of experts beside a gated shared one.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from model_engine.backends.batch import Batch
from model_engine.backends.interface import (
    ActivationKind,
    Map,
    RotaryTable,
    Routing,
    Tensor,
)
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import (
    Mlp,
    TokenMixer,
    TransformerBlock,
    decoder,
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
)
from model_engine.models.layers.experts import router_linear, sparse_mlp
from model_engine.models.layers.mtp import MtpLayers, NoMtpHead, mtp_head
from model_engine.models.layers.rotary import rope_options
from model_engine.models.qwen_vision import QwenVisionEncoder, multimodal_rotary
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled
from model_engine.weights.weight import (
    ADD_ONE,
    FlattenFiltersTransform,
    TransposeTransform,
)

_ROPE_SECTIONS = 11, 11, 10  # unless the config has its own


def options(config: Any) -> ConfigOptions:
    text = config.get_text_config()
    return {
        "hidden_act": (text.hidden_act, ["silu"]),
        "attn_output_gate": (getattr(text, "attn_output_gate", True), [True]),
        "full_attention layers": (min(1, text.layer_types.count("full_attention")), [1]),
        "linear_conv_kernel_dim": (min(2, text.linear_conv_kernel_dim), [2]),
        **layer_options(text, "linear_attention", "full_attention"),
        **rope_options(text.rope_parameters, partial=True),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        is_full = text.layer_types[number] == "full_attention"
        mixer = _attention(text, scope / "self_attn", rotary) if is_full else DeltaNet(text, scope / "linear_attn")
        return _block(text, scope, mixer)

    text = text_config(config)
    rotary = multimodal_rotary(text, max_positions, _ROPE_SECTIONS)
    model = replace(decoder(text, root, layer, norm=partial(_norm, text)), unused_prefixes=("model.visual.", "mtp."))
    return towers.with_vision(model, config, root, QwenVisionEncoder)


def build_mtp_head(config: Any, root: WeightScope, max_positions: int) -> Model:
    text, scope = text_config(config), root / "mtp"
    if not scope.has("fc"):
        raise NoMtpHead
    norm, layer = partial(_norm, text, scope), scope / "layers.0"
    attention = _attention(text, layer / "self_attn", multimodal_rotary(text, max_positions, _ROPE_SECTIONS))
    merge, block = scope.linear(2 * text.hidden_size, fc=text.hidden_size), _block(text, layer, attention)
    layers = MtpLayers(norm("pre_fc_norm_embedding"), norm("pre_fc_norm_hidden"), merge, block, norm("norm"))
    return mtp_head(text, root, layers)


def _norm(config: Any, scope: WeightScope, module: str) -> Map:
    return scope.rms_norm(module, config.hidden_size, config.rms_norm_eps, ADD_ONE)


def _block(config: Any, scope: WeightScope, mixer: TokenMixer) -> TransformerBlock:
    norm, mlp = (
        partial(_norm, config, scope),
        (_experts if "moe" in config.model_type else gated_mlp)(config, scope / "mlp"),
    )
    return TransformerBlock(norm("input_layernorm"), mixer, norm("post_attention_layernorm"), mlp)


def _attention(config: Any, scope: WeightScope, rotary: RotaryTable) -> Attention:
    backend, head_dim, biased = scope.backend, config.head_dim, biases_of(config)
    _, keys, values = own_rows(config, scope, projections(config, scope, biased))
    # q_proj holds each head's query, and then that head's gate.
    width = 2 * config.num_attention_heads * head_dim
    starts = [2 * head * head_dim for head in own_heads(config, scope).queries]
    both = scope.weight("q_proj", width, config.hidden_size, biases=width * bool(biased))
    queries, gate = (both.rows(*(scaled(range(part, part + 1), head_dim, at) for at in starts)) for part in (0, 1))
    gates, sigmoid = backend.linear(gate), backend.activation(ActivationKind.SIGMOID)
    attention = self_attention(
        config, scope, rotary, biased=biased, qkv=(queries, keys, values), norms=head_norms(config, scope, ADD_ONE)
    )
    return replace(attention, gate=lambda x, attended: sigmoid(gates(x), times=attended))


def _experts(config: Any, scope: WeightScope) -> Mlp:
    backend, hidden, routing = scope.backend, config.hidden_size, Routing(config.num_experts_per_tok)
    routed = sparse_mlp(config, scope, config.num_experts, config.moe_intermediate_size, routing)
    shared = gated_mlp(config, scope / "shared_expert", config.shared_expert_intermediate_size)
    gate, spread = router_linear(scope, scope.weight("shared_expert_gate", 1, hidden)), backend.select([0] * hidden)
    sigmoid, add = backend.activation(ActivationKind.SIGMOID), backend.add()
    return lambda x, residual: add(sigmoid(spread(gate(x)), times=shared(x, None)), routed(x, residual))


class DeltaNet:
    def __init__(self, config: Any, scope: WeightScope) -> None:
        backend, hidden, taps = scope.backend, config.hidden_size, config.linear_conv_kernel_dim
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim, group = config.linear_key_head_dim, config.linear_value_head_dim, heads // key_heads
        own_keys = scope.layout.divide(key_heads, "delta-net key heads")
        own, keys_width = scaled(own_keys, group), key_heads * key_dim
        features, widths = 2 * keys_width + heads * value_dim, (key_dim, key_dim, group * value_dim)
        qkv = [scaled(own_keys, width, index * keys_width) for index, width in enumerate(widths)]
        conv_shape, delta_shape = (taps - 1, sum(map(len, qkv))), (len(own), key_dim, value_dim)
        conv = LayerCacheSpec(f"{scope.prefix}recent", "slot", conv_shape, "float32", 1, widths, own_keys.start)
        delta = LayerCacheSpec(f"{scope.prefix}memory", "slot", delta_shape, "float32", 0, (group,), own_keys.start)
        filters = (
            scope.weight("conv1d", features, 1, taps).rows(*qkv).viewed(FlattenFiltersTransform(), TransposeTransform())
        )

        self.state = [conv, delta]
        self._qkv = backend.linear(scope.weight("in_proj_qkv", features, hidden).rows(*qkv))
        self._convolve = backend.convolution(conv, filters)
        gates = (scope.as_sensitive().weight(f"in_proj_{gate}", heads, hidden).rows(own) for gate in "ba")
        self._gates = backend.linear(*gates)
        log_rates, offsets = (scope.tensor(name, heads).rows(own) for name in ("A_log", "dt_bias"))
        self._delta_rule = backend.delta_rule(delta, log_rates, offsets)
        self._norm = backend.head_norm(scope.weight("norm", value_dim), config.rms_norm_eps, range(len(own)))
        self._z = backend.linear(scope.weight("in_proj_z", heads * value_dim, hidden).rows(scaled(own, value_dim)))
        self._silu = backend.activation(ActivationKind.SILU)
        self._out = scope.row_parallel(scope.weight("out_proj", hidden, heads * value_dim), scaled(own, value_dim))

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        qkv = self._convolve(self._qkv(x), batch)  # [rows, 2 * key_heads * key_dim + heads * value_dim]
        mixed = self._norm(self._delta_rule(qkv, self._gates(x), batch))  # [rows, heads * value_dim]
        return self._out(self._silu(self._z(x), times=mixed), residual)
