"""Tensors from a GGUF file. Q8_0 and Q4_0 are Baton's own int8 and int4, and other quantized types become float16."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from common.errors import SetupError
from model_engine.weights.quantization import GROUP, Groups
from model_engine.weights.source import Precision, Stored
from model_engine.weights.weight import Cut

_PRECISIONS = {"BF16": Precision.BFLOAT16, "F32": Precision.FLOAT32, "Q8_0": Precision.INT8, "Q4_0": Precision.INT4}


class GgufSource:
    def __init__(self, file: Path, index: dict[str, Any]) -> None:
        """`index` is what `common.gguf_file` lists for each tensor."""
        self._file = file
        self._index = index
        self.tensors = {
            name: Stored(tuple(entry["shape"]), entry["type"], _PRECISIONS.get(entry["type"], Precision.FLOAT16))
            for name, entry in index.items()
        }

    def read(self, name: str, cut: Cut | None = None) -> NDArray[Any]:
        stored = self.tensors[name]
        try:
            values: NDArray[Any] = gguf.dequantize(self._rows(name), gguf.GGMLQuantizationType[stored.format])
        except NotImplementedError as error:
            raise SetupError(f"{name} is stored as {stored.format}, which Baton cannot read.") from error
        return cut(values.reshape(stored.shape)) if cut else values.reshape(stored.shape)

    def read_groups(self, name: str) -> Groups:
        rows = self._rows(name)
        blocks = rows.reshape(len(rows), self.tensors[name].shape[1] // GROUP, -1)
        codes = blocks[..., 2:]
        if self.tensors[name].precision is Precision.INT4:
            codes = np.concatenate([codes & 15, codes >> 4], axis=2) - np.uint8(8)
        return Groups(codes.view(np.int8), blocks[..., :2].view(np.float16)[..., 0])

    def _rows(self, name: str) -> NDArray[np.uint8]:
        entry = self._index[name]
        data = np.fromfile(self._file, np.uint8, entry["size_bytes"], offset=entry["offset"])
        rows = data.reshape(math.prod(entry["shape"][:-1]), -1)
        if heads := entry["interleaved_heads"]:  # GGUF rotates neighbours, and Baton the two halves of a head
            return rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        return rows
