"""Tensors from GGUF files. The common quantized types keep their codes and scales, and others become float16."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from baton_common.errors import SetupError
from model_engine.weights.quantization import BLOCK, GROUP, KQuantBlocks, QuantizedGroups
from model_engine.weights.source import StoredTensorInfo, WeightPrecision
from model_engine.weights.weight import ShardSlice

_PRECISIONS = {"BF16": WeightPrecision.BFLOAT16, "F32": WeightPrecision.FLOAT32}
_PRECISIONS |= {each.name: each for each in WeightPrecision if each.is_quantized}


class GgufSource:
    def __init__(self, files: list[Path], index: dict[str, Any]) -> None:
        """`index` is what `baton_common.checkpoint.gguf_file` lists for each tensor."""
        self._files = files
        self._index = index
        self.tensors = {
            name: StoredTensorInfo(
                tuple(entry["shape"]), entry["type"], _PRECISIONS.get(entry["type"], WeightPrecision.FLOAT16)
            )
            for name, entry in index.items()
        }

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        stored = self.tensors[name]
        try:
            values: NDArray[Any] = gguf.dequantize(self._rows(name), gguf.GGMLQuantizationType[stored.format])
        except NotImplementedError as error:
            raise SetupError(f"{name} is stored as {stored.format}, which Baton cannot read.") from error
        return cut(values.reshape(stored.shape)) if cut else values.reshape(stored.shape)

    def read_groups(self, name: str) -> QuantizedGroups:
        rows, precision = self._rows(name), _PRECISIONS[self.tensors[name].format]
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

    def read_blocks(self, name: str) -> KQuantBlocks:
        rows, stored = self._rows(name), self.tensors[name]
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

    def _rows(self, name: str) -> NDArray[np.uint8]:
        entry = self._index[name]
        data = np.fromfile(self._files[entry["file_number"]], np.uint8, entry["size_bytes"], offset=entry["offset"])
        rows = data.reshape(math.prod(entry["shape"][:-1]), -1)
        if heads := entry["interleaved_heads"]:  # GGUF's RoPE pairs adjacent features, and ours a head's halves
            return rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        return rows


def _unpack(packed: NDArray[Any], bits: int, run: int) -> NDArray[Any]:
    """Unpacks bit fields, one to a byte. `run` bytes hold `run` fields in their lowest bits, and the next above."""
    runs, shifts = packed.reshape(*packed.shape[:-1], -1, 1, run), np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: NDArray[Any] = runs >> shifts & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], -1)
