"""A checkpoint's tensors, in the precision that a node has chosen for each."""

import math
from collections import Counter
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import Dtype, Quantization
from baton_common.system.disk_cache import file_digest
from model_engine.weights.quantization import BLOCK, FP8_GROUP, GROUP, KQuantBlocks, QuantizedGroups, quantize
from model_engine.weights.quantized_source import QuantizedSource
from model_engine.weights.safetensors_source import SafetensorsSource
from model_engine.weights.source import WeightPrecision, WeightSource
from model_engine.weights.torch_source import TorchSource
from model_engine.weights.weight import ShardSlice, WeightSpec, WeightTransform

__all__ = ["WeightLoader", "WeightPrecision", "WeightSpec"]

_OFTEN_REDUNDANT = ("inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
_COMPARED_ROWS = 4096


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, dtype: Dtype, quantization: Quantization, shard: str = "") -> None:
        self.shard = shard  # names this rank's shard, to keep the ranks' cache files apart
        self.checkpoint = checkpoint
        self._source = _open(checkpoint)
        self._used: set[str] = set()
        if quantization is not Quantization.NONE:
            self._requested: WeightPrecision | None = WeightPrecision(quantization.value)
        else:
            self._requested = None if dtype is Dtype.AUTO else WeightPrecision(dtype.value)
        self.precision: str = self._requested or self._stored_precision()
        digests = [file_digest(file, checkpoint.settings.cache_folder) for file in checkpoint.weight_files]
        shards = [f"{name} {file.name}" for name, file in sorted(checkpoint.weight_map.items())]
        reading = [repr(checkpoint.quantization)] if checkpoint.quantization else []  # it changes what the bytes mean
        self.digest = xxhash.xxh3_128_hexdigest("".join(digests + shards + reading).encode())
        copy = self._copy_of_embedding() if getattr(checkpoint.config, "tie_word_embeddings", False) else None
        self.names = {name: stored.shape for name, stored in self._source.tensors.items() if name != copy}

    @property
    def unused(self) -> list[str]:
        """The tensors that nothing has asked for, apart from constants that checkpoints often carry."""
        names = [name for name in self.names if name not in self._used and not name.endswith(_OFTEN_REDUNDANT)]
        # AutoGPTQ saves a bias of zeros for each layer that has none.
        return [name for name in names if not self._is_zero_bias(name)]

    @property
    def main_precision(self) -> WeightPrecision:
        return WeightPrecision(self.precision.removeprefix("mostly-"))

    @property
    def matrix_precisions(self) -> set[WeightPrecision]:
        stored = {each.precision for each in self._source.tensors.values() if each.precision and len(each.shape) > 1}
        return {self._requested} if self._requested else stored

    def check(self, weight: WeightSpec) -> None:
        self._used.add(weight.name)
        stored = self._source.tensors.get(weight.name)
        if stored is None:
            raise SetupError(f"The checkpoint has no tensor {weight.name}.")
        if stored.shape != (implied := weight.stored_shape):
            raise SetupError(f"{weight.name} has the shape {stored.shape}, but the config implies {implied}.")
        if stored.precision is None:
            raise SetupError(f"{weight.name} is stored as {stored.format}; Baton reads BF16, F16 and F32.")
        if weight.bias is not None:
            self.check(weight.bias)

    def precision_of(self, *matrices: WeightSpec) -> WeightPrecision:
        """The one precision in which to multiply by all of these."""
        for weight in matrices:
            self.check(weight)
        if any(weight.is_exact for weight in matrices):
            return WeightPrecision.FLOAT32
        stored = _common({self._kept_precision(weight) for weight in matrices})
        wanted = self._requested or stored
        if wanted is WeightPrecision.INT4:
            wanted = WeightPrecision(f"int{max(weight.int4_bits for weight in matrices)}")
        # Rounding a file's integers again would lose accuracy and save nothing.
        return stored if wanted.is_quantized and stored.bits <= wanted.bits else wanted

    def read(self, weight: WeightSpec) -> NDArray[Any]:
        """Reads a weight as floats, rounded to `--dtype` if that was given."""
        import ml_dtypes  # noqa: F401 (it adds bfloat16 to NumPy, and is too slow to import at every start)

        cut = weight.views[0] if weight.views and isinstance(weight.views[0], ShardSlice) else None
        values = self._source.read(weight.name, cut)
        if self._requested is not None and not self._requested.is_integer:
            values = values.astype(self._requested.value, copy=False)
        for view in weight.views[cut is not None :]:
            values = view(values)
        return values

    def read_biases(self, stacked: tuple[WeightSpec, ...]) -> NDArray[np.float32]:
        """Reads the weights' biases into one vector, with zeros for a weight that has none."""
        biases = [self.read(each.bias) if each.bias else np.zeros(each.shape[0]) for each in stacked]
        return np.concatenate([bias.astype(np.float32) for bias in biases])

    def read_groups(self, weight: WeightSpec, precision: WeightPrecision) -> QuantizedGroups:
        if precision.is_rotated:
            return quantize(self.read(weight), precision.bits)
        rows, cuts = _cuts(weight, GROUP)
        groups = self._source.read_groups(weight.name, rows)
        for cut in cuts:
            groups = QuantizedGroups(*map(cut, groups))
        return groups

    def read_blocks(self, weight: WeightSpec) -> KQuantBlocks:
        rows, cuts = _cuts(weight, BLOCK)
        blocks = self._source.read_blocks(weight.name, rows)
        for cut in cuts:
            blocks = KQuantBlocks(*map(cut, blocks))
        return blocks

    def keeps_fp8(self, weight: WeightSpec) -> bool:
        """Whether `read_fp8` can give it. Its precision is float16, which is what other backends widen it to."""
        is_whole = all(_in_groups(view, FP8_GROUP) for view in weight.views)
        return self._source.tensors[weight.name].is_fp8 and is_whole and not (self._requested or weight.is_exact)

    def read_fp8(self, weight: WeightSpec) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Reads `[rows, depth]` codes and `[rows, groups]` scales."""
        assert isinstance(self._source, QuantizedSource)
        codes, scales = self._source.read_fp8(weight.name)
        for view in weight.views:
            cut = _in_groups(view, FP8_GROUP)
            assert cut is not None
            codes, scales = view(codes), cut(scales)
        return codes, scales

    def _kept_precision(self, weight: WeightSpec) -> WeightPrecision:
        """The stored precision, or float16 if this weight's views would cut through its groups."""
        stored = self._source.tensors[weight.name].precision
        assert stored is not None
        is_whole = not stored.group or all(_in_groups(view, stored.group) for view in weight.views)
        return stored if is_whole else WeightPrecision.FLOAT16

    def _is_zero_bias(self, name: str) -> bool:
        is_bias = name.endswith(".bias") and self._source.tensors[name].precision is not None
        return is_bias and not self._source.read(name).any()

    def _copy_of_embedding(self) -> str | None:
        """The LM head's name, if it only repeats the embedding, as in many tied checkpoints. One copy is enough."""
        tensors = self._source.tensors
        head = next((name for name in tensors if name.endswith("lm_head.weight")), None)
        table = next((name for name in tensors if name.endswith(("embed_tokens.weight", "wte.weight"))), None)
        if not (head and table and tensors[head] == tensors[table] and tensors[head].precision):
            return None
        rows = range(tensors[head].shape[0])
        for start in rows[::_COMPARED_ROWS]:
            parts = (
                WeightSpec(name, tensors[name].shape).rows(rows[start:][:_COMPARED_ROWS]) for name in (head, table)
            )
            if len({self.read(part).tobytes() for part in parts}) > 1:
                return None
        return head

    def _stored_precision(self) -> str:
        """The checkpoint's precision. A mixture is "mostly-X", since asking for X itself would round the rest."""
        sizes = Counter[WeightPrecision | None]()
        for name, stored in self._source.tensors.items():
            if not name.endswith(_OFTEN_REDUNDANT):
                sizes[stored.precision] += math.prod(stored.shape)
        if not (precision := max(sizes, key=sizes.__getitem__, default=None)):
            raise SetupError("The checkpoint's weights are not in BF16, F16 or F32, the precisions that Baton reads.")
        return precision if len(sizes) == 1 else f"mostly-{precision}"


