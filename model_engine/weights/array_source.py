"""What safetensors and PyTorch's files have in common: named arrays, in one file or in shards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from baton_common.errors import SetupError
from model_engine.weights.source import StoredTensorInfo, WeightPrecision
from model_engine.weights.weight import Shape, ShardSlice

# The types go by safetensors' names. NumPy and PyTorch agree on theirs.
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "U8": "uint8",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_PRECISIONS = {"BF16": WeightPrecision.BFLOAT16, "F16": WeightPrecision.FLOAT16, "F32": WeightPrecision.FLOAT32}


class ArraySource(ABC):
    def __init__(self, files: list[Path], weight_map: Mapping[str, Path]) -> None:
        """A shard may still hold an old copy of a tensor that `weight_map` has in another."""
        self.tensors: dict[str, StoredTensorInfo] = {}
        self._files: dict[str, Path] = {}
        for path in files:
            for name, (shape, form) in self._list(path).items():
                if weight_map.get(name, path) == path:
                    self.tensors[name], self._files[name] = StoredTensorInfo(shape, form, _PRECISIONS.get(form)), path

    def mapped(self, name: str) -> NDArray[Any]:
        """The tensor as it is stored. Only the parts that are used are read from the file."""
        import ml_dtypes  # noqa: F401 (it adds the short floats to NumPy, and is too slow to import at every start)

        stored = self.tensors[name]
        if stored.format not in DTYPES:
            raise SetupError(f"{name} is stored as {stored.format}, which Baton cannot read.")
        return self._bytes(self._files[name], name).view(DTYPES[stored.format]).reshape(stored.shape)

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        return cut(self.mapped(name)) if cut else self.mapped(name).copy()

    def read_groups(self, name: str, cut: ShardSlice | None = None) -> NoReturn:
        raise AssertionError(f"{name} is stored as floats")

    read_blocks = read_groups

    @abstractmethod
    def _list(self, path: Path) -> dict[str, tuple[Shape, str]]:
        """The shape and the type of each tensor in the file."""

    @abstractmethod
    def _bytes(self, path: Path, name: str) -> NDArray[np.uint8]: ...
