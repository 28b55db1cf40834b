"""Tensors from safetensors files.

The library only checks a file. It would parse the header again at each opening, and has no FP8 for NumPy. Each tensor
is mapped by itself, so that its pages leave the process once it has been read.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from baton_common.errors import SetupError, first_line
from model_engine.weights.array_source import ArraySource
from model_engine.weights.weight import Shape

_LENGTH_BYTES = 8  # a file starts with the length of its header


class SafetensorsSource(ArraySource):
    def __init__(self, files: list[Path], weight_map: Mapping[str, Path]) -> None:
        self._extents: dict[tuple[Path, str], range] = {}
        super().__init__(files, weight_map)

    def _list(self, path: Path) -> dict[str, tuple[Shape, str]]:
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
                start = file.tell()
        except (SafetensorError, OSError) as error:
            raise SetupError(
                f"Cannot read {path} ({first_line(error)}); fetch it again, or run git lfs pull."
            ) from error
        header.pop("__metadata__", None)
        for name, entry in header.items():
            self._extents[path, name] = range(*(start + offset for offset in entry["data_offsets"]))
        return {name: (tuple(header[name]["shape"]), header[name]["dtype"]) for name in sorted(header)}

    def _bytes(self, path: Path, name: str) -> NDArray[np.uint8]:
        if not (extent := self._extents[path, name]):
            return np.empty(0, np.uint8)
        start = extent.start - extent.start % mmap.ALLOCATIONGRANULARITY
        with path.open("rb", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), extent.stop - start, access=mmap.ACCESS_READ, offset=start)
        return np.frombuffer(mapping, np.uint8, offset=extent.start - start)
