"""The KV pool of a GPU. A chunk of KV enters or leaves it in one kernel, on a stream of its own, beside the steps.

The pages that a transfer touches are never those of a running step, so neither stream waits for the other.
"""

import ctypes
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from model_engine.backends.cuda.driver import driver_of
from model_engine.backends.cuda.kernels import kv_copy
from model_engine.backends.cuda.shared_memory import SharedDeviceMemory
from model_engine.backends.cuda.transfers import upload, use_device, wait_for_stream
from model_engine.backends.reference.store import tensor_of
from model_engine.cache.device_buffers import KvBuffer
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import LayerCacheSpec, LayerCacheStore, PagesAndSlot
from model_engine.execution.pool_sizing import WORKSPACE_BYTES

_OPEN_BUFFERS = 4  # of other nodes, which stay mapped for their next transfers


@dataclass(frozen=True)
class GpuBuffer:
    """A `DeviceBuffer`."""

    tensor: Tensor
    device: torch.device  # the one that works on it
    shared: SharedDeviceMemory | None = None

    @property
    def name(self) -> str | None:
        return self.shared.name if self.shared else None

    @property
    def location(self) -> tuple[int, int]:
        return self.tensor.data_ptr(), self.device.index

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, tensor=self.tensor[part])

    def checksum(self) -> bytes:
        with _copying(self.device):
            return kv_copy.checksum(self.tensor, self.device).cpu().numpy().tobytes()

    def to_host(self) -> memoryview:
        """torch would copy a peer's buffer through the peer's GPU."""
        if self.device.type != "cuda":
            return self.tensor.numpy().data
        with _copying(self.device):
            return driver_of(self.device).download(self.tensor, torch.cuda.current_stream().cuda_stream)

    def fill(self, data: memoryview) -> None:
        with _copying(self.device):
            self.tensor.copy_(_host_tensor(data))


class GpuBuffers:
    """The `DeviceBuffers` of one GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.open = lru_cache(_OPEN_BUFFERS)(self._open)

    def create(self, size_bytes: int, *, is_shared: bool) -> GpuBuffer | None:
        """It takes none of the memory that a step may yet need."""
        use_device(self._device)
        if self._device.type == "cuda" and torch.cuda.mem_get_info(self._device)[0] < size_bytes + WORKSPACE_BYTES:
            return None
        if not is_shared:
            with suppress(torch.OutOfMemoryError), _copying(self._device):
                return GpuBuffer(torch.empty(size_bytes, dtype=torch.uint8, device=self._device), self._device)
        elif memory := SharedDeviceMemory.create(secrets.token_hex(16), size_bytes, self._device):
            memory.offer()
            return GpuBuffer(memory.tensor, self._device, memory)
        return None

    def pin(self, memory: memoryview) -> Callable[[], None]:
        if self._device.type == "cuda":
            with suppress(OSError):  # copies are then merely slower
                return driver_of(self._device).pin(memory)
        return lambda: None

    def _open(self, name: str, size_bytes: int) -> GpuBuffer | None:
        memory = SharedDeviceMemory.open(name, size_bytes, self._device)
        return GpuBuffer(memory.tensor, self._device) if memory else None


class GpuKvStorage(KvStorage):
    def __init__(self, stores: Mapping[LayerCacheSpec, LayerCacheStore], page_size: int, device: torch.device) -> None:
        super().__init__(stores, page_size)
        self.device_buffers = GpuBuffers(device)
        self._device = device
        self._layers = lru_cache(64)(self._new_layers)

    def read_positions(
        self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, positions: range, into: KvBuffer
    ) -> None:
        with _copying(self._device):
            (cells,) = upload(self._device, self._tiles(state[0], table, positions))
            chunk = into.tensor if isinstance(into, GpuBuffer) else cells.new_empty(len(into), dtype=torch.uint8)
            self._layers(tuple(state)).copy(cells, chunk, to_pool=False)
            if isinstance(into, memoryview):
                _host_tensor(into).copy_(chunk, non_blocking=True)

    def write_positions(
        self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, positions: range, data: KvBuffer
    ) -> None:
        with _copying(self._device):
            (cells,) = upload(self._device, self._tiles(state[0], table, positions))
            if isinstance(data, memoryview):
                chunk = _host_tensor(data).to(self._device, non_blocking=True)
            else:
                chunk = cast(GpuBuffer, data).tensor
            self._layers(tuple(state)).copy(cells, chunk, to_pool=True)

    def write_slot(self, state: Sequence[LayerCacheSpec], table: PagesAndSlot, data: KvBuffer) -> None:
        with _copying(self._device):
            super().write_slot(state, table, data)

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        """It runs among the steps. It is waited for, since a transfer may be the next to use those pages."""
        super().copy(source, target, positions)
        wait_for_stream(self._device)

    def _new_layers(self, state: tuple[LayerCacheSpec, ...]) -> kv_copy.KvLayers:
        places = map(self._place_of, state)
        return kv_copy.KvLayers([tensor_of(store)[:, :, heads] for store, heads in places])


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]


@contextmanager
def _copying(device: torch.device) -> Iterator[None]:
    use_device(device)
    with torch.cuda.stream(_copy_stream(device)):
        yield
        wait_for_stream(device)


def _host_tensor(memory: memoryview) -> Tensor:
    """torch warns of memory that is read-only, as a sender's ring buffer is, unless it is given just the address."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    return torch.frombuffer((ctypes.c_uint8 * len(memory)).from_address(address), dtype=torch.uint8)
