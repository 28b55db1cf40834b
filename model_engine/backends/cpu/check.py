"""Checks an ISA's kernels against the baseline's at start-up, since some hypervisors and emulators get them wrong."""

import itertools
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from baton_common.settings import CpuIsa, KvCacheDtype
from model_engine.backends.batch import Batch
from model_engine.backends.cpu.attention_calls import attention_layer
from model_engine.backends.cpu.isa import request_amx, speeds_up, uses_bfloat16
from model_engine.backends.cpu.matmul_calls import CpuLinear, KernelCallWeights
from model_engine.backends.cpu.packed_file import PackedFileEntry
from model_engine.backends.cpu.packing import packed_matrix
from model_engine.backends.cpu.program import TracedLayerStack
from model_engine.backends.cpu.stores import CpuPagedKvStore
from model_engine.backends.cpu.thread_pool import KernelThreadPool
from model_engine.backends.interface import AttentionOptions, Layer
from model_engine.cache.state import LayerCacheSpec
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import BLOCK, KQuantBlocks, QuantizedGroups

_ROWS = 2, 40  # small and large batches can take different instructions
_HEADS, _HEAD_DIM, _PAGE_SIZE = 6, 32, 16
_MATRIX = WeightSpec("check", (32, (_HEADS + 2) * _HEAD_DIM))
_TOLERANCE = 0.05  # relative to the largest result; rounding errors reach a fifth of this


class _RandomWeights:
    def read(self, weight: WeightSpec) -> NDArray[Any]:
        return np.random.default_rng(0).normal(size=weight.shape).astype(np.float32)

    def read_groups(self, weight: WeightSpec, precision: WeightPrecision) -> QuantizedGroups:
        shape = weight.shape[0], weight.shape[1] // precision.group, precision.group
        codes = np.random.default_rng(0).choice(np.array(precision.levels or range(-128, 128), np.int8), shape)
        return QuantizedGroups(codes, np.ones(shape[:2], np.float16))

    def read_blocks(self, weight: WeightSpec) -> KQuantBlocks:
        codes = np.random.default_rng(0).integers(0, 16, (weight.shape[0], 1, BLOCK), np.uint8)
        return KQuantBlocks(codes, codes[..., :16].view(np.int8), np.ones((len(codes), 1, 1), np.float16))


def check_isa(isa: CpuIsa, threads: KernelThreadPool) -> str | None:
    """Returns why the ISA cannot be used, or None if it can."""
    if isa is CpuIsa.AMX and not request_amx():
        return "the operating system does not allow it (Linux does from 5.16 on)"
    pair = isa, CpuIsa.BASELINE
    kv = [LayerCacheSpec.attention("check", 1, _HEAD_DIM, 0, each) for each in KvCacheDtype]
    precisions = [precision for precision in WeightPrecision if speeds_up(isa, precision)]
    layers = {f"{precision} matmul": [_matmul_layer(each, precision) for each in pair] for precision in precisions}
    for state in kv if uses_bfloat16(isa, WeightPrecision.BFLOAT16) else []:
        shape = state, _HEADS, _PAGE_SIZE, AttentionOptions(bidirectional=True)
        layers[f"attention over {state.dtype}"] = [attention_layer(each, *shape) for each in pair]
    for (name, both), rows in itertools.product(layers.items(), _ROWS):
        x = np.random.default_rng(1).normal(size=(rows, _MATRIX.shape[1])).astype(np.float32)
        stores = {state: CpuPagedKvStore(state, -(-rows // _PAGE_SIZE), _PAGE_SIZE) for state in kv}
        batch = Batch.for_encoder(rows, _PAGE_SIZE, stores)
        result, expected = (TracedLayerStack([layer], threads)(x, batch, lambda: None) for layer in both)
        if not np.abs(result - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return f"its {name} gives wrong results"
    return None


def _matmul_layer(isa: CpuIsa, precision: WeightPrecision) -> Layer:
    import ml_dtypes  # noqa: F401 (it adds bfloat16 to NumPy)

    matrix, packed = packed_matrix(isa, ((_MATRIX,),), precision), PackedFileEntry(0)
    packed.array = matrix.pack(cast(WeightLoader, _RandomWeights()))
    matmul = CpuLinear({KernelCallWeights(matrix): packed}, None, isa)
    return lambda x, _: matmul(x)
