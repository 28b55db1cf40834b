"""The layers that families share. A token mixer and an MLP each end in a matmul that adds the residual, if any."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Activation, ActivationKind, Linear, Map, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import EmbeddingAndHead, Model, StatefulLayer
from model_engine.models.scope import WeightScope
from model_engine.parallel.shard_layout import scaled
from model_engine.weights.weight import Shape, WeightSpec

# By the names that configs have for them.
ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], ActivationKind.SILU),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], ActivationKind.GELU_TANH),
    "gelu": ActivationKind.GELU,
    "relu": ActivationKind.RELU,
    "relu2": ActivationKind.RELU_SQUARED,
}

_TOLERANT_HIDDEN_SIZE = 2048  # a narrower model loses too much by four bits, and saves little

Mlp: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]  # takes x and the residual
MlpBuilder: TypeAlias = Callable[[Any, WeightScope, int], Mlp]  # takes the config, and a layer's scope and number
BlockBuilder: TypeAlias = Callable[[int, WeightScope], StatefulLayer]  # takes a layer's number and scope


class TokenMixer(Protocol):
    """The part of a block that mixes information across tokens: attention, or a recurrent layer."""

    @property
    def state(self) -> Sequence[LayerCacheSpec]: ...

    def __call__(self, x: Tensor, batch: Batch, residual: Tensor | None) -> Tensor: ...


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
class Block:
    """A layer that is written as a function."""

    state: Sequence[LayerCacheSpec]
    forward: Callable[[Tensor, Batch], Tensor]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.forward(x, batch)


class SideInputs:
    """Features that the embedding puts after the hidden ones, for any layer to read. Pipeline stages pass them on."""

    def __init__(self, scope: WeightScope, hidden: int, width: int) -> None:
        self._backend, self._is_last, self._hidden, self._width = scope.backend, scope.layout.is_last, hidden, width
        self._rows: Tensor = None  # the stage's input

    def reader(self, features: range) -> Callable[[], Tensor]:
        select = self._backend.select(scaled(features, 1, self._hidden))
        return lambda: select(self._rows)

    def around(self, layers: Sequence[StatefulLayer]) -> list[StatefulLayer]:
        hidden, backend = range(self._hidden), self._backend
        strip, join = backend.select(hidden), backend.select([*hidden, *scaled(range(self._width), 1, 2 * len(hidden))])

        def begin(x: Tensor, batch: Batch) -> Tensor:
            self._rows = x
            return strip(x)

        return [Block([], begin), *layers, *([] if self._is_last else [Block([], lambda x, _: join(x, self._rows))])]


def plain_mlp(up: Linear, activate: Activation, down: Linear) -> Mlp:
    return lambda x, residual: down(activate(up(x)), residual)


def gated_mlp(config: Any, scope: WeightScope, inner: int | None = None, *, biased: bool = False) -> Mlp:
    backend, hidden, inner = scope.backend, config.hidden_size, inner or config.intermediate_size
    own, inputs, kind = scope.layout.features(inner), mlp_input_scope(config, scope), activation_of(config)
    if scope.has("gate_up_proj"):
        gate, up = (inputs.weight("gate_up_proj", 2 * inner, hidden).rows(scaled(own, 1, at)) for at in (0, inner))
    else:
        gate, up = (
            inputs.weight(f"{name}_proj", inner, hidden, biases=inner * biased).rows(own) for name in ("gate", "up")
        )
    gated = backend.gated_linear(gate, up, kind)
    down = scope.row_parallel(scope.weight("down_proj", hidden, inner, biases=hidden * biased), own)
    return lambda x, residual: down(gated(x), residual)


def mlp_input_scope(config: Any, scope: WeightScope) -> WeightScope:
    return scope.as_tolerant() if config.hidden_size >= _TOLERANT_HIDDEN_SIZE else scope


def activation_of(config: Any) -> ActivationKind:
    return ACTIVATIONS[getattr(config, "hidden_activation", None) or config.hidden_act]


def token_tables(
    scope: WeightScope, module: str, shape: Shape, *, tied: bool, head: str = "lm_head"
) -> tuple[WeightSpec, WeightSpec]:
    """The embedding and the LM head. If they are tied and only one is stored, it serves as both."""
    table = (scope.as_sensitive() if tied else scope).weight(module, *shape)
    if tied and not any(name.endswith(f"{head}.weight") for name in scope.names):
        return table, table
    outputs = scope.containing(head).as_sensitive().weight(head, *shape)
    return outputs if tied and table.name not in scope.names else table, outputs


def decoder_scope(config: Any, root: WeightScope) -> WeightScope:
    """Finds the decoder by its last layer: the embedding may not be stored, and an MTP head has a layer 0 too."""
    return root.containing(f"layers.{config.num_hidden_layers - 1}.post_attention_layernorm")


def own_blocks(
    scope: WeightScope, name: str, count: int, block: BlockBuilder, tail: int = 1
) -> tuple[list[StatefulLayer], range]:
    """This pipeline stage's layers, and their numbers."""
    layers, numbers = scope.stack(name, count), scope.layout.layers(count, tail)
    return [block(number, layers[number]) for number in numbers], numbers


def decoder(
    config: Any,
    root: WeightScope,
    block: BlockBuilder,
    *,
    norm: Callable[[WeightScope, str], Map] | None = None,
    embedding_scale: float = 1.0,
    after_head: Map = lambda logits: logits,
    tail: int = 1,
) -> Model:
    """The blocks between an embedding and an LM head, under the names that Llama gave them."""
    scope = decoder_scope(config, root)
    blocks, numbers = own_blocks(scope, "layers", config.num_hidden_layers, block, tail)
    if not scope.layout.is_last:
        return Model(blocks, numbers, None)
    shape = config.vocab_size, config.hidden_size
    last_norm = norm(scope, "norm") if norm else scope.rms_norm("norm", config.hidden_size, config.rms_norm_eps)
    table, outputs = token_tables(scope, "embed_tokens", shape, tied=config.tie_word_embeddings)
    embedding, head = scope.embedding(table), scope.backend.linear(scope.vocab_shard(outputs))
    ends = EmbeddingAndHead(
        lambda batch: embedding(batch.token_ids) * embedding_scale, lambda x: after_head(head(last_norm(x))), last_norm
    )
    return Model(blocks, numbers, ends)


def text_config(config: Any) -> Any:
    """The decoder's config. In a model that has others beside it, the outer config says whether the head is tied."""
    text = copy(config.get_text_config())
    text.tie_word_embeddings = config.tie_word_embeddings
    return text