def _open(checkpoint: Checkpoint) -> WeightSource:
    files = checkpoint.weight_files
    if checkpoint.gguf_file:
        from model_engine.weights.gguf_source import GgufSource

        return GgufSource(files, checkpoint.gguf_index)
    source = (TorchSource if files[0].suffix == ".bin" else SafetensorsSource)(files, checkpoint.weight_map)
    return QuantizedSource(source, checkpoint.quantization) if checkpoint.quantization else source


def _cuts(weight: WeightSpec, size: int) -> tuple[ShardSlice | None, list[ShardSlice]]:
    """The rows to read, and then the other views, as slices of groups of `size` weights."""
    cuts = [cut for view in weight.views if (cut := _in_groups(view, size))]
    rows = next((cut for cut in cuts if cut.axis == 0), None)  # it can go first, since only columns are cut before it
    if rows:
        cuts.remove(rows)
    return rows, cuts


def _in_groups(view: WeightTransform, size: int) -> ShardSlice | None:
    """The same view, as a slice of a matrix's groups of `size` weights, or None if it does not keep them whole."""
    match view:
        case ShardSlice(0):
            return view
        case ShardSlice(1, (run,)) if run.start % size == run.stop % size == 0:
            return ShardSlice(1, (range(run.start // size, run.stop // size),))
    return None


def _common(precisions: set[WeightPrecision]) -> WeightPrecision:
    """One that holds them all. Only float32 has both the range of bfloat16 and the digits of the others."""
    if len(precisions) == 1:
        return next(iter(precisions))
    if all(precision.is_integer for precision in precisions):
        return WeightPrecision.Q8_0
    is_wide = precisions & {WeightPrecision.BFLOAT16, WeightPrecision.FLOAT32}
    return WeightPrecision.FLOAT32 if is_wide else WeightPrecision.FLOAT16
