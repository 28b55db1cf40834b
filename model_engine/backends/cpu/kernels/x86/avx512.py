"""Single instructions of AVX-512, as inline assembly, since llvmlite has no bfloat16 type.

A vector of sixteen floats also stands for any other 64 bytes, such as sixteen pairs of bfloat16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from model_engine.backends.cpu.kernels.jit import Emitter, Vector, intrinsic, routine
from model_engine.backends.cpu.kernels.vectors import accumulate, assemble, fma, if_above, splat


def _on_two_vectors(template: str) -> Callable[..., Vector]:
    def define(_: Any, a: Any, b: Any) -> Emitter:
        return a(a, b), lambda _, builder, __, args: assemble(builder, template, "=v,v,v", args)

    return intrinsic(define)


to_bfloat16 = _on_two_vectors("vcvtne2ps2bf16 $1, $2, $0")  # rounds two vectors of floats into one of bfloat16
_scaled_by_power = _on_two_vectors("vscalefps $2, $1, $0")  # `a * 2 ** floor(b)`
_fraction = _on_two_vectors("vreduceps $$9, $1, $0")  # `a - floor(a)`

_EXP2_SERIES = (0.07706834, 0.22764358, 0.6951171, 1.0)  # `2 ** x` between 0 and 1, highest power first
_SMALLEST_POWER = -90.0  # smaller results are zero, since subnormal ones are slow


@intrinsic
def dot_pairs(_: Any, sums: Any, a: Any, b: Any) -> Emitter:
    """`sums + a[0] * b[0] + a[1] * b[1]` in each lane, where a lane of `a` or `b` is a pair of bfloat16."""
    return a(sums, a, b), lambda _, builder, __, args: accumulate(builder, "vdpbf16ps", *args)


@routine
def rough_exp2(x: Vector) -> Vector:
    """`2 ** x` to within 1e-4, which is enough for results that become bfloat16."""
    x = if_above(splat(_SMALLEST_POWER), x, splat(-np.inf), x)
    fraction, series = _fraction(x, x), splat(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, fraction, splat(coefficient))
    return _scaled_by_power(series, x)
