"""A prefix of a checkpoint's tensor names. It makes this rank's shard of the layers whose weights lie under it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from baton_common.errors import SetupError
from model_engine.backends.interface import Backend, Linear, Map, Tensor
from model_engine.cache.state import Indices, LayerCacheSpec
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.shard_layout import HeadRanges, ShardLayout
from model_engine.weights import WeightSpec
from model_engine.weights.weight import Shape, WeightTransform

ENCODER_NAMES = re.compile("vision|visual|audio")  # an encoder's layers may be named like the decoder's


@dataclass(frozen=True)
class WeightScope:
    backend: Backend
    names: Mapping[str, Shape]  # of all the checkpoint's tensors, with their shapes
    comm: Communicator
    kv_dtype: str = "float16"
    prefix: str = ""
    int4_bits: int = 5  # see `WeightSpec`

    @property
    def layout(self) -> ShardLayout:
        return self.comm.layout

    def __truediv__(self, name: str) -> "WeightScope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def containing(self, module: str) -> "WeightScope":
        """The scope that has this module. Checkpoints of one family differ in what they wrap their modules in."""
        ending = f"{module}.weight"
        if not (found := [name for name in self.names if f".{name}".endswith(f".{ending}")]):
            raise SetupError(f"The checkpoint has no tensor {ending}.")
        name = min(found, key=lambda name: (bool(ENCODER_NAMES.search(name)), name.startswith("mtp."), name))
        return replace(self, prefix=name.removesuffix(ending))

    def has(self, module: str) -> bool:
        return f"{self.prefix}{module}.weight" in self.names

    def stack(self, name: str, count: int) -> list["WeightScope"]:
        """The scopes of numbered layers. The last is sensitive: its rounding errors go straight into the logits."""
        return [(self.as_sensitive() if i == count - 1 else self) / name / str(i) for i in range(count)]

    def as_sensitive(self) -> "WeightScope":
        return replace(self, int4_bits=8)

    def as_tolerant(self) -> "WeightScope":
        return self if self.int4_bits == 8 else replace(self, int4_bits=4)

    def tensor(self, name: str, *shape: int) -> WeightSpec:
        return WeightSpec(self.prefix + name, shape, self.int4_bits)

    def weight(self, module: str, *shape: int, biases: int = 0) -> WeightSpec:
        bias = self.tensor(f"{module}.bias", biases) if biases else None
        return replace(self.tensor(f"{module}.weight", *shape), bias=bias)

    def linear(self, depth: int, *, biased: bool = False, **widths: int) -> Linear:
        """One fused matmul for the named modules, with their outputs side by side."""
        weights = [self.weight(module, width, depth, biases=width * biased) for module, width in widths.items()]
        return self.backend.linear(*weights)

    def row_parallel(self, weight: WeightSpec, features: range) -> Linear:
        """A matmul whose input features are split over the ranks, then an all-reduce. Residual and bias count once."""
        bias = None if self.layout.tp_rank else weight.bias
        return self.summed(self.backend.linear(replace(weight.columns(features), bias=bias)))

    def summed(self, partial: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Adds up the ranks' results of a function. Its last argument is the residual or None, and counts once."""
        if self.layout.tp == 1:
            return partial
        is_first = self.layout.tp_rank == 0
        all_reduce = self.backend.all_reduce(self.comm)
        return lambda *inputs: all_reduce(partial(*inputs[:-1], inputs[-1] if is_first else None))

    def vocab_shard(self, table: WeightSpec) -> WeightSpec:
        return table.rows(self.layout.features(table.shape[0]))

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]:
        """A vocabulary-parallel embedding: each rank looks up the tokens in its shard, and the results are summed."""
        own, look_up = self.layout.features(table.shape[0]), self.backend.embedding(self.vocab_shard(table))

        def embed(token_ids: Indices) -> Tensor:
            is_own = (own.start <= token_ids) & (token_ids < own.stop)
            x = look_up(np.where(is_own, token_ids - own.start, 0))
            x[np.flatnonzero(~is_own)] = 0
            return self.comm.sum(x)

        return embed if self.layout.tp > 1 else look_up

    def kv_scope(self, config: Any) -> "WeightScope":
        """The scope of the key and value projections. In grouped-query attention they are small, and many heads rely
        on each, so their bits buy the most accuracy."""
        return self.as_sensitive() if config.num_key_value_heads < config.num_attention_heads else self

    def kv_state(self, heads: HeadRanges, head_dim: int, window: int | None = None) -> LayerCacheSpec:
        state = LayerCacheSpec.attention(self.prefix, len(heads.keys), head_dim, heads.keys.start, self.kv_dtype)
        return state._replace(window=window)

    def rms_norm(self, module: str, size: int, eps: float, *views: WeightTransform) -> Map:
        return self.backend.rms_norm(self.weight(module, size).viewed(*views), eps)

    def layer_norm(self, module: str, size: int, eps: float) -> Map:
        return self.backend.layer_norm(self.weight(module, size, biases=size), eps)
