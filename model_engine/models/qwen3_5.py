"""The text model of Qwen3.5: gated delta-net layers, with gated attention in every few.

Its three-part rotary positions are all the same for text, which leaves plain RoPE on a part of each head.
"""

from dataclasses import replace
from typing import Any

from model_engine.backends.interface import Curve, Layer, Map, Tensor
from model_engine.batch import Batch
from model_engine.cache.state import StateSpec
from model_engine.models.interface import Model, Options
from model_engine.models.layers import Attention, Block, decoder, gated_mlp, head_norms, layer_options
from model_engine.models.rotary import rope_options, rotary_table
from model_engine.models.scope import Scope
from model_engine.weights.weight import Alternate, Flattened, PlusOne, Transposed


def options(config: Any) -> Options:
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


def build(config: Any, root: Scope, max_positions: int) -> Model:
    def norm(scope: Scope, module: str) -> Map:
        return root.backend.rms_norm(scope.weight(module, text.hidden_size).viewed(PlusOne()), text.rms_norm_eps)

    text, model = config.get_text_config(), root.holding("embed_tokens")
    rotated_heads = text.num_attention_heads + text.num_key_value_heads
    rope = root.backend.rope(rotary_table(text, text.head_dim, max_positions), rotated_heads, text.head_dim)
    blocks = [
        Block(
            norm(layer, "input_layernorm"),
            _attention(text, layer / "self_attn", rope)
            if kind == "full_attention"
            else DeltaNet(text, layer / "linear_attn"),
            norm(layer, "post_attention_layernorm"),
            gated_mlp(text, layer / "mlp"),
        )
        for layer, kind in zip(model.stack("layers", text.num_hidden_layers), text.layer_types, strict=True)
    ]
    whole = decoder(text, model, blocks, norm(model, "norm"), tied=config.tie_word_embeddings)
    return replace(whole, skipped=("model.visual.", "mtp."))


def _attention(config: Any, scope: Scope, rope: Layer) -> Attention:
    backend, hidden, head_dim = scope.backend, config.hidden_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    state = StateSpec.attention(scope.prefix, kv_heads, head_dim)
    both = scope.weight("q_proj", 2 * heads * head_dim, hidden)  # each head's query, and then its gate
    keys, values = (scope.weight(module, kv_heads * head_dim, hidden) for module in ("k_proj", "v_proj"))
    gates, sigmoid = backend.linear(both.viewed(Alternate(1, head_dim))), backend.activation(Curve.SIGMOID)
    return Attention(
        [state],
        backend.linear(both.viewed(Alternate(0, head_dim)), keys, values),
        backend.attention(state, heads),
        scope.linear(heads * head_dim, o_proj=hidden),
        head_norms(config, scope, head_dim, PlusOne()),
        rope,
        lambda x, attended: sigmoid(gates(x), times=attended),
    )


class DeltaNet:
    def __init__(self, config: Any, scope: Scope) -> None:
        backend, hidden, taps = scope.backend, config.hidden_size, config.linear_conv_kernel_dim
        heads, key_dim = config.linear_num_value_heads, config.linear_key_head_dim
        value_dim = config.linear_value_head_dim
        features = 2 * config.linear_num_key_heads * key_dim + heads * value_dim
        recent = StateSpec(f"{scope.prefix}recent", "slot", (taps - 1, features), "float32")
        memory = StateSpec(f"{scope.prefix}memory", "slot", (heads, key_dim, value_dim), "float32")
        filters = scope.weight("conv1d", features, 1, taps).viewed(Flattened(), Transposed())

        self.state = [recent, memory]
        self._qkv = scope.linear(hidden, in_proj_qkv=features)
        self._convolve = backend.convolution(recent, filters)
        self._gates = scope.with_care().linear(hidden, in_proj_b=heads, in_proj_a=heads)
        self._recur = backend.delta_rule(memory, scope.tensor("A_log", heads), scope.tensor("dt_bias", heads))
        self._norm = backend.head_norm(scope.weight("norm", value_dim), config.rms_norm_eps, range(heads))
        self._z, self._silu = scope.linear(hidden, in_proj_z=heads * value_dim), backend.activation(Curve.SILU)
        self._out = scope.linear(heads * value_dim, out_proj=hidden)

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor:
        qkv = self._convolve(self._qkv(x), batch)  # [rows, 2 * key_heads * key_dim + heads * value_dim]
        recalled = self._norm(self._recur(qkv, self._gates(x), batch))  # [rows, heads * value_dim]
        return self._out(self._silu(self._z(x), times=recalled), residual)
