"""The layers that families share. A token mixer and an MLP each end in a matmul that adds the residual."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Activation, ActivationKind, Layer, Linear, Map, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import EmbeddingAndHead, Model
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import HeadRanges
from model_engine.weights.weight import Shape, WeightSpec, WeightTransform

# By the names that configs have for them.
ACTIVATIONS = {"gelu": ActivationKind.GELU, "silu": ActivationKind.SILU} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh"], ActivationKind.GELU_TANH
)

_TOLERANT_HIDDEN_SIZE = 2048  # a narrower model loses too much by four bits, and saves little

Mlp: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # takes x and the residual


class TokenMixer(Protocol):
    """The part of a block that mixes information across tokens: attention, or a recurrent layer."""

    @property
    def state(self) -> Sequence[LayerCacheSpec]: ...

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TransformerBlock:
    mixer_norm: Map
    mixer: TokenMixer
    mlp_norm: Map
    mlp: Mlp

    @property
    def state(self) -> Sequence[LayerCacheSpec]:
        return self.mixer.state

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.mixer(self.mixer_norm(x), batch, x)  # [rows, hidden]
        return self.mlp(self.mlp_norm(x), x)


@dataclass(frozen=True)
class Attention:
    state: Sequence[LayerCacheSpec]
    qkv: Linear
    attend: Layer
    out: Linear
    head_norms: Sequence[Map] = ()
    rope: Layer | None = None
    gate: Callable[[Tensor, Tensor], Tensor] | None = None  # takes the layer's input and attention's output

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor:
        qkv = self.qkv(x)  # [rows, (heads + 2 * kv_heads) * head_dim]
        for norm in self.head_norms:
            qkv = norm(qkv)
        attended = self.attend(self.rope(qkv, batch) if self.rope else qkv, batch)  # [rows, heads * head_dim]
        return self.out(self.gate(x, attended) if self.gate else attended, residual)


def head_norms(config: Any, scope: WeightScope, heads: HeadRanges, head_dim: int, *views: WeightTransform) -> list[Map]:
    """QK-norm: an RMS norm of each query head and each key head."""
    queries = len(heads.queries)
    return [
        scope.backend.head_norm(scope.weight(module, head_dim).viewed(*views), config.rms_norm_eps, normed)
        for module, normed in (("q_norm", range(queries)), ("k_norm", range(queries, heads.rotated)))
    ]


def plain_mlp(up: Linear, activate: Activation, down: Linear) -> Mlp:
    return lambda x, residual: down(activate(up(x)), residual)


def gated_mlp(config: Any, scope: WeightScope) -> Mlp:
    hidden, inner = config.hidden_size, config.intermediate_size
    own = scope.layout.features(inner)
    inputs = scope.as_tolerant() if hidden >= _TOLERANT_HIDDEN_SIZE else scope
    gate, up = (inputs.weight(module, inner, hidden).rows(own) for module in ("gate_proj", "up_proj"))
    swiglu, down = scope.backend.swiglu(gate, up), scope.row_parallel(scope.weight("down_proj", hidden, inner), own)
    return lambda x, residual: down(swiglu(x), residual)


def token_tables(scope: WeightScope, module: str, shape: Shape, *, tied: bool) -> tuple[WeightSpec, WeightSpec]:
    """The embedding and the LM head. If they are tied and only one is stored, it serves as both."""
    table = (scope.as_sensitive() if tied else scope).weight(module, *shape)
    if tied and not any(name.endswith("lm_head.weight") for name in scope.names):
        return table, table
    head = scope.containing("lm_head").as_sensitive().weight("lm_head", *shape)
    return head if tied and table.name not in scope.names else table, head


def decoder_scope(config: Any, root: WeightScope) -> WeightScope:
    """Finds the decoder by its last layer: the embedding may not be stored, and an MTP head has a layer 0 too."""
    return root.containing(f"layers.{config.num_hidden_layers - 1}.input_layernorm")


def decoder(config: Any, scope: WeightScope, blocks: list[TransformerBlock], norm: Map, *, tied: bool) -> Model:
    """The blocks between an embedding and an LM head."""
    if not scope.layout.is_last:
        return Model(blocks, None)
    table, outputs = token_tables(scope, "embed_tokens", (config.vocab_size, config.hidden_size), tied=tied)
    embedding, head = scope.embedding(table), scope.backend.linear(scope.vocab_shard(outputs))
    return Model(blocks, EmbeddingAndHead(lambda batch: embedding(batch.token_ids), lambda x: head(norm(x))))
