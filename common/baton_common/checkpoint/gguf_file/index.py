"""The index of a GGUF file's tensors: where each one's bytes are, and how to undo what the converter did to it."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, ReaderTensor, dequantize

from baton_common.errors import UnsupportedModel

_FLOATS = "F32", "F16", "BF16"


class Reordering(NamedTuple):
    """From `start` on, the file's rows are grids of `outer` by `inner` runs of `run` rows. Each is to be transposed."""

    outer: int
    inner: int
    run: int = 1
    start: int = 0


class Target(NamedTuple):
    """What a tensor of the file, or a part of it, is in `transformers`."""

    name: str
    rows: Reordering | None = None
    columns: Reordering | None = None
    function: Literal["minus_one", "log_of_negative"] | None = None  # to apply to each value
    shape: tuple[int, ...] | None = None  # if the converter dropped an axis of length one
    share: int = 1  # several targets divide the tensor's rows in these proportions


def index_entries(tensor: ReaderTensor, file_number: int, targets: list[Target]) -> Iterator[tuple[str, Any]]:
    stored, kind, offset = tensor.shape[::-1].tolist(), tensor.tensor_type.name, tensor.data_offset
    shares, count = sum(target.share for target in targets), math.prod(stored[:-1])
    if kind not in _FLOATS and (len(stored) == 1 or not _is_readable(tensor.tensor_type)):
        raise UnsupportedModel(f"Baton does not implement the type {kind} of its tensor {tensor.name}")
    for target in targets:
        rows, size_bytes = count * target.share // shares, int(tensor.n_bytes) * target.share // shares
        is_vector = len(stored) == 1 or target.name.endswith(".bias")
        shape = target.shape or (stored[-1:] if is_vector else [rows, stored[-1]])
        fits = math.prod(shape) * shares == math.prod(stored) * target.share and shape[-1] == stored[-1]
        if not (fits and _divides(target.rows, shape[0]) and _divides(target.columns, shape[-1])):
            raise UnsupportedModel(f"its keys do not fit the shape {tuple(stored)} of its tensor {tensor.name}")
        changes = {key: value for key in ("rows", "columns", "function") if (value := getattr(target, key))}
        place = {"file_number": file_number, "offset": offset, "size_bytes": size_bytes}
        yield target.name, {"shape": shape, "type": kind, **place, **changes}
        offset += size_bytes


@cache
def _is_readable(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _divides(order: Reordering | None, length: int) -> bool:
    return order is None or (length > order.start and not (length - order.start) % math.prod(order[:3]))
