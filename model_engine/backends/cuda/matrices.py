"""Loads a model's matrices into one block of the GPU's memory, which the nodes of that GPU share."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from baton_common.system import disk_cache
from baton_common.system.host import free_memory_bytes, usable_cores
from model_engine.backends.cuda.formats import MatrixFormat, MatrixSpec
from model_engine.backends.cuda.kernels.matmul import Matrix
from model_engine.backends.cuda.shared_memory import SharedDeviceMemory, device_id
from model_engine.backends.interface import DeviceMemory
from model_engine.execution.build_digest import build_digest
from model_engine.weights import WeightLoader, WeightSpec

_MAX_THREADS = 8  # each holds a whole tensor in the host's memory


class UnpackedMatrix(NamedTuple):
    values: NDArray[Any]  # [width, depth]: floats, or a code in each byte
    scales: NDArray[Any] | None = None  # [width, groups]
    mins: NDArray[Any] | None = None


class MatrixStore:
    def __init__(self, loader: WeightLoader, device: torch.device, cache_folder: Path) -> None:
        self._loader, self._device, self._cache_folder = loader, device, cache_folder
        self._planes: dict[MatrixSpec, dict[str, Tensor]] = {}

    @property
    def size_bytes(self) -> int:
        return sum(spec.size_bytes for spec in self._planes)

    def memory(self) -> DeviceMemory:
        """If another node has put the same matrices on this GPU, their memory counts as free."""
        if self._device.type != "cuda":
            return DeviceMemory(free_memory_bytes())
        with self._lock():
            free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
            is_resident = SharedDeviceMemory.exists(self._name())
        shareable_bytes = self.size_bytes if is_resident or SharedDeviceMemory.create("", 1, self._device) else 0
        return DeviceMemory(free_bytes + self.size_bytes * is_resident, total_bytes, shareable_bytes)

    def declare(self, spec: MatrixSpec) -> "LazyMatrix":
        return LazyMatrix(spec, self._planes.setdefault(spec, {}))

    def load(self) -> None:
        name, size_bytes = self._name(), max(1, self.size_bytes)
        with self._lock():
            if memory := SharedDeviceMemory.open(name, size_bytes, self._device):
                self._place_in(memory.tensor)
            else:
                memory = SharedDeviceMemory.create(name, size_bytes, self._device)
                self._place_in(
                    memory.tensor if memory else torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
                )
                self._fill()
            if memory:
                memory.offer()
        self._memory = memory

    def _lock(self) -> AbstractContextManager[None]:
        """The nodes of a GPU take turns, so that each finds what the one before it has loaded."""
        return disk_cache.locked(
            self._cache_folder / "gpus" / xxhash.xxh3_64_hexdigest(device_id(self._device).encode())
        )

    def _name(self) -> str:
        layout = [(spec.weights, spec.format, spec.is_gated) for spec in self._planes]
        contents = self._loader.digest, self._loader.precision, layout, build_digest()
        return xxhash.xxh3_128_hexdigest(repr((device_id(self._device), contents)).encode())

    def _place_in(self, memory: Tensor) -> None:
        for spec, planes in self._planes.items():
            for name, plane in spec.planes.items():
                items = memory[: plane.size_bytes].view(getattr(torch, plane.dtype))
                planes[name], memory = items[: np.prod(plane.shape)].view(plane.shape), memory[plane.size_bytes :]

    def _fill(self) -> None:
        def fill(spec: MatrixSpec, weight: WeightSpec, rows: slice) -> None:
            planes = self._planes[spec]
            _store_rows(planes, rows, spec.format, _read(self._loader, weight, spec.format))
            if "biases" in planes:
                planes["biases"][rows] = torch.from_numpy(self._loader.read_biases((weight,)))

        with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as threads:
            for task in [threads.submit(fill, spec, *place) for spec in self._planes for place in _places(spec)]:
                task.result()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()


class LazyMatrix:
    """Layers are made before their weights are loaded."""

    def __init__(self, spec: MatrixSpec, planes: dict[str, Tensor]) -> None:
        self.dtype: torch.dtype = getattr(torch, spec.format.dtype)
        self.is_rotated, self.width, self.depth = spec.format.precision.is_rotated, spec.width, spec.depth
        self.input_kind = self.dtype, self.is_rotated
        self.get = cache(lambda: _kernel_matrix(planes, spec.format, self.depth))


def private_matrix(form: MatrixFormat, matrix: UnpackedMatrix, device: torch.device) -> Matrix:
    """One that is not the checkpoint's."""
    shapes = form.planes(*matrix.values.shape).items()
    planes = {name: torch.empty(shape, dtype=getattr(torch, dtype), device=device) for name, (shape, dtype) in shapes}
    _store_rows(planes, slice(None), form, matrix)
    return _kernel_matrix(planes, form, matrix.values.shape[1])


