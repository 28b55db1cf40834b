"""The backend's layers that have a matrix."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from model_engine.backends.cuda import check
from model_engine.backends.cuda.deferred import Deferred, Value, computed
from model_engine.backends.cuda.formats import MatrixFormat, MatrixPlanner, MatrixSpec, round_up
from model_engine.backends.cuda.kernels import experts as expert_kernels
from model_engine.backends.cuda.kernels.jit import new_rows
from model_engine.backends.cuda.kernels.matmul import Matrix, look_up, multiply
from model_engine.backends.cuda.kernels.rowwise import KernelActivation
from model_engine.backends.cuda.matrices import LazyMatrix, MatrixStore, UnpackedMatrix, private_matrix
from model_engine.backends.cuda.transfers import Download, upload, use_device
from model_engine.backends.interface import ActivationKind, ExpertShard, Linear, LowRankUpdate, Map, Mixture, Routing
from model_engine.cache.state import Indices
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import LONG_GROUP, ROTATED, hadamard_matrix


class MatrixLayers:
    def __init__(self, weights: WeightLoader, device: torch.device, cache_folder: Path) -> None:
        use_device(device)
        self._weights, self._device = weights, device
        has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        self._planner = MatrixPlanner(weights, has_bfloat16)
        self._matrices = MatrixStore(weights, device, cache_folder)
        self._vectors: dict[WeightSpec, Tensor | None] = {}
        self._adapter_bytes = 0
        self._checks: set[check.KernelCheck] = set()

    @property
    def weight_bytes(self) -> int:
        return self._matrices.size_bytes + self._adapter_bytes + 4 * sum(weight.size for weight in self._vectors)

    def load_weights(self) -> None:
        self._matrices.load()
        for weight in self._vectors:
            self._vectors[weight] = torch.tensor(self._weights.read(weight).astype(np.float32), device=self._device)

    def embedding(self, table: WeightSpec) -> Callable[[Indices], Tensor]:
        matrix = self._matrices.declare(self._planner.whole([table]))

        def embed(token_ids: Indices) -> Tensor:
            use_device(self._device)  # an encoder calls this on its own thread
            if not matrix.is_rotated:
                return look_up(matrix.get(), self._on_device(token_ids), matrix.depth)
            rotated = look_up(matrix.get(), self._on_device(token_ids), matrix.get().depth)
            return _rotated(rotated, rotated.shape[1])[:, : matrix.depth].contiguous()

        return embed

    def linear(self, *stacked: WeightSpec) -> Linear:
        matrices = list(map(self._declare, self._planner.split(stacked)))
        ends = list(accumulate(matrix.width for matrix in matrices))
        by_input_kind = {matrix.input_kind: matrix for matrix in matrices}

        def linear(x: Value, residual: Value | None = None) -> Tensor:
            inputs = {kind: _input_for(matrix, x) for kind, matrix in by_input_kind.items()}
            out = new_rows(inputs[matrices[0].input_kind], ends[-1])
            for matrix, end in zip(matrices, ends, strict=True):
                own = slice(None), slice(end - matrix.width, end)
                added = None if residual is None else computed(residual)[own]
                multiply(inputs[matrix.input_kind], matrix.get(), out[own], added)
            return out

        return linear

    def head_linear(self, heads: Sequence[WeightSpec]) -> Map:
        matrix = self._declare(self._planner.whole(heads))

        def linear(x: Value) -> Tensor:
            inputs = _input_for(matrix, x)
            return multiply(inputs, matrix.get(), new_rows(inputs, matrix.width), heads=len(heads))

        return linear

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
        matrix = self._declare(self._planner.whole([gate, up], is_gated=True), kind)

        def linear(inputs: Tensor, dtype: torch.dtype) -> Tensor:
            return multiply(
                inputs, matrix.get(), new_rows(inputs, matrix.width // 2, dtype), gate=KernelActivation.of(kind)
            )

        return lambda x: Deferred(partial(linear, _input_for(matrix, x)))

    def experts(self, shard: ExpertShard, routing: Routing) -> Mixture:
        gates_and_ups, downs = self._planner.of_experts(shard)
        own, gate = (
            range(shard.first, shard.first + len(shard.weights)),
            KernelActivation.of(shard.activation, shard.limit),
        )
        self._checks.add(check.ExpertsCheck.of(gates_and_ups, downs, shard, routing))
        first, second = map(self._declare, (gates_and_ups, downs))
        biases, scales = self._vector(routing.choice_biases), self._vector(routing.expert_scales)

        def mix(x: Value, logits: Value, residual: Value | None = None) -> Tensor:
            choices = expert_kernels.choose(computed(logits), routing, biases(), scales(), own)
            inner = expert_kernels.multiply_grouped(_input_for(first, x), first.get(), choices, second.dtype, gate)
            results = expert_kernels.multiply_grouped(_input_for(second, inner), second.get(), choices, torch.float32)
            return expert_kernels.add_up(results, choices, None if residual is None else computed(residual))

        return mix

    def low_rank(self, down: NDArray[np.float32], up: NDArray[np.float32], column: int) -> LowRankUpdate:
        """Every row is multiplied by all adapters, which are small, and keeps only its own one's share."""
        main = self._weights.main_precision
        form = MatrixFormat(WeightPrecision.BFLOAT16 if main.is_quantized else main, False, self._planner.has_bfloat16)
        downs = private_matrix(form, UnpackedMatrix(down.reshape(-1, down.shape[2])), self._device)
        ups = private_matrix(form, UnpackedMatrix(up.reshape(-1, up.shape[2]).T), self._device)
        owners = torch.arange(1, len(down) + 1, device=self._device).repeat_interleave(down.shape[1])
        self._adapter_bytes += downs.codes.nbytes + ups.codes.nbytes

        def update(x: Value, out: Tensor, batch: Any) -> Tensor:
            inputs, own = computed(x, downs.codes.dtype), out[:, column : column + ups.width]
            inner = multiply(inputs, downs, new_rows(inputs, downs.width, inputs.dtype))
            multiply(torch.where(batch.indices.adapters[:, None] == owners, inner, 0), ups, own, residual=own)
            return out

        return update

    def _declare(self, spec: MatrixSpec, gate: ActivationKind | None = None) -> LazyMatrix:
        self._checks.update(check.MatmulCheck.of(spec, gate))
        return self._matrices.declare(spec)

    def _vector(self, weight: WeightSpec | None) -> Callable[[], Any]:
        """Returns a function that gives it, once the weights are loaded."""
        if weight is None:
            return lambda: None
        self._weights.check(weight)
        self._vectors[weight] = None
        return partial(self._vectors.__getitem__, weight)

    def _on_device(self, token_ids: Sequence[int | None] | Indices | Tensor) -> Tensor:
        if isinstance(token_ids, Download):
            return token_ids.on_device
        return token_ids if isinstance(token_ids, Tensor) else upload(self._device, np.array(token_ids))[0]


def _input_for(matrix: LazyMatrix, x: Value) -> Tensor:
    inputs = computed(x, matrix.dtype)
    return _rotated(inputs, matrix.depth) if matrix.is_rotated else inputs


def _rotated(x: Tensor, depth: int) -> Tensor:
    """Pads each run of `depth` features to whole groups, and rotates it as `weights.quantization` describes."""
    runs = functional.pad(x.view(-1, depth), (0, round_up(depth, LONG_GROUP) - depth)) if depth % LONG_GROUP else x
    runs = runs.view(-1, ROTATED)
    return multiply(runs, _hadamard(x.dtype, x.device), torch.empty_like(runs)).view(len(x), -1)


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Matrix:
    form = MatrixFormat(WeightPrecision(str(dtype).removeprefix("torch.")))
    return private_matrix(form, UnpackedMatrix(hadamard_matrix()), device)
