"""Tries an ISA's kernels against the baseline's at start-up. Hypervisors and emulators do not all keep their word."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from common.settings import CpuIsa
from model_engine.backends.cpu.backend import attention_layer
from model_engine.backends.cpu.isa import allow_amx, multiplies
from model_engine.backends.cpu.packed_file import Packed
from model_engine.backends.cpu.packing import Panels
from model_engine.backends.cpu.products import Piece, Product
from model_engine.backends.cpu.program import Program
from model_engine.backends.cpu.stores import KvStore
from model_engine.backends.cpu.team import Team
from model_engine.backends.interface import Layer
from model_engine.batch import Batch
from model_engine.cache.state import StateSpec
from model_engine.weights import Precision, Weight, Weights
from model_engine.weights.quantization import GROUP, Groups, quantize

_ROWS, _HEAD_DIM, _PAGE_SIZE = 40, 32, 16
_WIDTH = 3 * _HEAD_DIM
_TOLERANCE = 0.05  # of the largest result. Rounding gives a tenth of that.


class _RandomWeights:
    def read(self, weight: Weight) -> NDArray[Any]:
        return np.random.default_rng(0).normal(size=weight.shape)

    def read_groups(self, weight: Weight, precision: Precision) -> Groups:
        return quantize(self.read(weight), precision.bits, GROUP)


def problem_with(isa: CpuIsa, team: Team) -> str | None:
    if isa is CpuIsa.AMX and not allow_amx():
        return "the operating system does not allow it (Linux does from 5.16 on)"
    state, x = StateSpec.attention("check", 1, _HEAD_DIM), np.random.default_rng(1).normal(size=(_ROWS, _WIDTH))
    batch = Batch.whole(_ROWS, _PAGE_SIZE, {state: KvStore(state, -(-_ROWS // _PAGE_SIZE), _PAGE_SIZE)})
    layers = {
        f"{each} product": (_product(isa, each), _product(CpuIsa.BASELINE, each))
        for each in Precision
        if multiplies(isa, each) and not each.is_k_quant
    }
    if multiplies(isa, Precision.BFLOAT16):
        layers["attention"] = (
            attention_layer(isa, state, 1, _PAGE_SIZE),
            attention_layer(CpuIsa.BASELINE, state, 1, _PAGE_SIZE),
        )
    for name, pair in layers.items():
        result, expected = (Program([layer], team)(x.astype(np.float32), batch, lambda: None) for layer in pair)
        if not np.abs(result - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return f"its {name} gives wrong results"
    return None


def _product(isa: CpuIsa, precision: Precision) -> Layer:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    panels, packed = (
        Panels(((Weight("check", (_WIDTH, _WIDTH)),),), precision, GROUP, multiplies(isa, precision)),
        Packed(0),
    )
    packed.array = panels.pack(cast(Weights, _RandomWeights()))
    product = Product({Piece(panels): packed}, None, isa)
    return lambda x, _: product(x)
