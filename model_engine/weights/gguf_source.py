"""Tensors from GGUF files, with the converter's changes undone.

The common quantized types keep their codes and scales. Others become float16, and so does a tensor whose blocks would
have to be taken apart.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from baton_common.checkpoint.gguf_file.index import Reordering
from model_engine.weights.quantization import BLOCK, GROUP, KQuantBlocks, QuantizedGroups
from model_engine.weights.source import StoredTensorInfo, WeightPrecision
from model_engine.weights.weight import ShardSlice

_PRECISIONS = {"BF16": WeightPrecision.BFLOAT16, "F32": WeightPrecision.FLOAT32}
_PRECISIONS |= {each.name: each for each in WeightPrecision if each.is_quantized}
_FUNCTIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "minus_one": lambda values: values - 1,
    "log_of_negative": lambda values: np.log(np.maximum(-values, np.finfo(np.float32).tiny)),
}


class GgufSource:
    def __init__(self, files: list[Path], index: dict[str, Any]) -> None:
        """`index` is what `baton_common.checkpoint.gguf_file` lists for each tensor."""
        self._files = files
        self._index = index
        self.tensors = {
            name: StoredTensorInfo(tuple(entry["shape"]), entry["type"], _precision(entry))
            for name, entry in index.items()
        }

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        stored, entry = self.tensors[name], self._index[name]
        rows = self._rows(name, cut if cut and cut.axis == 0 else None)
        values: NDArray[Any] = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.format])
        values = values.reshape(len(rows), *stored.shape[1:])
        if "columns" in entry and not _moves_blocks(entry):
            values = values[:, _places(Reordering(*entry["columns"]), stored.shape[1])]
        if "function" in entry:
            values = _FUNCTIONS[entry["function"]](values)
        return cut(values) if cut and cut.axis else values

    def read_groups(self, name: str, cut: ShardSlice | None = None) -> QuantizedGroups:
        rows, precision = self._rows(name, cut), _PRECISIONS[self.tensors[name].format]
        blocks = rows.reshape(len(rows), self.tensors[name].shape[1] // GROUP, -1)
        if precision is WeightPrecision.MXFP4:  # a scale is a power of two, halved since the levels are doubled
            with np.errstate(over="ignore"):
                scales = np.ldexp(np.float32(1), blocks[..., 0].astype(np.int32) - 128).astype(np.float16)
        else:
            scales = blocks[..., :2].view(np.float16)[..., 0]
        if precision is WeightPrecision.Q8_0:
            return QuantizedGroups(blocks[..., 2:].view(np.int8), scales)
        codes = _unpack(blocks[..., -16:], 4, 16)
        if precision is WeightPrecision.Q5_0:
            codes |= _unpack(blocks[..., 2:6], 1, 1) << 4
        return QuantizedGroups(np.array(precision.levels, np.int8)[codes], scales)

    def read_blocks(self, name: str, cut: ShardSlice | None = None) -> KQuantBlocks:
        rows, stored = self._rows(name, cut), self.tensors[name]
        blocks = rows.reshape(len(rows), stored.shape[1] // BLOCK, -1)
        if stored.precision is WeightPrecision.Q6_K:
            low, high, scales, steps = np.split(blocks, [128, 192, 208], axis=2)
            codes = _unpack(low, 4, 64) | _unpack(high, 2, 32) << 4
            return KQuantBlocks(codes, scales.view(np.int8), steps.view(np.float16))
        steps, scales, mins, rest, high, low = np.split(blocks, [4, 8, 12, 16, -128], axis=2)
        codes = _unpack(low, 4, 32) | _unpack(high, 1, 32) << 4 if high.size else _unpack(low, 4, 32)
        # Scales and mins have six bits. The first four have a byte each, whose top bits complete the last four.
        sixes = scales & 63, rest & 15 | scales >> 6 << 4, mins & 63, rest >> 4 | mins >> 6 << 4
        return KQuantBlocks(codes, np.concatenate(sixes, axis=2).view(np.int8), steps.view(np.float16))

    def _rows(self, name: str, cut: ShardSlice | None) -> NDArray[np.uint8]:
        """The bytes of the rows that `cut` keeps, in the order of `transformers`. No others are read from the file."""
        entry, shape = self._index[name], self.tensors[name].shape
        size = shape[0], entry["size_bytes"] // shape[0]
        mapped = np.memmap(self._files[entry["file_number"]], np.uint8, "r", entry["offset"], size)
        places = _places(Reordering(*entry.get("rows", (1, 1))), shape[0])
        rows = np.asarray(mapped)[cut(places) if cut else places]
        if "columns" in entry and _moves_blocks(entry):
            order = Reordering(*entry["columns"])
            runs = rows.reshape(len(rows), shape[1] // order.run, -1)
            return runs.take(_places(order._replace(run=1), runs.shape[1]), axis=1).reshape(rows.shape)
        return rows


def _precision(entry: dict[str, Any]) -> WeightPrecision:
    is_whole = "columns" not in entry or _moves_blocks(entry)
    return _PRECISIONS.get(entry["type"], WeightPrecision.FLOAT16) if is_whole else WeightPrecision.FLOAT16


def _moves_blocks(entry: dict[str, Any]) -> bool:
    """Whether the runs of columns that are to be reordered are made of whole blocks of the tensor's type."""
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry["type"]]]
    return Reordering(*entry["columns"]).run % block == 0


def _places(order: Reordering, count: int) -> NDArray[np.intp]:
    """Where the file has each of that many rows or columns."""
    grids = np.arange(order.start, count).reshape(-1, order.outer, order.inner, order.run)
    return np.concatenate([np.arange(order.start), grids.swapaxes(1, 2).ravel()])


def _unpack(packed: NDArray[Any], bits: int, run: int) -> NDArray[Any]:
    """Unpacks bit fields, one to a byte. `run` bytes hold `run` fields in their lowest bits, and the next above."""
    runs, shifts = packed.reshape(*packed.shape[:-1], -1, 1, run), np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: NDArray[Any] = runs >> shifts & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)
