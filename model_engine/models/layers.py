"""What the families share. A mixer and an MLP each end in a product that adds its result to the residual."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from model_engine.backends.interface import Activation, Curve, Layer, Linear, Map, Tensor
from model_engine.batch import Batch
from model_engine.cache.state import StateSpec
from model_engine.models.interface import Model, Options
from model_engine.models.scope import Scope
from model_engine.weights.weight import View

# By the names that configs have for them.
CURVES = {"gelu": Curve.GELU, "silu": Curve.SILU} | dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], Curve.GELU_TANH)

Mlp: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Mixer(Protocol):
    """The part of a block in which tokens meet."""

    @property
    def state(self) -> Sequence[StateSpec]: ...

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    mixer_norm: Map
    mixer: Mixer
    mlp_norm: Map
    mlp: Mlp

    @property
    def state(self) -> Sequence[StateSpec]:
        return self.mixer.state

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.mixer(self.mixer_norm(x), batch, x)  # [rows, hidden]
        return self.mlp(self.mlp_norm(x), x)


@dataclass(frozen=True)
class Attention:
    state: Sequence[StateSpec]
    qkv: Linear
    attend: Layer
    out: Linear
    head_norms: Sequence[Map] = ()
    rope: Layer | None = None
    gate: Callable[[Tensor, Tensor], Tensor] | None = None  # from the input and what was attended to

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor) -> Tensor:
        qkv = self.qkv(x)  # [rows, (heads + 2 * kv_heads) * head_dim]
        for norm in self.head_norms:
            qkv = norm(qkv)
        attended = self.attend(self.rope(qkv, batch) if self.rope else qkv, batch)  # [rows, heads * head_dim]
        return self.out(self.gate(x, attended) if self.gate else attended, residual)


def head_norms(config: Any, scope: Scope, head_dim: int, *views: View) -> list[Map]:
    """Of each query and each key."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    return [
        scope.backend.head_norm(scope.weight(module, head_dim).viewed(*views), config.rms_norm_eps, normed)
        for module, normed in (("q_norm", range(heads)), ("k_norm", range(heads, heads + kv_heads)))
    ]


def plain_mlp(up: Linear, activate: Activation, down: Linear) -> Mlp:
    return lambda x, residual: down(activate(up(x)), residual)


def gated_mlp(config: Any, scope: Scope) -> Mlp:
    hidden, inner = config.hidden_size, config.intermediate_size
    swiglu = scope.backend.swiglu(scope.weight("gate_proj", inner, hidden), scope.weight("up_proj", inner, hidden))
    down = scope.linear(inner, down_proj=hidden)
    return lambda x, residual: down(swiglu(x), residual)


def decoder(config: Any, scope: Scope, blocks: list[Block], norm: Map, *, tied: bool) -> Model:
    """Blocks between an embedding and a head."""
    shape = config.vocab_size, config.hidden_size
    table = scope.with_care().weight("embed_tokens", *shape)
    embedding = scope.backend.embedding(table)
    head = scope.backend.linear(table if tied else scope.holding("lm_head").with_care().weight("lm_head", *shape))
    return Model(lambda batch: embedding(batch.token_ids), blocks, lambda x: head(norm(x)))


def layer_options(config: Any, *kinds: str) -> Options:
    return {"layer_types": (next((kind for kind in config.layer_types if kind not in kinds), kinds[0]), kinds)}
