"""Weights in the order that the kernels read them.

A matrix is cut into panels of `PANEL` output columns. A panel of floats holds, for each input feature in turn, its
weight in each of those columns, so a product reads it front to back. In bfloat16 the two halves of that row are
interleaved, which lets a shift and a mask widen them. `kernels.integer_tile` describes a panel of integers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.cpu.target import PANEL
from model_engine.cache.state import Indices
from model_engine.weights import Precision, Weight, Weights
from model_engine.weights.quantization import GROUP, Groups

_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.int16)[:, None]


@dataclass(frozen=True)
class Scales:
    """A small tensor, widened to float32."""

    weight: Weight

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.float32, self.weight.shape))

    def pack(self, source: Weights) -> NDArray[Any]:
        return source.read(self.weight).astype(np.float32)


@dataclass(frozen=True)
class Biases:
    stacked: tuple[Weight, ...]

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.float32, (sum(weight.shape[0] for weight in self.stacked),)))

    def pack(self, source: Weights) -> NDArray[Any]:
        return source.read_biases(self.stacked)


@dataclass(frozen=True)
class Panels:
    """Matrices of one size whose panels alternate, as `[panels, parts, bytes]`. Each part is a stack of weights."""

    parts: tuple[tuple[Weight, ...], ...]
    precision: Precision

    @property
    def width(self) -> int:
        return sum(weight.shape[0] for weight in self.parts[0])

    @property
    def depth(self) -> int:
        return self.parts[0][0].shape[1]

    @property
    def padded_depth(self) -> int:
        return self.depth + (-self.depth % GROUP if self.precision.is_integer else 0)

    @property
    def layout(self) -> np.dtype[Any]:
        scale_bits = self.padded_depth // GROUP * 16 if self.precision.is_integer else 0
        panel_bytes = PANEL * (self.padded_depth * self.precision.bits + scale_bits) // 8
        return np.dtype((np.uint8, (-(-self.width // PANEL), len(self.parts), panel_bytes)))

    def pack(self, source: Weights) -> NDArray[Any]:
        pack_part = self._pack_integers if self.precision.is_integer else self._pack_floats
        return np.stack([pack_part(source, part) for part in self.parts], axis=1)

    def unpack_rows(self, panels: NDArray[np.uint8], rows: Indices) -> NDArray[np.float32]:
        """Rows of the original matrix, so that a tied embedding needs no copy of its own."""
        panel, column = np.divmod(rows, PANEL)
        if self.precision.is_integer:
            groups = panels.reshape(len(panels), self.padded_depth // GROUP, -1)[panel]
            codes = _spread(groups[..., 2 * PANEL :], self.precision).reshape(*groups.shape[:2], -1, PANEL, 2)
            scales, each = groups[..., : 2 * PANEL].view(np.float16), np.arange(len(rows))
            own = Groups(codes[each, :, :, column].reshape(len(rows), -1, GROUP), scales[each, :, column])
            return own.values(self.depth)
        bits = panels.view(self._word).reshape(len(panels), -1, PANEL)[panel, :, np.argsort(self._order)[column]]
        if self.precision is Precision.BFLOAT16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return np.ascontiguousarray(bits.view(self.precision.value), np.float32)

    @property
    def _word(self) -> np.dtype[Any]:
        return np.dtype(f"uint{self.precision.bits}")

    @property
    def _order(self) -> Indices:
        """Which of a panel's columns stands at each place in its rows."""
        columns = np.arange(PANEL)
        return columns.reshape(2, -1).T.flatten() if self.precision is Precision.BFLOAT16 else columns

    def _pack_floats(self, source: Weights, part: tuple[Weight, ...]) -> NDArray[np.uint8]:
        columns = _in_panels([source.read(weight).astype(self.precision.value).view(self._word) for weight in part])
        return _bytes(columns[:, self._order].transpose(0, 2, 1), leading=1)

    def _pack_integers(self, source: Weights, part: tuple[Weight, ...]) -> NDArray[np.uint8]:
        stack = [source.read_groups(weight, self.precision) for weight in part]
        scales = _in_panels([groups.scales for groups in stack]).transpose(0, 2, 1)  # [panels, groups, PANEL]
        pairs = _in_panels([groups.codes for groups in stack]).view(np.uint16).transpose(0, 2, 3, 1)
        codes = _bytes(pairs, leading=2)
        if self.precision is Precision.INT4:
            nibbles = codes.reshape(*codes.shape[:2], -1, 4, PANEL).astype(np.int16) & 15
            codes = _bytes(np.bitwise_or.reduce(nibbles << _NIBBLE_SHIFTS, axis=3), leading=2)
        return _bytes(np.concatenate([_bytes(scales, leading=2), codes], axis=2), leading=1)


def _in_panels(stack: list[NDArray[Any]]) -> NDArray[Any]:
    """`[panels, PANEL, ...]`, with zeros to fill the last one."""
    rest = stack[0].shape[1:]
    padding = np.zeros((-sum(map(len, stack)) % PANEL, *rest), stack[0].dtype)
    return np.concatenate([*stack, padding]).reshape(-1, PANEL, *rest)


def _bytes(array: NDArray[Any], leading: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape[:leading], -1)


def _spread(stored: NDArray[np.uint8], precision: Precision) -> NDArray[np.int8]:
    """One code to a byte."""
    if precision is Precision.INT8:
        return stored.view(np.int8)
    words = stored.view(np.int16).reshape(*stored.shape[:2], -1, 1, PANEL)
    return (words << (12 - _NIBBLE_SHIFTS) >> 12).astype(np.int8)
