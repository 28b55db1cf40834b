"""Group-wise quantization: weights as small integers, with one scale for each group of adjacent weights in a row.

Each group's sum costs time to scale, so Baton's own integers have long groups. Activations are quantized in the same
groups, where one outlier would flatten the rest. So both sides are first rotated by a Hadamard matrix, which spreads an
outlier over its neighbours and leaves their product as it was (as in QuaRot; Ashkboos et al., 2024). Rotated weights
are close to a normal distribution, so in five and four bits they take the levels that suit it best (Max, 1960).
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # as in GGUF's Q8_0 and Q4_0
BLOCK = 256  # the weights in a block of a K-quant
LONG_GROUP = 256  # for Baton's own integers
FP8_GROUP = 128  # as in DeepSeek-V3
ROTATED = 64  # the size of the Hadamard matrix

_BATCH_WEIGHTS = 1 << 16  # quantized at a time, so that the passes over them stay in the cache
_MAGNITUDES = {4: (6, 18, 31, 44, 58, 75, 96, 127), 5: (3, 8, 13, 18, 24, 29, 35, 41, 47, 54, 61, 70, 79, 90, 105, 127)}
NORMAL_LEVELS = {bits: (*(-each for each in half[::-1]), *half) for bits, half in _MAGNITUDES.items()}
_DEVIATIONS = {4: 46.5, 5: 39.0}  # of the normal distribution that those levels are made for
_STRETCHES = 0.93, 1.0, 1.08  # tried for each group, since a sample is never quite that distribution
_HEAVY = 4  # times the usual largest weight of an input feature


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

    def factors(self) -> NDArray[np.float32]:
        """`[rows, blocks, 1 or 2, groups]`: each group's scale, and then its min."""
        return self.steps[..., None].astype(np.float32) * self.scales.reshape(*self.steps.shape, -1).astype(np.float32)

    def values(self) -> NDArray[np.float32]:
        (rows, blocks, kinds), factors = self.steps.shape, self.factors()[..., None]
        codes, scales = self.codes.reshape(rows, blocks, 16 // kinds, -1).astype(np.float32), factors[:, :, 0]
        values: NDArray[np.float32] = scales * codes - factors[:, :, 1] if kinds == 2 else scales * (codes - 32)
        return values.reshape(rows, -1)


def quantize(matrix: NDArray[Any], bits: int) -> QuantizedGroups:
    """Rotates and rounds a matrix to Baton's own integers. A short group is padded with zeros."""
    depth = matrix.shape[1]
    matrix, count = np.pad(matrix, ((0, 0), (0, -depth % LONG_GROUP))), -(-_BATCH_WEIGHTS // depth)
    shape, peaks = (len(matrix), matrix.shape[1] // LONG_GROUP), np.zeros(matrix.shape[1], np.float32)
    codes, scales = np.empty((*shape, LONG_GROUP), np.int8), np.empty(shape, np.float16)
    with np.errstate(all="ignore"):  # a weight that is not finite gives a scale that is not, and is noticed in use
        for start in range(0, len(matrix), count):
            batch = slice(start, start + count)
            rows = matrix[batch].astype(np.float32)
            np.maximum(peaks, np.abs(rows).max(axis=0), out=peaks)
            columns = _rotated(rows.reshape(-1, LONG_GROUP).T)  # so that a group's sums run in one order on every host
            rounded = _round_evenly(columns) if bits == 8 else _round_to_levels(columns, bits)
            codes[batch].reshape(-1, LONG_GROUP).T[:], scales[batch].reshape(-1)[:] = rounded
        heavy = _HEAVY * np.median(peaks[:depth])
        for start in range(0, depth, ROTATED):
            run, (group, at) = slice(start, start + ROTATED), divmod(start, LONG_GROUP)
            if peaks[run].max() > heavy:
                spared = _round_sparing(matrix[:, run], int(peaks[run].argmax()), scales[:, group], bits)
                codes[:, group, at : at + ROTATED] = spared
    return QuantizedGroups(codes, scales)


def hadamard_matrix() -> NDArray[np.float32]:
    return _rotated(np.eye(ROTATED, dtype=np.float32))


def _rotated(columns: NDArray[Any]) -> NDArray[Any]:
    """Applies the Hadamard rotation to each column. It is its own inverse."""
    result: NDArray[Any] = np.multiply(columns, np.float32(ROTATED**-0.5), order="C")
    distance = 1
    while distance < ROTATED:
        low, high = result.reshape(-1, 2, distance * columns.shape[1]).swapaxes(0, 1)
        low[:], high[:], distance = low + high, low - high, 2 * distance
    return result


def _round_evenly(values: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float16]]:
    scales = (np.abs(values).max(axis=0) / 127).astype(np.float16)
    return np.rint(values / np.where(scales == 0, 1, scales)).clip(-127, 127), scales


def _round_to_levels(values: NDArray[np.float32], bits: int) -> tuple[NDArray[np.float32], NDArray[np.float16]]:
    """Keeps the codes that point closest to the weights' direction.

    Their scale gives the weights back in full along that direction. That of least squares would shrink every layer.
    """
    nearest, is_used = _nearest_levels(bits), values != 0
    energies = (values * values).sum(axis=0)
    half_steps = values * (
        np.float32(2 * _DEVIATIONS[bits]) / np.sqrt(energies / is_used.sum(axis=0, dtype=np.float32))
    )

    def codes_at(stretches: Any) -> NDArray[np.float32]:
        codes: NDArray[np.float32] = nearest.take((half_steps * stretches + 256).astype(np.int32), mode="clip")
        return codes

    def fit(codes: NDArray[np.float32]) -> Any:
        return (codes * values).sum(axis=0) / np.sqrt((codes * codes * is_used).sum(axis=0))

    best = np.argmax([fit(codes_at(stretch)) for stretch in _STRETCHES], axis=0)
    codes = codes_at(np.array(_STRETCHES, np.float32)[best])
    return codes, np.where(energies == 0, 0, energies / (codes * values).sum(axis=0)).astype(np.float16)


def _round_sparing(run: NDArray[Any], feature: int, scales: NDArray[np.float16], bits: int) -> NDArray[np.float32]:
    """Rounds a rotated run of features again, so that its errors cancel in that one feature.

    A feature with a huge weight tends to carry huge activations (Yu et al., 2024), which multiply its errors in every
    row. The codes are chosen in turn, and those that remain each make up for their share of the error so far.
    """
    signs, nearest = np.sign(hadamard_matrix()[feature]), _nearest_levels(bits)
    values = _rotated(run.astype(np.float32).T) / np.where(scales == 0, 1, scales).astype(np.float32)
    codes, error = np.empty((ROTATED, len(run)), np.float32), np.zeros(len(run), np.float32)
    for at, sign in enumerate(signs):
        wanted = values[at] - sign * error / (ROTATED - at)
        codes[at] = nearest.take((2 * wanted + 256).astype(np.int32), mode="clip")
        error += sign * (codes[at] - values[at])
    return codes.T


@cache
def _nearest_levels(bits: int) -> NDArray[np.float32]:
    """The nearest level to each half of a whole number from -128 on."""
    levels = np.array(NORMAL_LEVELS.get(bits, range(-127, 128)), np.float32)
    nearest: NDArray[np.float32] = levels[np.abs(np.arange(-127.75, 128, 0.5)[:, None] - levels).argmin(axis=1)]
    return nearest
