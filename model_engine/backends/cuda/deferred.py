"""Fuses operations, by putting some off until it is known what uses their result.

A norm or an activation then writes the very type that the next matmul takes. A norm joins the sum that follows it, and
the norm of that sum. QK-norm and RoPE join attention's write of the KV. So model files stay as they are, and a dense
layer takes at most ten launches. No operation changes a tensor that a deferred one may still read.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import torch
from torch import Tensor

from model_engine.backends.cuda.kernels import heads, rowwise
from model_engine.backends.cuda.kernels.heads import HeadNorm, Rope
from model_engine.backends.cuda.kernels.rowwise import Norm


class Deferred:
    def __init__(self, compute: Callable[[torch.dtype], Tensor]) -> None:
        self._compute = compute
        self.results: dict[torch.dtype, Tensor] = {}

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self.results:
            self.results[dtype] = self._compute(dtype)
        return self.results[dtype]


class Normed(Deferred):
    def __init__(self, x: "Value", norm: Norm) -> None:
        super().__init__(partial(_normalize, x, norm))
        self.x, self.norm = x, norm


class NormedSum(Deferred):
    """`residual + norm(x)`"""

    def __init__(self, normed: Normed, residual: Tensor) -> None:
        self.add = add = partial(rowwise.add_normalized, computed(normed.x), normed.norm, residual)
        super().__init__(lambda dtype: add(None, dtype)[0].to(dtype))


@dataclass(frozen=True)
class ChangedHeads:
    """Norms of neighbouring runs of heads, and then RoPE. Like these, computing it changes `x` in place."""

    x: Tensor
    head_dim: int
    norms: tuple[HeadNorm, ...] = ()
    rope: Rope | None = None

    @classmethod
    def of(cls, x: "Value", head_dim: int) -> "ChangedHeads":
        return x if isinstance(x, ChangedHeads) and x.head_dim == head_dim else cls(computed(x), head_dim)

    def with_norm(self, norm: HeadNorm) -> "ChangedHeads":
        if self.rope or (
            self.norms and (self.norms[-1].heads.stop, self.norms[-1].eps) != (norm.heads.start, norm.eps)
        ):
            return ChangedHeads(computed(self), self.head_dim, (norm,))
        return replace(self, norms=(*self.norms, norm))

    def with_rope(self, rope: Rope) -> "ChangedHeads":
        return ChangedHeads(computed(self), self.head_dim, (), rope) if self.rope else replace(self, rope=rope)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self._in_place.to(dtype)

    @cached_property
    def _in_place(self) -> Tensor:
        return heads.change_heads(self.x, self.head_dim, self.norms, self.rope)


Value: TypeAlias = Tensor | Deferred | ChangedHeads


def computed(x: Value, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(dtype)


def _normalize(x: Value, norm: Norm, dtype: torch.dtype) -> Tensor:
    if isinstance(x, NormedSum) and not x.results:
        x.results[torch.float32], normed = x.add(norm, dtype)
        return normed
    return rowwise.normalize(computed(x), norm, dtype)
