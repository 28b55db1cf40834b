"""The KV pool's memory on a torch device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_common.errors import SetupError, first_line
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore, PageCopier


def usable_device(name: str) -> torch.device:
    try:
        return torch.ones(1, device=name).device  # runs a kernel, which a GPU may have no code for
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(f"Cannot use --device {name}: {first_line(error)}.") from error


class TorchLayerCacheStore:
    """One state's memory on a torch device. Copies to and from CUDA go through pinned memory, which torch caches."""

    def __init__(
        self, spec: LayerCacheSpec, cells: int, device: torch.device, lock: AbstractContextManager[Any]
    ) -> None:
        self._device_lock = lock
        self.tensor = torch.empty((cells, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)

    def read(self, cells: Indices) -> NDArray[Any]:
        with self._device_lock:
            return self._staging(len(cells)).copy_(self.tensor[cells]).numpy()

    def write(self, cells: Indices, values: NDArray[Any]) -> None:
        staging = self._staging(len(cells))
        np.copyto(staging.numpy(), values)
        with self._device_lock:
            self.tensor[cells] = staging.to(self.tensor.device, non_blocking=self.tensor.is_cuda)

    def copy(self, sources: Indices, targets: Indices) -> None:
        with self._device_lock:
            self.tensor[targets] = self.tensor[sources]

    def read_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        with self._device_lock:
            both = self.tensor[:, :, heads][torch.from_numpy(cells)]  # [tiles, positions, 2, heads, head_dim]
            torch.from_numpy(keys).copy_(both[:, :, 0].permute(0, 2, 3, 1))
            torch.from_numpy(values).copy_(both[:, :, 1].permute(0, 2, 1, 3))

    def write_tiles(self, cells: Indices, heads: slice, keys: NDArray[Any], values: NDArray[Any]) -> None:
        with self._device_lock:
            for index, (tiles, order) in enumerate([(keys, (0, 3, 1, 2)), (values, (0, 2, 1, 3))]):
                moved = torch.tensor(tiles, device=self.tensor.device)
                self.tensor[:, index, heads][torch.from_numpy(cells)] = moved.permute(order)

    @classmethod
    def page_copier(cls, parts: Sequence[tuple[Self, slice]]) -> PageCopier | None:
        return None

    def _staging(self, cells: int) -> Tensor:
        return torch.empty((cells, *self.tensor.shape[1:]), dtype=self.tensor.dtype, pin_memory=self.tensor.is_cuda)


def tensor_of(store: LayerCacheStore) -> Tensor:
    assert isinstance(store, TorchLayerCacheStore)
    return store.tensor
