"""The calls to CUDA's driver that torch does not offer: memory that other processes can map, and pinning."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor


class CudaDriver:
    """A call that fails raises an `OSError`."""

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver  # which comes with a torch for CUDA

        self._api = driver
        self._context = _checked(driver.cuDevicePrimaryCtxRetain, _checked(driver.cuDeviceGet, index))
        self._handle_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._properties = properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._handle_type
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index

    def allocate(self, size_bytes: int) -> int:
        """Returns a file descriptor for new memory on this GPU."""
        handle = self._call(self._api.cuMemCreate, self._rounded(size_bytes), self._properties, 0)
        try:
            return int(self._call(self._api.cuMemExportToShareableHandle, handle, self._handle_type, 0))
        finally:
            self._call(self._api.cuMemRelease, handle)

    def map(self, descriptor: int, size_bytes: int, *, is_writable: bool) -> Tensor:
        """The memory may be another GPU's. It stays mapped for as long as any view of the tensor lives."""
        api, size, access = self._api, self._rounded(size_bytes), self._api.CUmemAccessDesc()
        access.location, flags = self._properties.location, api.CUmemAccess_flags
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        with ExitStack() as undo:
            handle = self._call(api.cuMemImportFromShareableHandle, descriptor, self._handle_type)
            undo.callback(self._call, api.cuMemRelease, handle)
            address = self._call(api.cuMemAddressReserve, size, 0, 0, 0)
            undo.callback(self._call, api.cuMemAddressFree, address, size)
            self._call(api.cuMemMap, address, size, 0, handle, 0)
            undo.callback(self._call, api.cuMemUnmap, address, size)
            self._call(api.cuMemSetAccess, address, size, [access], 1)
            array = _DeviceArray(int(address), size_bytes)
            weakref.finalize(array, undo.pop_all().close).atexit = False
        return torch.as_tensor(array)

    def download(self, source: Tensor, stream: int) -> memoryview:
        """The bytes are there once the stream is done."""
        target = np.empty(len(source), np.uint8)
        self._call(self._api.cuMemcpyDtoHAsync, target.ctypes.data, source.data_ptr(), len(source), stream)
        return target.data

    def pin(self, memory: memoryview) -> Callable[[], None]:
        """Lets the GPU copy straight to and from the host's memory. Returns a function that undoes that."""
        address = np.frombuffer(memory, np.uint8).ctypes.data
        self._call(self._api.cuMemHostRegister, address, len(memory), 0)
        return partial(self._unpin, address, memory)

    def _unpin(self, address: int, kept_alive: memoryview) -> None:
        self._call(self._api.cuMemHostUnregister, address)

    def _rounded(self, size_bytes: int) -> int:
        least = self._api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = int(self._call(self._api.cuMemGetAllocationGranularity, self._properties, least))
        return size_bytes + -size_bytes % granularity

    def _call(self, function: Any, *arguments: Any) -> Any:
        _checked(self._api.cuCtxSetCurrent, self._context)  # a new thread has none
        return _checked(function, *arguments)


@cache
def driver_of(device: torch.device) -> CudaDriver:
    try:
        return CudaDriver(device.index)
    except ImportError as error:
        raise OSError("cuda-bindings is not installed") from error


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise OSError(f"{function.__name__} gave {status.name}")
    return results[0] if results else None


class _DeviceArray:
    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }
