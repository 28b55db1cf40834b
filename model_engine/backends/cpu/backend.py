"""Binds the kernels to the kernel interface."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numba
import numpy as np

from common.host import free_memory_bytes
from common.settings import Dtype
from model_engine.backends.cpu.code_cache import code_digest
from model_engine.backends.cpu.kernels import attention, matmul, rowwise, sampling, tile
from model_engine.backends.cpu.kernels.jit import Floats
from model_engine.backends.cpu.packing import PackedFile, Panels, Scales, unpack_rows
from model_engine.backends.cpu.stores import KvStore, SlotStore
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.backends.interface import Linear, Rope
from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec, Store
from model_engine.sampler import Draw
from model_engine.weights import Weight, Weights

_ENCODINGS = {Dtype.BFLOAT16: tile.BFLOAT16, Dtype.FLOAT16: tile.FLOAT16, Dtype.FLOAT32: tile.FLOAT32}


class CpuBackend:
    """Use it on the thread that made it: Numba keeps its thread count for each caller."""

    def __init__(self, weights: Weights, page_size: int, threads: int, cache_folder: Path) -> None:
        self.numerics = f"cpu/{INSTRUCTION_SET}/{weights.dtype}/{code_digest()}"
        self._dtype = weights.dtype
        self._file = PackedFile(weights, cache_folder)
        self._page_size = page_size
        self._threads = threads
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))

    @property
    def weight_bytes(self) -> int:
        return self._file.size_bytes

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def load_weights(self) -> None:
        self._file.load()

    def store(self, spec: StateSpec, count: int) -> Store:
        return KvStore(spec, count, self._page_size) if spec.kind == "pages" else SlotStore(spec, count)

    def embedding(self, table: Weight) -> Callable[[Indices], Floats]:
        packed = self._file.declare(Panels(((table,),)))
        return lambda token_ids: unpack_rows(packed.array, self._dtype, token_ids)

    def linear(self, *stacked: Weight) -> Linear:
        return self._product(Panels((stacked,)))

    def swiglu(self, gate: Weight, up: Weight) -> Callable[[Floats], Floats]:
        return self._product(Panels(((gate,), (up,))))

    def rms_norm(self, scale: Weight, eps: float) -> Callable[[Floats], Floats]:
        packed = self._file.declare(Scales(scale))

        def normalize(x: Floats) -> Floats:
            out = np.empty_like(x)
            rowwise.rms_norm(x, packed.array, eps, out)
            return out

        return normalize

    def rope(self, table: Floats, heads: int) -> Rope:
        def rotate(x: Floats, batch: Batch) -> Floats:
            rowwise.rope(x, batch.positions, table, heads)
            return x

        return rotate

    def attention(self, state: StateSpec, heads: int) -> Callable[[Floats, Batch], Floats]:
        width = heads * state.shape[2]

        def attend(qkv: Floats, batch: Batch) -> Floats:
            store = batch.stores[state]
            assert isinstance(store, KvStore)
            out = np.empty((len(qkv), width), np.float32)
            attention.store_kv(qkv, batch.cells, store.keys, store.values)
            attention.attend(
                qkv, batch.positions, batch.row_bounds, batch.block_tables, store.keys, store.values, out, self._threads
            )
            return out

        return attend

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int | None]:
        options = [draw.sampling for draw in draws]
        token_ids = np.empty(len(draws), np.int64)
        sampling.sample(
            logits,
            np.array([0 if option.greedy else option.temperature for option in options], np.float32),
            np.array([option.top_k for option in options], np.int64),
            np.array([option.top_p for option in options], np.float32),
            np.array([option.min_p for option in options], np.float32),
            np.array([draw.key for draw in draws], np.uint64),
            token_ids,
        )
        return [None if token_id == sampling.NO_TOKEN else token_id for token_id in token_ids.tolist()]

    def _product(self, panels: Panels) -> Linear:
        packed, width, encoding = self._file.declare(panels), panels.width, _ENCODINGS[self._dtype]

        def multiply(x: Floats, residual: Floats | None = None) -> Floats:
            out = np.empty((len(x), width), np.float32) if residual is None else residual
            matmul.matmul(x, packed.array, encoding, out, residual is not None, self._threads)
            return out

        return multiply
