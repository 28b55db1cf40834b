"""DeepSeek-V3 and R1: multi-head latent attention, and experts that are chosen by groups beside shared ones.

A position's keys and values are linear maps of one short latent, and only that is cached. So the keys' map is moved to
the queries and the values' map after the attention, which all heads then do on the latents themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baton_common.errors import SetupError
from model_engine.backends.batch import Batch
from model_engine.backends.interface import (
    AttentionOptions,
    Map,
    RotaryTable,
    Routing,
    Tensor,
)
from model_engine.cache.state import Indices
from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import (
    Mlp,
    TransformerBlock,
    decoder,
    gated_mlp,
)
from model_engine.models.layers.experts import sparse_mlp
from model_engine.models.layers.mtp import MtpLayers, NoMtpHead, mtp_head
from model_engine.models.layers.rotary import rotary_table, yarn_magnitude
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import HeadRanges, scaled
from model_engine.weights.weight import (
    TransposeTransform,
    WeightSpec,
)

_LATENT_EPS = 1e-6  # these norms ignore the config's


def options(config: Any) -> ConfigOptions:
    return llama.options(config) | {
        "scoring_func": (getattr(config, "scoring_func", "sigmoid"), ["sigmoid"]),
        "moe_layer_freq": (getattr(config, "moe_layer_freq", 1), [1]),
        "kv_lora_rank % 2": (config.kv_lora_rank % 2, [0]),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> TransformerBlock:
        mlp = (gated_mlp if number < config.first_k_dense_replace else _experts)(config, scope / "mlp")
        return llama.block(config, scope, LatentAttention(config, scope / "self_attn", rotary), mlp)

    if root.kv_dtype != "float16":
        raise SetupError("This model's KV cache is compressed already; leave out --kv-cache-dtype.")
    rotary, mtp_layer = rotary_table(config, max_positions), f"model.layers.{config.num_hidden_layers}."
    # Other ranks use the maps of their own heads.
    maps = (f"model.layers.{n}.self_attn.{part}_b_proj." for n in range(config.num_hidden_layers) for part in "kv")
    return replace(decoder(config, root, layer), unused_prefixes=(mtp_layer, *maps))


def build_mtp_head(config: Any, root: WeightScope, max_positions: int) -> Model:
    scope, hidden = root / f"model.layers.{config.num_hidden_layers}", config.hidden_size
    if not scope.has("eh_proj"):
        raise NoMtpHead
    norm = partial(scope.rms_norm, size=hidden, eps=config.rms_norm_eps)
    attention = LatentAttention(config, scope / "self_attn", rotary_table(config, max_positions))
    merge = scope.linear(2 * hidden, eh_proj=hidden)
    block = llama.block(config, scope, attention, _experts(config, scope / "mlp"))
    return mtp_head(config, root, MtpLayers(norm("enorm"), norm("hnorm"), merge, block, norm("shared_head.norm")))


def _experts(config: Any, scope: WeightScope) -> Mlp:
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        choice_biases=scope.tensor("gate.e_score_correction_bias", count),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    routed = sparse_mlp(config, scope, count, inner, routing)
    shared = gated_mlp(config, scope / "shared_experts", inner * config.n_shared_experts)
    return lambda x, residual: shared(x, routed(x, residual))


class LatentAttention:
    def __init__(self, config: Any, scope: WeightScope, rotary: RotaryTable) -> None:
        backend, hidden, count = scope.backend, config.hidden_size, config.num_attention_heads
        rank = config.kv_lora_rank
        nope = config.qk_nope_head_dim
        rope = config.qk_rope_head_dim
        value = config.v_head_dim
        own, kv = scope.layout.divide(count, "attention heads"), scope.as_sensitive()
        biased = config.attention_bias
        self.state = [scope.kv_state(HeadRanges(own, range(1)), (rank + rope) // 2)]

        self._queries = _queries(config, scope, scaled(own, nope + rope))
        self._latents = backend.linear(
            kv.weight("kv_a_proj_with_mqa", rank + rope, hidden, biases=(rank + rope) * biased)
        )
        self._latent_norm = backend.head_norm(scope.weight("kv_a_layernorm", rank), _LATENT_EPS, range(1))
        self._absorb, self._values = map(backend.head_linear, _head_maps(config, kv, own))
        self._out = scope.row_parallel(
            scope.weight("o_proj", hidden, count * value, biases=hidden * biased), scaled(own, value)
        )

        def of_each(count: int, width: int, features: Sequence[int], offset: int = 0) -> Indices:
            return np.add.outer(offset + width * np.arange(count), features)

        turned = [*range(0, rope, 2), *range(1, rope, 2)] if config.rope_interleave else range(rope)
        rope_features = (
            of_each(len(own), nope + rope, turned, nope),
            of_each(1, 0, turned, len(own) * (nope + rope) + rank),
        )
        self._rope_parts = backend.select(np.vstack(rope_features).ravel())
        self._rope = backend.rope(rotary, len(own) + 1, rope)
        self._nope_parts = backend.select(of_each(len(own), nope + rope, range(nope)).ravel())
        joined = (
            of_each(len(own) + 1, rank, range(rank)),
            of_each(len(own) + 1, rope, range(rope), (len(own) + 1) * rank + rope),
        )
        self._join = backend.select(np.hstack(joined).ravel())
        self._latent_parts = backend.select(of_each(len(own), rank + rope, range(rank)).ravel())
        self._attend = backend.attention(self.state[0], len(own), AttentionOptions(_score_scale(config), latent=True))

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        queries = self._queries(x)  # [rows, heads * (nope + rope)]
        latents = self._latent_norm(self._latents(x))  # [rows, rank + rope]
        rotated = self._rope(self._rope_parts(queries, latents), batch)  # [rows, (heads + 1) * rope]
        absorbed = self._absorb(self._nope_parts(queries))  # [rows, heads * rank]
        mixed = self._attend(self._join(absorbed, latents, rotated), batch)  # [rows, heads * (rank + rope)]
        return self._out(self._values(self._latent_parts(mixed)), residual)


def _head_maps(config: Any, scope: WeightScope, own: range) -> tuple[list[WeightSpec], list[WeightSpec]]:
    """For each of these heads, the map from its query to a latent, and the map from a latent to its value."""
    rank, nope, value = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
    if scope.has("k_b_proj.0"):  # most GGUF files hold just these
        keys = [scope.weight(f"k_b_proj.{head}", rank, nope) for head in own]
        return keys, [scope.weight(f"v_b_proj.{head}", value, rank) for head in own]
    # For each head, this has the keys' map and then the values'.
    up = scope.weight("kv_b_proj", config.num_attention_heads * (nope + value), rank)
    starts = [head * (nope + value) for head in own]
    keys = [up.rows(range(at, at + nope)).viewed(TransposeTransform()) for at in starts]
    return keys, [up.rows(range(at + nope, at + nope + value)) for at in starts]


def _queries(config: Any, scope: WeightScope, own: range) -> Map:
    width, rank = config.num_attention_heads * config.qk_head_dim, config.q_lora_rank
    if rank is None:
        return scope.backend.linear(scope.weight("q_proj", width, config.hidden_size).rows(own))
    down = scope.linear(config.hidden_size, q_a_proj=rank, biased=config.attention_bias)
    norm = scope.rms_norm("q_a_layernorm", rank, _LATENT_EPS)
    up = scope.backend.linear(scope.weight("q_b_proj", width, rank).rows(own))
    return lambda x: up(norm(down(x)))


def _score_scale(config: Any) -> float:
    rope = config.rope_parameters
    weight = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    return (yarn_magnitude(rope["factor"], weight) ** 2 if weight else 1) / math.sqrt(config.qk_head_dim)
