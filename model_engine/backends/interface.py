"""The backend interface that model files are written against.

A model asks the backend for its layers, naming the weights of each. Nothing is read until
`load_weights`, so the memory that a model needs is known before it is spent.

Layers run only inside a `layer_stack`. A backend may call them just once, to record what they do, so they must do the
same for every batch, and look at no tensor's values.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import Logprobs
from model_engine.backends.batch import Batch
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore
from model_engine.sampling.logits_processors import LogitsEdits
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightSpec

# `[rows, features]` in the backend's own array type. Outside a layer stack, rows may be indexed, set and added.
Tensor: TypeAlias = Any
Layer: TypeAlias = Callable[[Tensor, Batch], Tensor]
RecurrentLayer: TypeAlias = Callable[[Tensor, Tensor, Batch], Tensor]  # takes qkv and gates
LowRankUpdate: TypeAlias = Callable[[Tensor, Tensor, Batch], Tensor]  # takes a matmul's input and output
Map: TypeAlias = Callable[[Tensor], Tensor]


class ActivationKind(Enum):
    SIGMOID, SILU, GELU, GELU_TANH, RELU, RELU_SQUARED = range(6)
    SOFT_CAP = 6  # limit * tanh(x / limit)
    CLAMPED_SWIGLU = 7  # g * sigmoid(1.702 * g) * (times + 1), with g = min(x, limit) and `times` within ±limit


@dataclass(frozen=True, eq=False)
class RotaryTable:
    """The angles by which RoPE turns pairs of a head's features. Pair `i` is the features `i` and `i + distance`."""

    angles: NDArray[np.float32]  # [positions, 2, pairs]: the cosines, and then the sines
    distance: int
    axes: Indices | None = None  # for multimodal RoPE, which of a row's three positions turns each pair


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None  # of the scores. None is one over the root of the head's size.
    soft_cap: float | None = None  # scaled scores become soft_cap * tanh(score / soft_cap)
    sinks: WeightSpec | None = None  # for each head, the score of one more position, whose value is zero
    # `[heads, 2 * reach + 1]`, added to the scores: column `reach + d` for the key that is `d` positions after the
    # query. No text may be longer than `reach`.
    distance_biases: WeightSpec | None = None
    bidirectional: bool = False  # the rows of an image see all of that image
    stores_kv: bool = True  # if not, a row has only queries, and reads the KV that an earlier layer has stored
    # Multi-head latent attention: the state's key and value are the halves of one latent, which serves as both.
    latent: bool = False


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose a row's experts and weigh them. Of equal scores, the lower number wins."""

    top_k: int
    sigmoid: bool = False  # scores are the logits' sigmoids, and otherwise their softmax
    normalized: bool = True  # the chosen scores are scaled to add up to one
    scale: float = 1.0
    expert_scales: WeightSpec | None = None
    choice_biases: WeightSpec | None = None  # added to the scores for the choice, but not for the weights
    # The experts form equal groups, and only those of the groups whose best two scores are highest may be chosen.
    groups: int = 1
    top_groups: int = 1


class ExpertWeights(NamedTuple):
    """`down(activation(gate(x), times=up(x)))`"""

    gate: WeightSpec
    up: WeightSpec
    down: WeightSpec


@dataclass(frozen=True)
class ExpertShard:
    """The experts that one rank holds, of all that a layer has."""

    weights: Sequence[ExpertWeights]
    first: int
    total: int
    activation: ActivationKind = ActivationKind.SILU
    limit: float = 0.0


class DeviceMemory(NamedTuple):
    free_bytes: int
    total_bytes: int | None = None  # None for a device that uses the host's memory
    shareable_bytes: int = 0  # of the weights, which the nodes of this GPU hold only once between them
    taken_bytes: int = 0  # of this node's share of the GPU, by what drafts for it


class ExchangeMemory(NamedTuple):
    """What a kernel needs to take part in a `SharedExchange`."""

    ranks: int
    buffers: NDArray[np.float32]  # this rank's two
    distances: Indices  # from those to each rank's, in floats
    buffer_floats: int
    incoming: Indices  # the descriptors of the pipes
    outgoing: Indices
    # Each of these three holds one number.
    turn: Indices
    spent_ns: Indices
    is_lost: Indices
    spin_ns: int
    patience_ns: int


class RankSums(Protocol):
    """The part of a `Communicator` that layers use."""

    is_recordable: bool
    exchange_memory: ExchangeMemory | None

    def sum(self, x: Tensor) -> Tensor: ...


