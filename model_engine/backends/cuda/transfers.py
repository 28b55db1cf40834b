"""Small copies between the host and the GPU, which do not make the host wait.

A copy from ordinary memory waits for all that the GPU has been given. So these go through pinned memory, which torch
caches, and reuses only once the copy is done.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_engine.backends.cuda.formats import round_up

T = TypeVar("T")

_ALIGNMENT_BYTES = 16  # Triton compiles a kernel again for each alignment of its pointers


def staged(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """The arrays' bytes, one after another in pinned memory."""
    *starts, size_bytes = _bounds(arrays)
    staging = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = staging.numpy()
    for start, array in zip(starts, arrays, strict=True):
        memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return staging


def views_of(memory: Tensor, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """Where `staged` puts each of those arrays."""
    parts = zip(_bounds(arrays), arrays, strict=False)
    return [memory[at : at + each.nbytes].view(getattr(torch, each.dtype.name)).view(each.shape) for at, each in parts]


def upload(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Sends them all in one copy."""
    return views_of(staged(arrays, device).to(device, non_blocking=True), arrays)


def _bounds(arrays: Sequence[NDArray[Any]]) -> list[int]:
    return [0, *accumulate(round_up(max(1, array.nbytes), _ALIGNMENT_BYTES) for array in arrays)]


class Download(Sequence[T], Generic[T]):
    """A result on its way to the host. The first read waits for it, and not for what was launched after it."""

    def __init__(self, on_device: Tensor, decode: Callable[[NDArray[Any]], list[T]]) -> None:
        self.on_device, self._decode = on_device, decode
        self._on_host = on_device.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(on_device.device).record_event() if on_device.is_cuda else None

    def __len__(self) -> int:
        return len(self.on_device)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self._items[index]

    @cached_property
    def _items(self) -> list[T]:
        if self._arrival:
            self._arrival.synchronize()
        return self._decode(self._on_host.numpy())


def use_device(device: torch.device) -> None:
    """Triton launches on its thread's current GPU. A new thread's is the first, on which it would also take memory."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def wait_for_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
