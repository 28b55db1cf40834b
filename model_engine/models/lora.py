"""LoRA adapters, for any family.

A model is built on a backend whose matmuls each add the low-rank updates that the adapters have for their matrices. A
row gets only the update of its own sequence's adapter, so several adapters share a batch.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton_common.checkpoint.adapters import AdapterScaling, adapter_paths, open_adapter
from baton_common.errors import SetupError
from baton_common.settings import ModelSettings
from baton_common.system.disk_cache import file_digest
from model_engine.backends.batch import Batch
from model_engine.backends.interface import (
    ActivationKind,
    Backend,
    Linear,
    LowRankUpdate,
    Map,
    Tensor,
    unfused_gated_linear,
)
from model_engine.models.interface import Model, StatefulLayer
from model_engine.models.layers import Block
from model_engine.models.scope import ENCODER_NAMES
from model_engine.weights.safetensors_source import SafetensorsSource
from model_engine.weights.weight import ShardSlice, TransposeTransform, WeightSpec

# What wraps the decoder differs between a checkpoint and the model in memory, so a matrix goes by its name within it.
_IN_A_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.(.+?)(?:\.lora_[AB])?\.weight$")


class ModuleKey(NamedTuple):
    layer: int
    module: str


class LowRankPair(NamedTuple):
    """The update `b @ a` of a matrix."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank], with the adapter's scale in it


class LoraAdapters:
    def __init__(self, settings: ModelSettings, backend: Backend) -> None:
        files = {name: open_adapter(path) for name, path in adapter_paths(settings).items()}
        self.names = tuple(files)
        self._pairs = {name: _read(name, *each) for name, each in files.items()}
        contents = [
            (scaling.model_dump_json(), file_digest(file, settings.cache_folder)) for scaling, file in files.values()
        ]
        self.digest = xxhash.xxh3_64_hexdigest(repr(contents).encode()) if files else ""
        self._plain = backend
        self._applied: set[ModuleKey] = set()
        self.backend = cast(Backend, self) if files else backend  # the one to build the model on

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._plain, operation)

    def linear(self, *stacked: WeightSpec) -> Linear:
        columns = np.cumsum([0, *(weight.shape[0] for weight in stacked)]).tolist()
        plain, updates = self._plain.linear(*stacked), list(filter(None, map(self._update, stacked, columns)))

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = plain(x, residual)
            for update in updates:
                out = update(x, out, self._batch)
            return out

        return multiply

    def gated_linear(self, gate: WeightSpec, up: WeightSpec, kind: ActivationKind) -> Map:
        """The fused kernel has no place for an update, and keeps its result from the down projection's."""
        down = _key(re.sub(r"\w+\.weight$", "down_proj.weight", gate.name))
        if any(key in pairs for key in (_key(gate.name), _key(up.name), down) for pairs in self._pairs.values()):
            return unfused_gated_linear(self.backend, gate, up, kind)
        return self._plain.gated_linear(gate, up, kind)

    def applied(self, model: Model, config: Any) -> Model:
        """Checks that the model has taken every update of its layers, and lets those see each step's batch."""
        others = set(range(config.get_text_config().num_hidden_layers)).difference(model.numbers)
        for name, pairs in self._pairs.items():
            if key := next((key for key in pairs if key.layer not in others and key not in self._applied), None):
                part = f"{key.module} of layer {key.layer}"
                raise SetupError(f"The adapter {name} changes {part}, which Baton cannot adapt in this model.")
        if not self.names:
            return model
        return replace(model, layers=[Block(layer.state, partial(self._run, layer)) for layer in model.layers])

    def _run(self, layer: StatefulLayer, x: Tensor, batch: Batch) -> Tensor:
        self._batch = batch
        return layer(x, batch)

    def _update(self, weight: WeightSpec, column: int) -> LowRankUpdate | None:
        key = _key(weight.name)
        found = {
            number: _viewed(name, pairs[key], weight)
            for number, (name, pairs) in enumerate(self._pairs.items())
            if key and key in pairs
        }
        if not (key and found):
            return None
        self._applied.add(key)
        rank = max(len(pair.a) for pair in found.values())
        up, down = (np.zeros((len(self.names), rank, size), np.float32) for size in weight.shape)
        for number, (a, b) in found.items():
            down[number, : len(a)], up[number, : len(a)] = a, b.T
        return self._plain.low_rank(down, up, column)


def _key(name: str) -> ModuleKey | None:
    found = None if ENCODER_NAMES.search(name) else _IN_A_LAYER.search(name)
    return found and ModuleKey(int(found[1]), found[2])


def _viewed(name: str, pair: LowRankPair, weight: WeightSpec) -> LowRankPair:
    """Cuts an update as its matrix is cut. PEFT keeps the update of a transposed matrix upright."""
    (a, b), views, shape = pair, weight.views, weight.stored_shape
    if views[:1] == (TransposeTransform(),):
        views, shape = views[1:], shape[::-1]
    if (len(b), a.shape[1]) != shape:
        raise SetupError(
            f"The adapter {name} is for another model: its update of {weight.name} is {len(b), a.shape[1]}."
        )
    for view in views:
        a, b = (view(a), b) if isinstance(view, ShardSlice) and view.axis == 1 else (a, view(b))
    return LowRankPair(a, b)


def _read(name: str, scaling: AdapterScaling, file: Path) -> dict[ModuleKey, LowRankPair]:
    source, pairs = SafetensorsSource([file], {}), {}
    for tensor in source.tensors:
        module = re.sub(r"\.lora_[AB]\.weight$", "", tensor)
        names = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if not all(each in source.tensors and len(source.tensors[each].shape) == 2 for each in names):
            raise SetupError(f"The adapter {name} has the tensor {tensor}, which Baton cannot apply; merge it.")
        if tensor != names[0]:
            continue
        a, b = (source.read(each).astype(np.float32) for each in names)
        with np.errstate(all="ignore"):
            b *= np.float32(scaling.factor(module.removeprefix("base_model.model."), max(1, len(a))))
        if len(a) != b.shape[1] or not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise SetupError(f"The adapter {name} is damaged: {module} has two ranks, or numbers that are not finite.")
        if not b.any():  # training on text leaves an image encoder's updates at zero
            continue
        if (key := _key(tensor)) is None:
            raise SetupError(
                f"The adapter {name} changes {module}, but Baton adapts only the decoder's layers; merge it."
            )
        pairs[key] = LowRankPair(a, b)
    return pairs
