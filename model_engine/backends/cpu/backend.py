"""Binds the kernels to the kernel interface. An operation computes nothing: it adds its instructions to a trace."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from common.host import free_memory_bytes
from model_engine.backends.cpu.code_cache import code_digest
from model_engine.backends.cpu.kernels import attention, matmul, rowwise, sampling, tile
from model_engine.backends.cpu.kernels.jit import Floats, Step
from model_engine.backends.cpu.packed_file import PackedFile
from model_engine.backends.cpu.packing import Panels, Scales
from model_engine.backends.cpu.program import Instruction, Program, Symbol, table_of
from model_engine.backends.cpu.stores import KvStore, SlotStore
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.backends.cpu.team import Team
from model_engine.backends.interface import Layer, Linear
from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec, Store
from model_engine.cores import Cores
from model_engine.sampler import Draw
from model_engine.weights import Precision, Weight, Weights

_ENCODINGS = {
    Precision.BFLOAT16: tile.BFLOAT16,
    Precision.FLOAT16: tile.FLOAT16,
    Precision.FLOAT32: tile.FLOAT32,
    Precision.INT8: tile.INT8,
    Precision.INT4: tile.INT4,
}


class CpuBackend:
    def __init__(self, weights: Weights, page_size: int, cores: Cores, cache_folder: Path) -> None:
        self.numerics = f"cpu/{INSTRUCTION_SET}/{weights.precision}/{code_digest()}"
        self._weights = weights
        self._file = PackedFile(weights, cache_folder)
        self._page_size = page_size
        self._team = Team(cores)

    @property
    def weight_bytes(self) -> int:
        return self._file.size_bytes

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def load_weights(self) -> None:
        self._file.load()

    def store(self, spec: StateSpec, count: int) -> Store:
        return KvStore(spec, count, self._page_size) if spec.kind == "pages" else SlotStore(spec, count)

    def chain(self, layers: Sequence[Layer]) -> Program:
        return Program(layers, self._team)

    def embedding(self, table: Weight) -> Callable[[Indices], Floats]:
        panels = self._panels((table,))
        packed = self._file.declare(panels)
        return lambda token_ids: panels.unpack_rows(packed.array, token_ids)

    def linear(self, *stacked: Weight) -> Linear:
        return self._product(self._panels(stacked))

    def swiglu(self, gate: Weight, up: Weight) -> Callable[[Symbol], Symbol]:
        return self._product(self._panels((gate,), (up,)))

    def rms_norm(self, scale: Weight, eps: float) -> Callable[[Symbol], Symbol]:
        self._weights.check(scale)
        packed = self._file.declare(Scales(scale))

        def normalize(x: Symbol) -> Symbol:
            out = x.trace.symbol(x.width)
            operands = rowwise.Norm(x.place, x.width, packed.array, float(eps), out.place)
            x.trace.add(rowwise.rms_norm, operands, units_per_row=1)
            return out

        return normalize

    def rope(self, table: Floats, heads: int) -> Layer:
        def rotate(x: Symbol, batch: Batch) -> Symbol:
            x.trace.add(rowwise.rope, rowwise.Rotation(x.place, x.width, heads, table.shape[2], table), units_per_row=1)
            return x

        return rotate

    def attention(self, state: StateSpec, heads: int) -> Layer:
        _, kv_heads, head_dim = state.shape
        shape = kv_heads, head_dim, self._page_size, heads // kv_heads

        def attend(qkv: Symbol, batch: Batch) -> Symbol:
            store, out = batch.stores[state], qkv.trace.symbol(heads * head_dim)
            assert isinstance(store, KvStore)
            operands = attention.Attention(qkv.place, qkv.width, store.keys, store.values, *shape, out.place)
            qkv.trace.add(attention.store_kv, operands, units=kv_heads)
            qkv.trace.add(attention.attend, operands, units_per_row=kv_heads)
            return out

        return attend

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int | None]:
        assert logits.strides[1] == logits.itemsize
        options = [draw.sampling for draw in draws]
        operands = sampling.Draws(
            logits,
            logits.shape[1],
            logits.strides[0] // logits.itemsize,
            np.array([0 if option.greedy else option.temperature for option in options], np.float32),
            np.array([option.top_k for option in options], np.int64),
            np.array([option.top_p for option in options], np.float32),
            np.array([option.min_p for option in options], np.float32),
            np.array([draw.key for draw in draws], np.uint64),
            np.empty(len(draws), np.int64),
        )
        instruction = Instruction(sampling.sample, operands, units_per_row=1)
        self._team.run(table_of([instruction]), Step(len(draws)), on_progress=lambda: None)
        return [None if token_id == sampling.NO_TOKEN else token_id for token_id in operands.out.tolist()]

    def _panels(self, *parts: tuple[Weight, ...]) -> Panels:
        return Panels(parts, self._weights.precision_of(*(weight for part in parts for weight in part)))

    def _product(self, panels: Panels) -> Linear:
        packed = self._file.declare(panels)

        def multiply(x: Symbol, residual: Symbol | None = None) -> Symbol:
            assert x.width == panels.depth
            if panels.precision.is_integer:
                x = _quantized(x, panels.padded_depth)
            out = residual or x.trace.symbol(panels.width)
            count, parts, panel_bytes = packed.array.shape
            weights = packed.array, _ENCODINGS[panels.precision], parts, panel_bytes
            operands = matmul.Product(x.place, x.width, *weights, out.place, out.width, residual is not None)
            x.trace.add(matmul.multiply, operands, units=count)
            return out

        return multiply


def _quantized(x: Symbol, codes: int) -> Symbol:
    out = x.trace.symbol(codes // 2 + 1)
    x.trace.add(rowwise.quantize, rowwise.Rounding(x.place, x.width, out.place, out.width), units_per_row=1)
    return out
