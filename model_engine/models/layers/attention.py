"""Grouped-query attention, and the ways in which families vary it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton_common.checkpoint.context import trained_context
from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Layer, Linear, Map, RotaryTable, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import HeadRanges, scaled
from model_engine.weights.weight import WeightSpec, WeightTransform

PLAIN = AttentionOptions()


@dataclass(frozen=True)
class Attention:
    state: Sequence[LayerCacheSpec]
    qkv: Linear
    attend: Layer
    out: Linear
    norms: Sequence[Map] = ()
    rope: Layer | None = None
    gate: Callable[[Tensor, Tensor], Tensor] | None = None  # takes the layer's input and attention's output

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        qkv = self.qkv(x)  # [rows, (heads + 2 * kv_heads) * head_dim]
        for norm in self.norms:
            qkv = norm(qkv)
        attended = self.attend(self.rope(qkv, batch) if self.rope else qkv, batch)  # [rows, heads * head_dim]
        return self.out(self.gate(x, attended) if self.gate else attended, residual)


def self_attention(
    config: Any,
    scope: WeightScope,
    rotary: RotaryTable | None,
    *,
    biased: str = "",
    window: int | None = None,
    qkv: Sequence[WeightSpec] = (),
    norms: Sequence[Map] = (),
    options: AttentionOptions = PLAIN,
    shared_state: LayerCacheSpec | None = None,
) -> Attention:
    """`biased` has the letters of the projections that have a bias, of "qkvo". `qkv` replaces the usual three.

    With a `shared_state`, `qkv` has only the queries, which read that earlier layer's KV.
    """
    backend, hidden, heads, head_dim = scope.backend, config.hidden_size, own_heads(config, scope), head_size(config)
    state = shared_state or scope.kv_state(heads, head_dim, window)
    out = scope.weight("o_proj", hidden, config.num_attention_heads * head_dim, biases=hidden * ("o" in biased))
    return Attention(
        [] if shared_state else [state],
        backend.linear(*qkv or own_rows(config, scope, projections(config, scope, biased))),
        backend.attention(state, len(heads.queries), replace(options, stores_kv=shared_state is None)),
        scope.row_parallel(out, scaled(heads.queries, head_dim)),
        norms,
        backend.rope(rotary, len(heads.queries) if shared_state else heads.rotated, head_dim) if rotary else None,
    )


def projections(config: Any, scope: WeightScope, biased: str = "") -> list[WeightSpec]:
    """The matrices of all the queries, keys and values."""
    hidden, kv = config.hidden_size, scope.kv_scope(config)
    queries, keys = (count * head_size(config) for count in (config.num_attention_heads, config.num_key_value_heads))
    if scope.has("qkv_proj"):
        runs = range(queries), range(queries, queries + keys), range(queries + keys, queries + 2 * keys)
        parts = zip((scope, kv, kv), runs, strict=True)
        return [each.weight("qkv_proj", queries + 2 * keys, hidden).rows(run) for each, run in parts]
    modules = (scope, "q", queries), (kv, "k", keys), (kv, "v", keys)
    return [each.weight(f"{name}_proj", size, hidden, biases=size * (name in biased)) for each, name, size in modules]


def own_rows(config: Any, scope: WeightScope, qkv: Sequence[WeightSpec]) -> list[WeightSpec]:
    queries, keys = (scaled(each, head_size(config)) for each in own_heads(config, scope))
    return [weight.rows(rows) for weight, rows in zip(qkv, (queries, keys, keys), strict=True)]


def head_norms(config: Any, scope: WeightScope, *views: WeightTransform) -> list[Map]:
    """QK-norm: an RMS norm of each query head and each key head."""
    heads = own_heads(config, scope)
    return [
        scope.backend.head_norm(scope.weight(module, head_size(config)).viewed(*views), config.rms_norm_eps, normed)
        for module, normed in (
            ("q_norm", range(len(heads.queries))),
            ("k_norm", range(len(heads.queries), heads.rotated)),
        )
    ]


def own_heads(config: Any, scope: WeightScope) -> HeadRanges:
    return scope.layout.heads(config.num_attention_heads, config.num_key_value_heads)


def head_size(config: Any) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def biases_of(config: Any) -> str:
    return "qkvo" if config.attention_bias else ""


def window_of(config: Any, number: int) -> int | None:
    """That layer's sliding window. One that holds the longest context is none."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    is_sliding = not kinds or kinds[number] == "sliding_attention"
    return window if is_sliding and window and window < trained_context(config) else None
