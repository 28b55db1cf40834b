"""Rearranges weights into the order in which the kernels read them.

A matrix is cut into panels of `PANEL` output columns. A panel of floats holds, for each input feature in turn, its
weight in each of those columns, so a matmul reads it front to back. In bfloat16 the two halves of that row are
interleaved, which lets a shift and a mask widen them. The other layouts are described by the kernels that read them:
`shorts`, `integers` and `k_quants` in `kernels.tiles`, and `kernels.x86.bfloat16`.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.settings import CpuIsa
from model_engine.backends.cpu.isa import ISAS
from model_engine.backends.cpu.kernels import tiles
from model_engine.backends.cpu.kernels.tiles.k_quants import block_dtype
from model_engine.backends.cpu.kernels.tiles.shorts import to_shorts
from model_engine.backends.cpu.target import PANEL
from model_engine.cache.state import Indices
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import BLOCK, KQuantBlocks, QuantizedGroups

Stack: TypeAlias = tuple[WeightSpec, ...]  # matrices whose outputs lie side by side

_AMX_BYTES = 64  # of a row of activations, that one AMX instruction multiplies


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
    stacked: Stack

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.float32, (sum(weight.shape[0] for weight in self.stacked),)))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        return source.read_biases(self.stacked)


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix of floats as `[panels, parts, bytes]`. Only SwiGLU has two parts: gate and up."""

    parts: tuple[Stack, ...]
    precision: WeightPrecision

    @property
    def encoding(self) -> int:
        return int(getattr(tiles, self.precision.name))

    @property
    def width(self) -> int:
        return sum(weight.shape[0] for weight in self.parts[0])

    @property
    def depth(self) -> int:
        return self.parts[0][0].shape[1]

    @property
    def padded_depth(self) -> int:
        return self.depth

    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.uint8, (-(-self.width // PANEL), len(self.parts), self._panel_bytes)))

    def pack(self, source: WeightLoader) -> NDArray[Any]:
        panels = np.empty(self.layout.shape, np.uint8)
        for index, part in enumerate(self.parts):
            self._pack_part(source, part, panels[:, index])
        return panels

    def unpack_rows(self, panels: NDArray[np.uint8], rows: Indices) -> NDArray[np.float32]:
        """Rows of the original matrix, so that a tied embedding needs no copy of its own."""
        return np.ascontiguousarray(self._unpack(panels[:, 0], *np.divmod(rows, PANEL))[:, : self.depth], np.float32)

    @property
    def _panel_bytes(self) -> int:
        return PANEL * self.padded_depth * self.precision.bits // 8

    @property
    def _order(self) -> Indices:
        """The order in which a panel's columns are stored in each of its rows."""
        columns = np.arange(PANEL)
        return columns.reshape(2, -1).T.flatten() if self.precision is WeightPrecision.BFLOAT16 else columns

    def _pack_part(self, source: WeightLoader, part: Stack, panels: NDArray[np.uint8]) -> None:
        word = f"uint{self.precision.bits}"
        columns = _in_panels([source.read(weight).astype(self.precision.value).view(word) for weight in part])
        _rows_in(panels, word)[:] = columns[:, self._order].transpose(0, 2, 1)

    def _unpack(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> NDArray[Any]:
        bits = _rows_in(panels, f"uint{self.precision.bits}")[panel, :, np.argsort(self._order)[column]]
        return _from_bfloat16(bits) if self.precision is WeightPrecision.BFLOAT16 else bits.view(self.precision.value)


class PackedPairMatrix(PackedMatrix):
    """Bfloat16, for the instructions that multiply pairs of it."""

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % (_AMX_BYTES // 2)

    def _pack_part(self, source: WeightLoader, part: Stack, panels: NDArray[np.uint8]) -> None:
        self._pack_pairs([source.read(weight).astype(self.precision.value).view(np.uint16) for weight in part], panels)

    def _pack_pairs(self, stack: list[NDArray[Any]], panels: NDArray[np.uint8]) -> None:
        columns = np.pad(_in_panels(stack), ((0, 0), (0, 0), (0, self.padded_depth - self.depth)))
        _rows_in(panels, "uint32")[:] = columns.view(np.uint32).transpose(0, 2, 1)

    def _unpack(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> NDArray[Any]:
        return _from_bfloat16(_rows_in(panels, "uint32")[panel, :, column].view(np.uint16))


class PackedShortMatrix(PackedPairMatrix):
    """Bfloat16, as pairs of 16-bit integers."""

    @property
    def encoding(self) -> int:
        return tiles.INT16

    @property
    def _panel_bytes(self) -> int:
        return 4 * PANEL + super()._panel_bytes

    def _pack_part(self, source: WeightLoader, part: Stack, panels: NDArray[np.uint8]) -> None:
        codes, scales = zip(*(to_shorts(source.read(weight)) for weight in part), strict=True)
        _rows_in(panels, "float32")[:, 0] = _in_panels(list(scales))
        self._pack_pairs(list(codes), panels[:, 4 * PANEL :])

    def _unpack(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> NDArray[Any]:
        words = _rows_in(panels, "float32")[panel, :, column]
        values: NDArray[Any] = words.view(np.int16)[:, 2:] * words[:, :1]
        return values


class PackedGroupMatrix(PackedMatrix):
    """Integers, in groups that share a scale."""

    @property
    def encoding(self) -> int:
        return int(getattr(tiles, f"INT{self.precision.bits}"))

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % min(self.precision.group, _AMX_BYTES)

    @property
    def _panel_bytes(self) -> int:
        return 2 * PANEL * -(-self.depth // self.precision.group) + super()._panel_bytes

    def _pack_part(self, source: WeightLoader, part: Stack, panels: NDArray[np.uint8]) -> None:
        stack = [source.read_groups(weight, self.precision) for weight in part]
        scales = _in_panels([groups.scales for groups in stack]).transpose(0, 2, 1)  # [panels, groups, PANEL]
        codes = _in_panels([groups.codes for groups in stack]).view(np.uint8)
        if levels := self.precision.levels:
            indices = np.zeros(256, np.uint8)
            indices[list(levels)] = range(len(levels))
            codes = indices[codes]
        rows = _code_rows(codes, self.precision.bits)
        panels[:] = _bytes(np.concatenate([_bytes(scales, 2), _bytes(rows, 2)], axis=2), 1)[:, : panels.shape[1]]

    def _unpack(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> NDArray[Any]:
        """Gathers only those columns' words. Reads past a short last group are clamped, and their values unused."""
        bits, size = self.precision.bits, self.precision.group
        group, run, row = np.ogrid[: -(-self.depth // size), : size // 32, :bits]
        panel, column, words = panel[:, None, None, None], column[:, None, None, None], panels.view(np.uint32)
        start = group * (PANEL // 2 + size // 32 * bits * PANEL)  # in words: the scales, then `bits` rows for a run
        at = np.minimum(start + PANEL // 2 + (run * bits + row) * PANEL + column, words.shape[1] - 1)
        stored = _codes_in(words[panel, at], bits)
        codes = np.array(self.precision.levels, np.int8)[stored] if self.precision.levels else stored.view(np.int8)
        return QuantizedGroups(codes, panels.view(np.float16)[panel, 2 * start + column][..., 0, 0]).values(self.depth)


class PackedKQuantMatrix(PackedMatrix):
    @property
    def _panel_bytes(self) -> int:
        return self.depth // BLOCK * block_dtype(self.precision.bits).itemsize

    def _pack_part(self, source: WeightLoader, part: Stack, panels: NDArray[np.uint8]) -> None:
        stack, packed = [source.read_blocks(weight) for weight in part], panels.view(block_dtype(self.precision.bits))
        packed["steps"] = _in_panels([blocks.steps for blocks in stack]).transpose(0, 2, 3, 1)
        packed["scales"] = _in_panels([blocks.scales for blocks in stack]).transpose(0, 2, 3, 1)
        packed["codes"] = _code_rows(_in_panels([blocks.codes for blocks in stack]), self.precision.bits)

    def _unpack(self, panels: NDArray[np.uint8], panel: Indices, column: Indices) -> NDArray[Any]:
        blocks = panels.view(block_dtype(self.precision.bits))
        codes, scales, steps = (blocks[name][panel, ..., column] for name in ("codes", "scales", "steps"))
        return KQuantBlocks(_codes_in(codes, self.precision.bits), scales, steps).values()


def packed_matrix(isa: CpuIsa, parts: tuple[Stack, ...], precision: WeightPrecision) -> PackedMatrix:
    if precision.is_quantized:
        return (PackedKQuantMatrix if precision.is_k_quant else PackedGroupMatrix)(parts, precision)
    kinds = {"bfloat16": PackedPairMatrix, "int16": PackedShortMatrix, "float32": PackedMatrix}
    return kinds[ISAS[isa].bfloat16_as if precision is WeightPrecision.BFLOAT16 else "float32"](parts, precision)


def _code_rows(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Packs `[panels, PANEL, groups, codes]` into `[panels, groups, runs of 32 codes, bits, PANEL]`."""
    quads = codes.view(np.uint32).reshape(*codes.shape[:3], -1, 8).transpose(0, 2, 3, 4, 1)
    if bits == 8:
        return quads
    rows, high = np.zeros((*quads.shape[:3], bits, PANEL), np.uint32), bits - 4
    for quad in range(8):
        rows[..., quad // 2, :] |= (quads[..., quad, :] & 0x0F0F0F0F) << quad % 2 * 4
        if high:
            rows[..., 4 + quad * high // 8, :] |= (quads[..., quad, :] & 0x30303030) >> 4 << quad * high % 8
    return rows


def _codes_in(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """Undoes `_code_rows` for some columns: `[columns, groups, runs, bits]` becomes `[columns, groups, codes]`."""
    quads, high = np.arange(8, dtype=np.uint32), bits - 4
    codes = words if bits == 8 else words[..., quads // 2] >> quads % 2 * 4 & 0x0F0F0F0F
    if 4 < bits < 8:
        codes |= (words[..., 4 + quads * high // 8] >> quads * high % 8 & 0x01010101 * ((1 << high) - 1)) << 4
    return _bytes(codes, 2)


def _rows_in(panels: NDArray[np.uint8], word: str) -> NDArray[Any]:
    return panels.view(word).reshape(len(panels), -1, PANEL)


def _from_bfloat16(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _in_panels(stack: list[NDArray[Any]]) -> NDArray[Any]:
    """Joins the arrays' rows and cuts them into `[panels, PANEL, ...]`, with zeros to fill the last panel."""
    rest = stack[0].shape[1:]
    padding = np.zeros((-sum(map(len, stack)) % PANEL, *rest), stack[0].dtype)
    return np.concatenate([*stack, padding]).reshape(-1, PANEL, *rest)


def _bytes(array: NDArray[Any], leading: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8).reshape(*array.shape[:leading], -1)
