"""The pool's memory on a torch device."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from model_engine.cache.state import Indices, StateSpec


class TensorStore:
    """What crosses to or from a CUDA device goes through pinned memory, which torch keeps for the next time."""

    def __init__(self, spec: StateSpec, cells: int, device: torch.device, turn: AbstractContextManager[Any]) -> None:
        self._turn = turn
        self.tensor = torch.empty((cells, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)

    def read(self, cells: Indices) -> NDArray[Any]:
        with self._turn:
            return self._staging(len(cells)).copy_(self.tensor[cells]).numpy()

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        staging = self._staging(len(cells))
        np.copyto(staging.numpy(), values)
        with self._turn:
            self.tensor[cells] = staging.to(self.tensor.device, non_blocking=self.tensor.is_cuda)

    def copy(self, sources: Indices, targets: Indices) -> None:
        with self._turn:
            self.tensor[targets] = self.tensor[sources]

    def _staging(self, cells: int) -> torch.Tensor:
        return torch.empty((cells, *self.tensor.shape[1:]), dtype=self.tensor.dtype, pin_memory=self.tensor.is_cuda)
