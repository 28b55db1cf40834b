"""Tries an ISA's kernels against the baseline's at start-up. Hypervisors and emulators do not all keep their word."""

import itertools
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from baton_common.settings import CpuIsa
from model_engine.backends.batch import Batch
from model_engine.backends.cpu.backend import attention_layer, panels_for
from model_engine.backends.cpu.isa import allow_amx, multiplies
from model_engine.backends.cpu.matmul_calls import Matmul, MatmulPart
from model_engine.backends.cpu.packed_file import PackedArray
from model_engine.backends.cpu.program import KernelProgram
from model_engine.backends.cpu.stores import KvStore
from model_engine.backends.cpu.thread_pool import ThreadPool
from model_engine.backends.interface import Layer
from model_engine.cache.state import StateSpec
from model_engine.weights import Precision, Weight, Weights
from model_engine.weights.quantization import BLOCK, GROUP, LONG_GROUP, KQuantBlocks, QuantizedGroups, quantize

_ROWS = 3, 40  # few and many can take different instructions
_HEADS, _HEAD_DIM, _PAGE_SIZE = 6, 32, 16
_MATRIX = Weight("check", (32, (_HEADS + 2) * _HEAD_DIM))
_GROUPS = {Precision.INT8: LONG_GROUP, Precision.INT4: GROUP}
_TOLERANCE = 0.05  # of the largest result. Rounding gives a fifth of that.


class _RandomWeights:
    def read(self, weight: Weight) -> NDArray[Any]:
        return np.random.default_rng(0).normal(size=weight.shape).astype(np.float32)

    def read_groups(self, weight: Weight, precision: Precision) -> QuantizedGroups:
        return quantize(self.read(weight), precision.bits, _GROUPS[precision])

    def read_blocks(self, weight: Weight) -> KQuantBlocks:
        codes = np.random.default_rng(0).integers(0, 16, (weight.shape[0], 1, BLOCK), np.uint8)
        return KQuantBlocks(codes, codes[..., :16].view(np.int8), np.ones((len(codes), 1, 1), np.float16))


def problem_with(isa: CpuIsa, team: ThreadPool) -> str | None:
    if isa is CpuIsa.AMX and not allow_amx():
        return "the operating system does not allow it (Linux does from 5.16 on)"
    state, pair = StateSpec.attention("check", 1, _HEAD_DIM), (isa, CpuIsa.BASELINE)
    layers = {f"{kind} product": [_product(each, kind) for each in pair] for kind in Precision if multiplies(isa, kind)}
    if multiplies(isa, Precision.BFLOAT16):
        layers["attention"] = [attention_layer(each, state, _HEADS, _PAGE_SIZE) for each in pair]
    for (name, both), rows in itertools.product(layers.items(), _ROWS):
        x = np.random.default_rng(1).normal(size=(rows, _MATRIX.shape[1])).astype(np.float32)
        batch = Batch.whole(rows, _PAGE_SIZE, {state: KvStore(state, -(-rows // _PAGE_SIZE), _PAGE_SIZE)})
        result, expected = (KernelProgram([layer], team)(x, batch, lambda: None) for layer in both)
        if not np.abs(result - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return f"its {name} gives wrong results"
    return None


def _product(isa: CpuIsa, precision: Precision) -> Layer:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    panels, packed = panels_for(isa, ((_MATRIX,),), precision, _GROUPS.get(precision, BLOCK)), PackedArray(0)
    packed.array = panels.pack(cast(Weights, _RandomWeights()))
    product = Matmul({MatmulPart(panels): packed}, None, isa)
    return lambda x, _: product(x)
