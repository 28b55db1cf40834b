"""The kernel interface in plain torch and float32: slow, short, and the oracle for the other back ends.

torch picks its order of summation by shape, so results here depend on the batch in their last bits.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from common.errors import SetupError, first_line
from common.host import free_memory_bytes
from model_engine import sampler
from model_engine.backends.interface import Chain, Layer, Linear
from model_engine.batch import Batch
from model_engine.cache.state import Indices, StateSpec
from model_engine.cores import Cores
from model_engine.weights import Precision, Weight, Weights


class TensorStore:
    def __init__(self, spec: StateSpec, cells: int, device: torch.device) -> None:
        self.tensor = torch.empty((cells, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)

    def read(self, cells: Indices) -> NDArray[Any]:
        return self.tensor[cells].cpu().numpy()

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        self.tensor[cells] = torch.tensor(values.copy(), device=self.tensor.device)


class ReferenceBackend:
    def __init__(self, weights: Weights, page_size: int, cores: Cores, device: str) -> None:
        try:
            self._device = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise SetupError(f"Cannot use --device {device}: {first_line(error)}.") from error
        self._cores = cores
        self.numerics = f"reference/{self._device.type}/{weights.precision}/torch-{torch.__version__}"
        self._weights = weights
        self._page_size = page_size
        self._declared: dict[Weight, Precision] = {}
        self._tensors: dict[Weight, Tensor] = {}

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(weight.size for weight in self._declared)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else free_memory_bytes()

    def load_weights(self) -> None:
        for weight, precision in self._declared.items():
            if precision.is_integer:
                values = self._weights.read_groups(weight, precision).values(weight.shape[1])
            else:
                values = self._weights.read(weight).astype(np.float32)
            self._tensors[weight] = torch.from_numpy(values).to(self._device)

    def store(self, spec: StateSpec, count: int) -> TensorStore:
        return TensorStore(spec, count * self._page_size if spec.kind == "pages" else count, self._device)

    def chain(self, layers: Sequence[Layer]) -> Chain:
        def run(x: Tensor, batch: Batch, on_progress: Callable[[], None]) -> Tensor:
            with self._cores.in_use():
                for layer in layers:
                    torch.set_num_threads(self._cores.claim())
                    x = layer(x, batch)
                    on_progress()
            return x

        return run

    def embedding(self, table: Weight) -> Callable[[Indices], Tensor]:
        self._declare(table)
        return lambda token_ids: self._tensors[table][token_ids]

    def linear(self, *stacked: Weight) -> Linear:
        self._declare(*stacked)

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = torch.cat([x @ self._tensors[weight].T for weight in stacked], dim=1)
            return product if residual is None else residual + product

        return apply

    def swiglu(self, gate: Weight, up: Weight) -> Callable[[Tensor], Tensor]:
        self._declare(gate, up)
        return lambda x: functional.silu(x @ self._tensors[gate].T) * (x @ self._tensors[up].T)

    def rms_norm(self, scale: Weight, eps: float) -> Callable[[Tensor], Tensor]:
        self._weights.check(scale)
        self._declared[scale] = Precision.FLOAT32
        return lambda x: functional.rms_norm(x, scale.shape, self._tensors[scale], eps)

    def rope(self, table: NDArray[np.float32], heads: int) -> Layer:
        angles = torch.from_numpy(table).to(self._device)
        half = table.shape[2]

        def rotate(x: Tensor, batch: Batch) -> Tensor:
            cos, sin = angles[batch.positions][:, None].unbind(2)  # [rows, 1, half]
            first, second = x[:, : heads * 2 * half].reshape(-1, heads, 2, half).unbind(2)
            x[:, : heads * 2 * half] = torch.cat([first * cos - second * sin, second * cos + first * sin], 2).flatten(1)
            return x

        return rotate

    def attention(self, state: StateSpec, heads: int) -> Layer:
        head_dim = state.shape[2]

        def attend(qkv: Tensor, batch: Batch) -> Tensor:
            store = batch.stores[state]
            assert isinstance(store, TensorStore)
            largest = torch.finfo(store.tensor.dtype).max
            queries = qkv[:, : heads * head_dim].reshape(-1, heads, head_dim)
            new = qkv[:, heads * head_dim :].reshape(-1, *state.shape)
            store.tensor[batch.cells] = new.clamp(-largest, largest).to(store.tensor.dtype)
            paged = store.tensor.view(-1, self._page_size, *state.shape)
            spans = zip(pairwise(batch.row_bounds), batch.block_tables, strict=True)
            return torch.cat([_attend(queries[a:b], batch.positions[a:b], paged[pages]) for (a, b), pages in spans])

        return attend

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().numpy()

    def sample(self, logits: NDArray[np.float32], draws: Sequence[sampler.Draw]) -> list[int | None]:
        return [sampler.sample(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def _declare(self, *matrices: Weight) -> None:
        self._declared |= dict.fromkeys(matrices, self._weights.precision_of(*matrices))


def _attend(queries: Tensor, positions: Indices, pages: Tensor) -> Tensor:
    """One sequence. Queries are `[rows, heads, head_dim]` and pages `[pages, page_size, 2, kv_heads, head_dim]`."""
    length = positions[-1] + 1
    keys, values = pages.flatten(0, 1)[:length].float().permute(1, 2, 0, 3)  # [kv_heads, length, head_dim]
    visible = torch.from_numpy(np.arange(length) <= positions[:, None]).to(queries.device)
    out = functional.scaled_dot_product_attention(queries.transpose(0, 1), keys, values, visible, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)