class LayerStack(Protocol):
    def __call__(self, x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
        """The result is valid until the next call. Calls to `on_progress` show that a slow step is not stuck."""


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual + x @ weight.T + bias`. The residual's memory may be reused for the result."""


class Activation(Protocol):
    def __call__(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        """`activation(x) * times`. The memory of `x` may be reused for the result."""


class Mixture(Protocol):
    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        """The residual plus the weighted outputs of a row's experts. Those that other ranks hold are left out."""


class Backend(Protocol):
    device: str
    page_size: int
    chunk_tokens: int  # enough prompt tokens to keep the device busy for a step
    numerics: str  # names everything about this backend that can change a result's bits, beyond `build_digest`
    # Its operations return before they are done. Even `sample` and `logprobs` wait only when their results are read.
    is_asynchronous: bool
    gpu_id: str | None  # the same for all the nodes that take turns on one GPU

    @property
    def device_lock(self) -> AbstractContextManager[Any]:
        """Hold this while working on tensors, since some devices serve one thread at a time. Stores take it too."""

    @property
    def weight_bytes(self) -> int:
        """The memory that the layers made so far will need."""

    def memory(self) -> DeviceMemory:
        """The memory that is there for those layers and the KV pool. Call it before `load_weights`."""

    def load_weights(self) -> None: ...

    def store(self, spec: LayerCacheSpec, count: int) -> LayerCacheStore:
        """Allocates that many pages or state slots for one `LayerCacheSpec`."""

    def kv_storage(self, stores: Mapping[LayerCacheSpec, LayerCacheStore]) -> KvStorage: ...

    def layer_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """Returns a callable that runs the layers one after another."""

    def encoder_stack(self, layers: Sequence[Layer]) -> LayerStack:
        """A layer stack that may run while a step does. All encoder stacks must be called from one thread."""

    def callback(self, function: Map) -> Map:
        """Wraps a function that, unlike a layer, is called at every run with real values, to change them in place."""

    def all_reduce(self, ranks: RankSums) -> Map:
        """The layer that does what `ranks.sum` does."""

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]: ...

    def linear(self, *stacked: WeightSpec) -> Linear:
        """One fused matmul with several matrices, whose outputs lie side by side."""

    def head_linear(self, heads: Sequence[WeightSpec]) -> Map:
        """Multiplies each head of a row by a matrix of its own."""

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
        """`activation(linear(gate)(x), times=linear(up)(x))`. It may only be passed straight to one `linear`."""

    def experts(self, shard: ExpertShard, routing: Routing) -> Mixture:
        """Reads only the experts that some row has chosen."""

    def low_rank(self, down: NDArray[np.float32], up: NDArray[np.float32], column: int) -> LowRankUpdate:
        """Adds `x @ down[a].T @ up[a]` to the output from that column on, in each row whose adapter is `a + 1`."""

    def activation(self, kind: ActivationKind, limit: float = 0.0) -> Activation: ...

    def add(self, factor: float | WeightSpec = 1.0) -> Linear:
        """`residual + factor * x`, in the memory of the residual or else of `x`. A weight holds one number."""

    def clamp(self, low: WeightSpec, high: WeightSpec) -> Map:
        """Limits `x` in place. Each weight holds one number."""

    def select(self, features: Sequence[int] | Indices) -> Callable[..., Tensor]:
        """Copies those features of its inputs, which are numbered as if they lay side by side."""

    def rms_norm(self, scale: WeightSpec, eps: float) -> Map: ...

    def head_norm(self, scale: WeightSpec, eps: float, heads: range) -> Map:
        """The RMS norm of each of those heads, in place. A head is as wide as the scale."""

    def layer_norm(self, scale: WeightSpec, eps: float) -> Map:
        """The bias is `scale.bias`."""

    def rope(self, table: RotaryTable, heads: int, head_dim: int) -> Layer:
        """Rotates the first `heads` heads of a row in place."""

    def attention(self, state: LayerCacheSpec, heads: int, options: AttentionOptions) -> Layer:
        """Takes rows of queries, keys and values, stores the keys and values, and attends to the KV cache.

        A row sees the positions up to its own, and if the state has a sliding window only the last `window` of them.
        """

    def convolution(self, state: LayerCacheSpec, taps: WeightSpec) -> Layer:
        """SiLU of a causal depthwise convolution. The state slot holds the previous input rows, oldest first.

        `taps` is `[width, features]`, and the slot `[width - 1, features]`. A slot counts as zeros at position 0.
        """

    def delta_rule(self, state: LayerCacheSpec, log_rates: WeightSpec, offsets: WeightSpec) -> RecurrentLayer:
        """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). The state is `[heads, key_dim, value_dim]`.

        A row of `gates` is `b` for each head, then `a`. Several heads may share a query and a key, which are scaled
        to unit length. For each head, with its state `S`:

            S *= exp(-exp(log_rate) * softplus(a + offset))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """

    def from_numpy(self, x: NDArray[np.float32]) -> Tensor: ...

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """Those rows, which may share the memory of `x`."""

    def synchronize(self) -> None: ...

    def edited(self, logits: Tensor, edits: Mapping[int, LogitsEdits]) -> Tensor:
        """A copy, with changes to those rows."""

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> Sequence[int | None]:
        """Samples one token for each row, as `model_engine.sampling.sampler` defines it."""

    def take_tokens(self, token_ids: Sequence[int | None], rows: Sequence[int]) -> Tensor:
        """Some of the results of `sample`, in a form that an `embedding` takes. A None becomes any token."""

    def logprobs(
        self, logits: Tensor, token_ids: Sequence[int | None], top_counts: Mapping[int, int]
    ) -> Sequence[Logprobs | None]:
        """Each row has a token. Scores it in the rows that `top_counts` names, with that many alternatives."""


def unfused_gated_linear(backend: Backend, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
    gates, ups, activate = backend.linear(gate), backend.linear(up), backend.activation(kind)
    return lambda x: activate(gates(x), times=ups(x))
