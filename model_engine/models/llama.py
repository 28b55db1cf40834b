"""The Llama architecture: pre-norm blocks of grouped-query attention with RoPE, and a SwiGLU MLP."""

from dataclasses import replace
from typing import Any

from model_engine.backends.interface import Backend, Layer, Tensor
from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec
from model_engine.models.rotary import rotary_table
from model_engine.weights import Weight


class Llama:
    def __init__(self, config: Any, backend: Backend, max_positions: int) -> None:
        table = Weight("model.embed_tokens.weight", (config.vocab_size, config.hidden_size), delicate=True)
        angles = rotary_table(config.head_dim, config.rope_parameters["rope_theta"], max_positions)
        rope = backend.rope(angles, heads=config.num_attention_heads + config.num_key_value_heads)

        self._embedding = backend.embedding(table)
        self.layers = [Block(index, config, backend, rope) for index in range(config.num_hidden_layers)]
        self.state = [layer.state for layer in self.layers]
        self._norm = backend.rms_norm(Weight("model.norm.weight", (config.hidden_size,)), config.rms_norm_eps)
        self._head = backend.linear(table if config.tie_word_embeddings else replace(table, name="lm_head.weight"))

    @staticmethod
    def unsupported_options(config: Any) -> list[str]:
        options = {
            "hidden_act": (config.hidden_act, "silu"),
            "attention_bias": (config.attention_bias, False),
            "mlp_bias": (config.mlp_bias, False),
            "rope_type": (config.rope_parameters["rope_type"], "default"),
        }
        return [f"{name}={value}" for name, (value, supported) in options.items() if value != supported]

    def embed(self, token_ids: Indices) -> Tensor:
        return self._embedding(token_ids)  # [rows, hidden]

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))  # [rows, vocabulary]


class Block:
    def __init__(self, index: int, config: Any, backend: Backend, rope: Layer) -> None:
        def weight(name: str, *shape: int) -> Weight:
            return Weight(f"{prefix}.{name}.weight", shape, delicate=index == config.num_hidden_layers - 1)

        prefix = f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim

        self.state = StateSpec.attention(prefix, config.num_key_value_heads, config.head_dim)
        self._attention_norm = backend.rms_norm(weight("input_layernorm", hidden), config.rms_norm_eps)
        self._qkv = backend.linear(
            weight("self_attn.q_proj", queries, hidden),
            weight("self_attn.k_proj", keys, hidden),
            weight("self_attn.v_proj", keys, hidden),
        )
        self._rope = rope
        self._attend = backend.attention(self.state, config.num_attention_heads)
        self._out = backend.linear(weight("self_attn.o_proj", hidden, queries))
        self._mlp_norm = backend.rms_norm(weight("post_attention_layernorm", hidden), config.rms_norm_eps)
        self._swiglu = backend.swiglu(weight("mlp.gate_proj", inner, hidden), weight("mlp.up_proj", inner, hidden))
        self._down = backend.linear(weight("mlp.down_proj", hidden, inner))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self._rope(self._qkv(self._attention_norm(x)), batch)  # [rows, (heads + 2 * kv_heads) * head_dim]
        x = self._out(self._attend(qkv, batch), residual=x)  # [rows, hidden]
        return self._down(self._swiglu(self._mlp_norm(x)), residual=x)
