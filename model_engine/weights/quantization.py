"""Group-wise quantization: weights as small integers, with one scale for each group of adjacent weights in a row.

Each group's sum costs time to scale, so Baton's own int8 has long groups. Activations are quantized in the same
groups, where one outlier would flatten the rest. So in a long group both sides are first rotated by a Hadamard matrix,
which spreads an outlier over its neighbours and leaves their product as it was (as in QuaRot; Ashkboos et al., 2024).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # as in GGUF's Q8_0 and Q4_0
BLOCK = 256  # the weights in a block of a K-quant
LONG_GROUP = 256  # for Baton's own int8
ROTATED = 64  # the size of the Hadamard matrix

_BATCH_WEIGHTS = 1 << 16  # quantized at a time, so that the passes over them stay in the cache
# The codes to try for a group's largest weight. In four bits it often pays to clip that one for the others' sake.
_PEAK_CODES = {8: (-127.0,), 4: (-7.0, -7.5, -8.0, -8.5, -9.0, 7.0)}


class QuantizedGroups(NamedTuple):
    codes: NDArray[np.int8]  # [rows, groups, group]
    scales: NDArray[np.float16]  # [rows, groups]

    def values(self, width: int) -> NDArray[np.float32]:
        products = self.codes * self.scales[..., None].astype(np.float32)
        if self.codes.shape[2] == LONG_GROUP:
            products = _rotated(products.reshape(-1, LONG_GROUP).T).T
        return np.ascontiguousarray(products.reshape(len(self.codes), -1)[:, :width], np.float32)


class KQuantBlocks(NamedTuple):
    """One of GGUF's K-quants. Q6_K has 16 scales and a step; the others 8 scales, 8 mins and a step for each kind."""

    codes: NDArray[np.uint8]  # [rows, blocks, BLOCK]
    scales: NDArray[np.int8]  # [rows, blocks, 16]
    steps: NDArray[np.float16]  # [rows, blocks, 1 or 2]

    def values(self) -> NDArray[np.float32]:
        rows, blocks, kinds = self.steps.shape
        factors = self.scales.reshape(rows, blocks, kinds, -1, 1) * self.steps[..., None, None].astype(np.float32)
        codes, scales = self.codes.reshape(rows, blocks, 16 // kinds, -1).astype(np.float32), factors[:, :, 0]
        values: NDArray[np.float32] = scales * codes - factors[:, :, 1] if kinds == 2 else scales * (codes - 32)
        return values.reshape(rows, -1)


def quantize(matrix: NDArray[Any], bits: int, group: int) -> QuantizedGroups:
    """Tries a few scales for each group, and keeps the one with the least squared error. A short group is zero-padded.

    An error counts by the square of its weight. Plain least squares clips the large ones, on which a model relies most.
    """
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % group))).reshape(-1, group)
    codes, scales = np.empty(groups.shape, np.int8), np.empty(len(groups), np.float16)
    with np.errstate(all="ignore"):  # a weight that is not finite gives a scale that is not, and is noticed in use
        for start in range(0, len(groups), _BATCH_WEIGHTS // group):
            batch = slice(start, start + _BATCH_WEIGHTS // group)
            columns = groups[batch].astype(np.float32).T.copy()
            codes[batch].T[:], scales[batch] = _round(_rotated(columns) if group == LONG_GROUP else columns, bits)
    return QuantizedGroups(codes.reshape(len(matrix), -1, group), scales.reshape(len(matrix), -1))


def _rotated(columns: NDArray[Any]) -> NDArray[Any]:
    """Applies the Hadamard rotation to each column. It is its own inverse."""
    result: NDArray[Any] = np.multiply(columns, np.float32(ROTATED**-0.5), order="C")
    distance = 1
    while distance < ROTATED:
        low, high = result.reshape(-1, 2, distance * columns.shape[1]).swapaxes(0, 1)
        low[:], high[:], distance = low + high, low - high, 2 * distance
    return result


def _round(values: NDArray[np.float32], bits: int) -> tuple[NDArray[np.float32], NDArray[np.float16]]:
    """Returns codes and scales. A group is a column here, so that its sums run in one order on every host."""

    def codes_at(scales: NDArray[Any]) -> NDArray[np.float32]:
        codes: NDArray[np.float32] = np.rint(values / np.where(scales == 0, 1, scales))
        return codes.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=codes)

    low, high = values.min(axis=0), values.max(axis=0)
    peaks = np.where(high > -low, high, low)
    best, best_fits = peaks * 0, np.zeros_like(peaks)
    importance = (values / peaks) ** 2
    for peak_code in _PEAK_CODES[bits]:
        codes = codes_at(peaks / np.float32(peak_code))
        overlaps = (importance * codes * values).sum(axis=0)
        scales = overlaps / (importance * codes * codes).sum(axis=0)
        fits = scales * overlaps  # by how much the squared error falls below that of no weights at all
        best, best_fits = np.where(fits > best_fits, scales, best), np.maximum(fits, best_fits)
    stored = best.astype(np.float16)
    return codes_at(stored.astype(np.float32)), stored