def _kernel_matrix(planes: dict[str, Tensor], form: MatrixFormat, depth: int) -> Matrix:
    values = planes["codes"]
    levels = torch.tensor(form.levels, dtype=torch.int8, device=values.device) if form.levels else None
    highs, scales, mins, biases = map(planes.get, ("highs", "scales", "mins", "biases"))
    constants = map(tl.constexpr, (form.bits, form.group, form.zero))
    return Matrix(values, highs, scales, mins, biases, levels, len(values), form.padded(depth), *constants)


def _store_rows(planes: dict[str, Tensor], rows: slice, form: MatrixFormat, matrix: UnpackedMatrix) -> None:
    values = _padded(matrix.values, form.padded(matrix.values.shape[1]))
    if form.bits in (0, 8):
        planes["codes"][rows] = _tensor(values)
    else:
        planes["codes"][rows] = _tensor(_words(values & 15, 4))
        if form.bits > 4:
            planes["highs"][rows] = _tensor(_words(values >> 4, form.bits - 4))
    for name, by_group in (("scales", matrix.scales), ("mins", matrix.mins)):
        if by_group is not None:
            planes[name][:, rows] = _tensor(_padded(by_group, len(planes[name])).T)


def _places(spec: MatrixSpec) -> Iterator[tuple[WeightSpec, slice]]:
    step, first = 1 + spec.is_gated, 0
    for index, weight in enumerate(spec.weights):
        end = first + step * weight.shape[0]
        yield weight, slice(first + index % step, end, step)
        first = end if index % step == step - 1 else first


def _read(loader: WeightLoader, weight: WeightSpec, form: MatrixFormat) -> UnpackedMatrix:
    if form.is_fp8:
        return UnpackedMatrix(*loader.read_fp8(weight))
    if not form.bits:
        return UnpackedMatrix(loader.read(weight))
    width = weight.shape[0]
    if form.precision.is_k_quant:
        blocks = loader.read_blocks(weight)
        factors = blocks.factors()
        scales, *mins = (factors[:, :, kind].reshape(width, -1) for kind in range(factors.shape[2]))
        return UnpackedMatrix(blocks.codes.reshape(width, -1), scales, *mins)
    levels, group_scales = loader.read_groups(weight, form.precision)
    if form.bits == 8:
        return UnpackedMatrix(levels.reshape(width, -1), group_scales)
    codes = np.zeros(256, np.uint8)  # by level
    codes[np.array(form.precision.levels)] = np.arange(1 << form.bits)
    return UnpackedMatrix(codes[levels.reshape(width, -1).view(np.uint8)], group_scales)


def _padded(rows: NDArray[Any], length: int) -> NDArray[Any]:
    return rows if rows.shape[1] == length else np.pad(rows, ((0, 0), (0, length - rows.shape[1])))


def _words(fields: NDArray[np.uint8], bits: int) -> NDArray[np.int32]:
    """Packs each row's fields, the first into the lowest bits."""
    per_byte = 8 // bits
    packed = sum(fields[:, index::per_byte] << bits * index for index in range(per_byte))
    return np.ascontiguousarray(packed, np.uint8).view(np.int32)


def _tensor(values: NDArray[Any]) -> Tensor:
    values = np.require(values, requirements=["C", "W"])
    is_bfloat16 = values.dtype.name == "bfloat16"  # which torch does not take from NumPy
    return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(values)
