"""A checkpoint that another tool has quantized, with each matrix under the name and shape that it had as floats."""

from typing import Any, NoReturn

from numpy.typing import NDArray

from baton_common.checkpoint.quantization import CheckpointQuantization
from model_engine.weights.array_source import ArraySource
from model_engine.weights.quantization import QuantizedGroups
from model_engine.weights.quantized_layouts import QuantizedLayouts
from model_engine.weights.source import StoredTensorInfo
from model_engine.weights.weight import ShardSlice

# These are for engines that round activations and KV in the checkpoint's own way, which Baton does not.
_FOR_ACTIVATIONS = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")),
    "activation_scale",
    ".input_global_scale",
    ".input_scale_ub",
)


class QuantizedSource:
    def __init__(self, source: ArraySource, quantization: CheckpointQuantization) -> None:
        layouts = QuantizedLayouts(source, quantization)
        self._source = source
        self._scaled = dict(found for name in source.tensors for found in layouts.tensors_in(name))
        self.tensors = {
            name: stored
            for name, stored in source.tensors.items()
            if name not in layouts.parts and not name.endswith(_FOR_ACTIVATIONS)
        }
        for name, tensor in self._scaled.items():
            self.tensors[name] = StoredTensorInfo(tensor.shape, tensor.format, tensor.precision(), tensor.is_fp8)

    def read(self, name: str, cut: ShardSlice | None = None) -> NDArray[Any]:
        return self._scaled[name].values(cut) if name in self._scaled else self._source.read(name, cut)

    def read_groups(self, name: str, cut: ShardSlice | None = None) -> QuantizedGroups:
        groups = self._scaled[name].groups()
        return QuantizedGroups(*map(cut, groups)) if cut else groups

    def read_fp8(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._scaled[name].fp8()

    def read_blocks(self, name: str, cut: ShardSlice | None = None) -> NoReturn:
        raise AssertionError(f"{name} is no K-quant")
