"""From the states of a text's tokens to its vector or score.

This is a tiny part of the work, so it runs in NumPy. It takes one text at a time, and stays away from BLAS, whose sums
depend on its threads. So a vector's bits do not depend on the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.pooling import DenseActivation, DenseModule, PoolingConfig, PoolingMode
from baton_common.errors import SetupError
from baton_common.system.disk_cache import file_digest
from model_engine.models import bert
from model_engine.models.scope import WeightScope
from model_engine.weights import WeightLoader, WeightSpec
from model_engine.weights.safetensors_source import SafetensorsSource
from model_engine.weights.torch_source import TorchSource

Floats: TypeAlias = NDArray[np.float32]

# Each takes the states that count, as `[tokens, hidden]`, and the position of the first of them.
_MODES: dict[PoolingMode, Callable[[Floats, int], Floats]] = {
    "cls": lambda x, _: x[0],
    "lasttoken": lambda x, _: x[-1],
    "max": lambda x, _: x.max(axis=0),
    "mean": lambda x, _: x.sum(axis=0) / np.float32(len(x)),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(axis=0) / np.float32(len(x) ** 0.5),
    "weightedmean": lambda x, first: np.average(x, 0, np.arange(first, first + len(x), dtype=np.float32) + 1),
}
_ACTIVATIONS: dict[DenseActivation, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


class PoolingHead:
    def __init__(self, checkpoint: Checkpoint, config: PoolingConfig, weights: WeightLoader, root: WeightScope) -> None:
        self._modes = [_MODES[mode] for mode in config.modes]
        self._steps: list[Callable[[Floats], Floats]] = []
        files, width = checkpoint.dense_files, len(config.modes) * checkpoint.config.hidden_size
        self.digest = "".join(file_digest(file, checkpoint.settings.cache_folder) for file in files.values())
        for weight, activation in bert.classifier(checkpoint.config, root) if config.task == "rerank" else ():
            self._steps.append(_stored_dense(weights, weight, activation))
        for module in config.modules:
            if not isinstance(module, DenseModule):
                self._steps.append(_normalized)
                continue
            source = (TorchSource if files[module].suffix == ".bin" else SafetensorsSource)([files[module]], {})
            shapes = {"linear.weight": (module.out_features, width)}
            shapes |= {"linear.bias": (module.out_features,)} if module.bias else {}  # type: ignore[dict-item]
            if shapes != {name: stored.shape for name, stored in source.tensors.items()}:
                raise SetupError(f"{files[module]} does not hold the tensors that the configs imply: {shapes}.")
            matrix, *bias = (source.read(name).astype(np.float32) for name in shapes)
            self._steps.append(partial(_dense, matrix, bias[0] if bias else 0, module.activation))
            width = module.out_features

    def __call__(self, states: Floats, pooled_from: int) -> Floats:
        vector = np.concatenate([pool(states[pooled_from:], pooled_from) for pool in self._modes])
        for step in self._steps:
            vector = step(vector)
        return vector


def _stored_dense(weights: WeightLoader, weight: WeightSpec, activation: DenseActivation) -> Callable[[Floats], Floats]:
    weights.check(weight)
    return partial(_dense, weights.read(weight).astype(np.float32), weights.read_biases((weight,)), activation)


def _dense(matrix: Floats, bias: Floats | int, activation: DenseActivation, x: Floats) -> Floats:
    return _ACTIVATIONS[activation](np.einsum("oi,i->o", matrix, x) + bias)


def _normalized(x: Floats) -> Floats:
    unit: Floats = x / np.float32(max(float(np.square(x).sum()) ** 0.5, 1e-12))
    return unit
