"""Norms and activations."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from model_engine.backends.cuda.kernels.jit import await_inputs, block_for, ceil_div, jit, launch, new_rows, store
from model_engine.backends.interface import ActivationKind

_STRIP = 1024
_SIGMOID, _SILU, _GELU, _GELU_TANH, _RELU, _RELU_SQUARED, _SOFT_CAP, _CLAMPED_SWIGLU = (
    tl.constexpr(kind.value) for kind in ActivationKind
)


class Norm(NamedTuple):
    scale: Tensor
    bias: Tensor | None  # a layer norm has one, and an RMS norm none
    eps: float


class KernelActivation(NamedTuple):
    kind: tl.constexpr
    limit: float

    @classmethod
    def of(cls, kind: ActivationKind, limit: float = 0.0) -> "KernelActivation":
        return cls(tl.constexpr(kind.value), float(limit))


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    _normalize(x, norm, out := new_rows(x, x.shape[1], dtype), None, None, None)
    return out


def add_normalized(x: Tensor, norm: Norm, residual: Tensor, then: Norm | None, dtype: torch.dtype) -> list[Tensor]:
    """`residual + norm(x)`, and with `then` also that sum's norm, in `dtype`."""
    total, normed = new_rows(x, x.shape[1]), new_rows(x, x.shape[1], dtype) if then else None
    _normalize(x, norm, total, residual, then, normed)
    return [total] if normed is None else [total, normed]


def _normalize(x: Tensor, *arguments: Norm | Tensor | None) -> None:
    block = block_for(x.shape[1])
    launch(normalize_rows, (len(x),), x, *arguments, x.shape[1], block, num_warps=min(16, max(1, block // 512)))


def activate(x: Tensor, times: Tensor | None, activation: KernelActivation, dtype: torch.dtype) -> Tensor:
    out, width = new_rows(x, x.shape[1], dtype), x.shape[1]
    launch(activate_strips, (len(x), ceil_div(width, _STRIP)), x, times, out, activation, width, _STRIP)
    return out


@jit
def _normalized(values: tl.tensor, features: tl.tensor, width: int, norm: Norm) -> tl.tensor:
    live = features < width
    if norm.bias is not None:
        values = tl.where(live, values - tl.sum(values, 0) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + norm.eps) * tl.load(norm.scale + features, live, other=0.0)
    if norm.bias is not None:
        values += tl.load(norm.bias + features, live, other=0.0)
    return values


@jit
def normalize_rows(
    x: tl.tensor,
    norm: Norm,
    out: tl.tensor,
    residual: tl.tensor | None,
    then: Norm | None,
    then_out: tl.tensor,
    width: int,
    block: tl.constexpr,
) -> None:
    features = tl.arange(0, block)
    at, live = tl.program_id(0).to(tl.int64) * width + features, features < width
    await_inputs()
    values = _normalized(tl.load(x + at, live, other=0.0), features, width, norm)
    if residual is not None:
        values += tl.load(residual + at, live, other=0.0)
    store(out + at, values, live)
    if then_out is not None:
        store(then_out + at, _normalized(values, features, width, then), live)


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@jit
def soft_capped(x: tl.tensor, limit: float) -> tl.tensor:
    return limit * (2 * sigmoid(2 * x / limit) - 1)


@jit
def activated(x: tl.tensor, times: tl.tensor, activation: KernelActivation) -> tl.tensor:
    """Unlike `tl.maximum`, a comparison lets a NaN through."""
    kind: tl.constexpr = activation.kind
    limit = activation.limit
    if kind == _SIGMOID:
        x = sigmoid(x)
    elif kind == _SILU:
        x *= sigmoid(x)
    elif kind == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif kind == _GELU_TANH:
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif kind == _SOFT_CAP:
        x = soft_capped(x, limit)
    elif kind == _CLAMPED_SWIGLU:
        x = tl.where(x > limit, limit, x)
        x, times = x * sigmoid(1.702 * x), tl.where(times > limit, limit, tl.where(times < -limit, -limit, times)) + 1
    else:
        x = tl.where(x < 0, 0.0, x * x if kind == _RELU_SQUARED else x)
    return x * times


@jit
def activate_strips(
    x: tl.tensor, times: tl.tensor | None, out: tl.tensor, activation: KernelActivation, width: int, strip: tl.constexpr
) -> None:
    features = tl.program_id(1) * strip + tl.arange(0, strip)
    at, live = tl.program_id(0).to(tl.int64) * width + features, features < width
    await_inputs()
    factors = 1.0 if times is None else tl.load(times + at, live, other=0.0)
    store(out + at, activated(tl.load(x + at, live, other=0.0), factors, activation), live)
