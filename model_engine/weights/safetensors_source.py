"""Tensors from safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from baton_common.errors import SetupError, first_line
from model_engine.weights.source import StoredTensorInfo, WeightPrecision
from model_engine.weights.weight import ShardSlice

_PRECISIONS = {"BF16": WeightPrecision.BFLOAT16, "F16": WeightPrecision.FLOAT16, "F32": WeightPrecision.FLOAT32}


class SafetensorsSource:
    def __init__(self, files: list[Path], weight_map: Mapping[str, Path]) -> None:
        """A shard may still hold an old copy of a tensor that `weight_map` has in another."""
        self.tensors: dict[str, StoredTensorInfo] = {}
        self._files: dict[str, Path] = {}
        for path in files:
            tensors = {name: each for name, each in _list_tensors(path).items() if weight_map.get(name, path) == path}
            self.tensors |= tensors
            self._files |= dict.fromkeys(tensors, path)

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        with safe_open(self._files[name], "numpy") as file:
            tensor: NDArray[Any] = cut(file.get_slice(name)) if cut else file.get_tensor(name)
        return tensor

    def read_groups(self, name: str) -> NoReturn:
        raise AssertionError(f"{name} is stored as floats")

    read_blocks = read_groups


def _list_tensors(path: Path) -> dict[str, StoredTensorInfo]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: StoredTensorInfo(tuple(part.get_shape()), part.get_dtype(), _PRECISIONS.get(part.get_dtype()))
                for name, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path} ({first_line(error)}); fetch it again, or run git lfs pull.") from error
