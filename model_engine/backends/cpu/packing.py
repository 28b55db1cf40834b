"""Rearranges weights into the order in which the kernels read them.

A matrix is cut into panels of `PANEL` output columns. A panel of floats holds, for each input feature in turn, its
weight in each of those columns, so a matmul reads it front to back. In bfloat16 the two halves of that row are
interleaved, which lets a shift and a mask widen them. The other layouts are described by the kernels that read them:
`kernels.tiles.integers`, `kernels.tiles.k_quants`, `kernels.x86.bfloat16` and `kernels.x86.int8`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.cpu.kernels.tiles.k_quants import block_dtype
from model_engine.backends.cpu.target import PANEL
from model_engine.cache.state import Indices
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import BLOCK, KQuantBlocks, QuantizedGroups

_NIBBLE_SHIFTS = np.arange(0, 16, 4, dtype=np.int16)[:, None]
_AMX_DEPTH = 64  # the most features that one AMX instruction multiplies


@dataclass(frozen=True)
class PackedVector:
    """A small tensor, widened to float32."""

    weight: WeightSpec

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.float32, self.weight.shape))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        return source.read(self.weight).astype(np.float32)


@dataclass(frozen=True)
class PackedBiases:
    stacked: tuple[WeightSpec, ...]

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.float32, (sum(weight.shape[0] for weight in self.stacked),)))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        return source.read_biases(self.stacked)


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix as `[panels, parts, bytes]`. A part is a stack of weights, and only SwiGLU has two: gate and up."""

    parts: tuple[tuple[WeightSpec, ...], ...]
    precision: WeightPrecision
    group: int  # features that share a float16 scale, if they are quantized
    for_dot_products: bool  # laid out for `kernels.x86`

    @property
    def width(self) -> int:
        return sum(weight.shape[0] for weight in self.parts[0])

    @property
    def depth(self) -> int:
        return self.parts[0][0].shape[1]

    @property
    def padded_depth(self) -> int:
        if self.precision.is_quantized:
            return self.depth + -self.depth % min(self.group, _AMX_DEPTH)
        return self.depth + -self.depth % (_AMX_DEPTH // 2 if self.for_dot_products else 1)

    @property
    def groups(self) -> int:
        return -(-self.depth // self.group) if self.precision.is_quantized else 0

    @property
    def layout(self) -> np.dtype[Any]:
        panel_bytes = PANEL * (self.padded_depth * self.precision.bits // 8 + 2 * self.groups)
        return np.dtype((np.uint8, (-(-self.width // PANEL), len(self.parts), panel_bytes)))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        pack_part = self._pack_integers if self.precision.is_integer else self._pack_floats
        return np.stack([pack_part(source, part) for part in self.parts], axis=1)

    def unpack_rows(self, panels: NDArray[np.uint8], rows: Indices) -> NDArray[np.float32]:
        """Rows of the original matrix, so that a tied embedding needs no copy of its own."""
        panel, column = np.divmod(rows, PANEL)
        if self.precision.is_integer:
            return self._unpack_groups(panels[:, 0], panel, column).values(self.depth)
        words = panels.view(self._word).reshape(len(panels), -1, PANEL, self._adjacent)
        bits = words[panel, :, np.argsort(self._order)[column]].reshape(len(rows), -1)[:, : self.depth]
        if self.precision is WeightPrecision.BFLOAT16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return np.ascontiguousarray(bits.view(self.precision.value), np.float32)

    @property
    def _word(self) -> np.dtype[Any]:
        return np.dtype(f"uint{self.precision.bits}")

    @property
    def _adjacent(self) -> int:
        """How many of a column's features lie side by side."""
        return (2 if self.precision.is_integer else 1) * (2 if self.for_dot_products else 1)

    @property
    def _order(self) -> Indices:
        """The order in which a panel's columns are stored in each of its rows."""
        columns, is_interleaved = (
            np.arange(PANEL),
            self.precision is WeightPrecision.BFLOAT16 and not self.for_dot_products,
        )
        return columns.reshape(2, -1).T.flatten() if is_interleaved else columns

    def _pack_floats(self, source: WeightLoader, part: tuple[WeightSpec, ...]) -> NDArray[np.uint8]:
        columns = _in_panels([source.read(weight).astype(self.precision.value).view(self._word) for weight in part])
        if self.for_dot_products:
            columns = np.pad(columns, ((0, 0), (0, 0), (0, self.padded_depth - self.depth))).view(np.uint32)
        return _bytes(columns[:, self._order].transpose(0, 2, 1), leading=1)

    def _pack_integers(self, source: WeightLoader, part: tuple[WeightSpec, ...]) -> NDArray[np.uint8]:
        stack = [source.read_groups(weight, self.precision) for weight in part]
        scales = _in_panels([groups.scales for groups in stack]).transpose(0, 2, 1)  # [panels, groups, PANEL]
        runs = _in_panels([groups.codes for groups in stack]).view(f"uint{8 * self._adjacent}")
        codes = _bytes(runs.transpose(0, 2, 3, 1), leading=2)
        if self.precision is WeightPrecision.INT4 and self.for_dot_products:
            rows = codes.reshape(*codes.shape[:2], -1, 2, 4 * PANEL)
            codes = _bytes(rows[..., 0, :] & 15 | rows[..., 1, :] << 4, leading=2)
        elif self.precision is WeightPrecision.INT4:
            nibbles = codes.reshape(*codes.shape[:2], -1, 4, PANEL).astype(np.int16) & 15
            codes = _bytes(np.bitwise_or.reduce(nibbles << _NIBBLE_SHIFTS, axis=3), leading=2)
        whole_groups = _bytes(np.concatenate([_bytes(scales, leading=2), codes], axis=2), leading=1)
        return whole_groups[:, : self.layout.shape[-1]]

    def _unpack_groups(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> QuantizedGroups:
        """Gathers only those columns' bytes. Reads past a short last group are clamped, and their values unused."""
        group, feature = np.ogrid[: self.groups, : self.group]
        run, within = np.divmod(feature, self._adjacent)
        panel, column = panel[:, None, None], column[:, None, None]
        start = group * PANEL * (2 + self.group * self.precision.bits // 8)
        code, nibble = (run * PANEL + column) * self._adjacent + within, 0  # its index if each code had a byte
        if self.precision is WeightPrecision.INT4 and self.for_dot_products:
            code, nibble = code // (8 * PANEL) * 4 * PANEL + code % (4 * PANEL), code // (4 * PANEL) % 2
        elif self.precision is WeightPrecision.INT4:
            nibble = code // PANEL % 2
            code = code // (4 * PANEL) * 2 * PANEL + code % PANEL * 2 + code // (2 * PANEL) % 2
        codes = panels[panel, np.minimum(start + 2 * PANEL + code, panels.shape[1] - 1)].view(np.int8)
        if self.precision is WeightPrecision.INT4:
            codes = (codes << (4 - 4 * nibble)).astype(np.int8) >> 4
        return QuantizedGroups(codes, panels.view(np.float16)[panel, start // 2 + column][..., 0])


@dataclass(frozen=True)
class PackedKQuantMatrix(PackedMatrix):
    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.uint8, (-(-self.width // PANEL), len(self.parts), self.groups * self._block.itemsize)))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        panels = np.empty((*self.layout.shape[:2], self.groups), self._block)
        for index, part in enumerate(self.parts):
            self._pack_part(source, part, panels[:, index])
        return panels.view(np.uint8)

    def unpack_rows(self, panels: NDArray[np.uint8], rows: Indices) -> NDArray[np.float32]:
        (panel, column), blocks = np.divmod(rows, PANEL), panels[:, 0].view(self._block)
        stored, high = blocks["codes"][panel, :, :, :, column], self.precision.bits - 4  # [rows, blocks, 8, bits, 4]
        quads = np.arange(8)
        codes = stored[..., quads // 2, :] >> (quads % 2 * 4)[:, None] & 15
        if high:
            codes |= (stored[..., 4 + quads * high // 8, :] >> (quads * high % 8)[:, None] & (1 << high) - 1) << 4
        steps, scales = (blocks[name][panel, :, :, column] for name in ("steps", "scales"))
        return KQuantBlocks(codes.reshape(len(rows), -1, BLOCK), scales, steps).values()

    @property
    def _block(self) -> np.dtype[Any]:
        return block_dtype(self.precision.bits)

    def _pack_part(self, source: WeightLoader, part: tuple[WeightSpec, ...], panels: NDArray[Any]) -> None:
        stack = [source.read_blocks(weight) for weight in part]
        panels["steps"] = _in_panels([blocks.steps for blocks in stack]).transpose(0, 2, 3, 1)
        panels["scales"] = _in_panels([blocks.scales for blocks in stack]).transpose(0, 2, 3, 1)
        quads = _in_panels([blocks.codes for blocks in stack]).view(np.uint32)
        quads = quads.reshape(*quads.shape[:3], 8, 8).transpose(0, 2, 3, 4, 1)  # [panels, blocks, runs, quads, PANEL]
        rows, high = panels["codes"].view(np.uint32)[..., 0], self.precision.bits - 4
        rows[:] = 0
        for quad in range(8):
            rows[..., quad // 2, :] |= (quads[..., quad, :] & 0x0F0F0F0F) << quad % 2 * 4
            if high:
                rows[..., 4 + quad * high // 8, :] |= (quads[..., quad, :] & 0x30303030) >> 4 << quad * high % 8


def _in_panels(stack: list[NDArray[Any]]) -> NDArray[Any]:
    """Joins the arrays' rows and cuts them into `[panels, PANEL, ...]`, with zeros to fill the last panel."""
    rest = stack[0].shape[1:]
    padding = np.zeros((-sum(map(len, stack)) % PANEL, *rest), stack[0].dtype)
    return np.concatenate([*stack, padding]).reshape(-1, PANEL, *rest)


def _bytes(array: NDArray[Any], leading: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape[:leading], -1)
