"""The text model of Qwen3.5: a hybrid of gated delta-net layers and, every few layers, gated attention.

The three parts of its M-RoPE positions are equal for text, which leaves plain RoPE on a part of each head.
"""

from dataclasses import replace
from typing import Any

from model_engine.backends.batch import Batch
from model_engine.backends.interface import ActivationKind, Layer, Map, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import ConfigOptions, Model, layer_options
from model_engine.models.layers import Attention, TransformerBlock, decoder, decoder_scope, gated_mlp, head_norms
from model_engine.models.layers.rotary import rope_options, rotary_table
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import HeadRanges, scaled
from model_engine.weights.weight import (
    AddOneTransform,
    DeinterleaveTransform,
    FlattenFiltersTransform,
    TransposeTransform,
)


def options(config: Any) -> ConfigOptions:
    text = config.get_text_config()
    return {
        "hidden_act": (text.hidden_act, ["silu"]),
        "attention_bias": (text.attention_bias, [False]),
        "attn_output_gate": (getattr(text, "attn_output_gate", True), [True]),
        "full_attention layers": (min(1, text.layer_types.count("full_attention")), [1]),
        "linear_conv_kernel_dim": (min(2, text.linear_conv_kernel_dim), [2]),
        **layer_options(text, "linear_attention", "full_attention"),
        **rope_options(text, partial=True),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def norm(scope: WeightScope, module: str) -> Map:
        return root.backend.rms_norm(
            scope.weight(module, text.hidden_size).viewed(AddOneTransform()), text.rms_norm_eps
        )

    text = config.get_text_config()
    model = decoder_scope(text, root)
    heads = root.layout.heads(text.num_attention_heads, text.num_key_value_heads)
    rope = root.backend.rope(rotary_table(text, text.head_dim, max_positions), heads.rotated, text.head_dim)
    blocks = [
        TransformerBlock(
            norm(layer, "input_layernorm"),
            _attention(text, layer / "self_attn", heads, rope)
            if text.layer_types[number] == "full_attention"
            else DeltaNet(text, layer / "linear_attn"),
            norm(layer, "post_attention_layernorm"),
            gated_mlp(text, layer / "mlp"),
        )
        for number, layer in model.own_layers("layers", text.num_hidden_layers).items()
    ]
    whole = decoder(text, model, blocks, norm(model, "norm"), tied=config.tie_word_embeddings)
    return replace(whole, unused_prefixes=("model.visual.", "mtp."))


def _attention(config: Any, scope: WeightScope, heads: HeadRanges, rope: Layer) -> Attention:
    backend, hidden, head_dim = scope.backend, config.hidden_size, config.head_dim
    width, kv_width = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    state = scope.kv_state(heads, head_dim)
    # q_proj holds each head's query, and then that head's gate.
    both = scope.weight("q_proj", 2 * width, hidden).rows(scaled(heads.queries, 2 * head_dim))
    kv = scope.kv_scope(config)
    keys, values = (kv.weight(f"{part}_proj", kv_width, hidden).rows(scaled(heads.keys, head_dim)) for part in "kv")
    gates, sigmoid = (
        backend.linear(both.viewed(DeinterleaveTransform(1, head_dim))),
        backend.activation(ActivationKind.SIGMOID),
    )
    return Attention(
        [state],
        backend.linear(both.viewed(DeinterleaveTransform(0, head_dim)), keys, values),
        backend.attention(state, len(heads.queries)),
        scope.row_parallel(scope.weight("o_proj", hidden, width), scaled(heads.queries, head_dim)),
        head_norms(config, scope, heads, head_dim, AddOneTransform()),
        rope,
        lambda x, attended: sigmoid(gates(x), times=attended),
    )


class DeltaNet:
    def __init__(self, config: Any, scope: WeightScope) -> None:
        backend, hidden, taps = scope.backend, config.hidden_size, config.linear_conv_kernel_dim
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim, group = config.linear_key_head_dim, config.linear_value_head_dim, heads // key_heads
        own_keys = scope.layout.whole_heads(key_heads, "delta-net key heads")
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

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor:
        qkv = self._convolve(self._qkv(x), batch)  # [rows, 2 * key_heads * key_dim + heads * value_dim]
        mixed = self._norm(self._delta_rule(qkv, self._gates(x), batch))  # [rows, heads * value_dim]
        return self._out(self._silu(self._z(x), times=mixed), residual)
