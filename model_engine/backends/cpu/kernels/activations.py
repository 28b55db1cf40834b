"""Activation functions."""

import math
from typing import NamedTuple

from model_engine.backends.cpu.kernels.jit import Pointer, Vector, kernel, routine
from model_engine.backends.cpu.kernels.vectors import LANES, advance, exp, fma, if_above, load, splat, store
from model_engine.backends.cpu.kernels.workspace import row_of
from model_engine.backends.interface import ActivationKind

_SIGMOID, _SILU, _GELU, _GELU_TANH, _RELU, _RELU_SQUARED, _SOFT_CAP, _CLAMPED_SWIGLU = (
    kind.value for kind in ActivationKind
)
# erfc to within 1.5e-7 (Abramowitz and Stegun, 7.1.26), highest power first.
_ERFC_STEP, _ERFC_SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@routine
def _times_sigmoid(factor: Vector, x: Vector) -> Vector:
    return factor / (splat(1) + exp(splat(0) - x))


@routine
def silu(x: Vector) -> Vector:
    return _times_sigmoid(x, x)


@routine
def _gelu(x: Vector) -> Vector:
    z = if_above(x, splat(0), x, splat(0) - x) * splat(math.sqrt(0.5))
    t, series = splat(1) / fma(z, splat(_ERFC_STEP), splat(1)), splat(0)
    for coefficient in _ERFC_SERIES:
        series = fma(series, t, splat(coefficient))
    tail = splat(0.5) * series * exp(splat(0) - z * z)
    return x * if_above(x, splat(0), splat(1) - tail, tail)


@routine
def sigmoid(x: Vector) -> Vector:
    return _times_sigmoid(splat(1), x)


@routine
def soft_cap(x: Vector, limit: float) -> Vector:
    return _times_sigmoid(splat(2 * limit), x * splat(2 / limit)) - splat(limit)


@routine
def _activation(kind: int, limit: float, x: Vector, times: Vector) -> Vector:
    if kind == _SIGMOID:
        return sigmoid(x) * times
    if kind == _SILU:
        return silu(x) * times
    if kind == _GELU:
        return _gelu(x) * times
    if kind == _GELU_TANH:
        return _times_sigmoid(x, x * fma(x * x, splat(0.044715 * _TANH_SLOPE), splat(_TANH_SLOPE))) * times
    if kind == _SOFT_CAP:
        return soft_cap(x, limit) * times
    if kind == _CLAMPED_SWIGLU:
        high, low = splat(limit), splat(-limit)
        x, times = if_above(x, high, high, x), if_above(times, high, high, if_above(low, times, low, times))
        return _times_sigmoid(x, x * splat(1.702)) * (times + splat(1))
    x = if_above(splat(0), x, splat(0), x)
    return (x if kind == _RELU else x * x) * times


class ActivationArgs(NamedTuple):
    x: int
    width: int
    kind: int
    limit: float
    times: int  # a tensor that the result is multiplied by
    has_times: int


@kernel(ActivationArgs)
def activate(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """Computes in place. A unit of work is a row."""
    op, step = operands[0], steps[0]
    for row in range(first, end):
        x, times = row_of(step, op.x, op.width, row), row_of(step, op.times, op.width, row)
        for at in range(0, op.width, LANES):
            factor = load(advance(times, at), op.width - at, 0) if op.has_times else splat(1)
            store(advance(x, at), LANES, _activation(op.kind, op.limit, load(advance(x, at), op.width - at, 0), factor))
