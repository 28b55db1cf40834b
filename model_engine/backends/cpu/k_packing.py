"""K-quants in the order that `kernels.k_quants` reads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_engine.backends.cpu.packing import Panels, in_panels
from model_engine.backends.cpu.target import PANEL
from model_engine.cache.state import Indices
from model_engine.weights import Precision, Weight, Weights
from model_engine.weights.quantization import BLOCK, Blocks


@dataclass(frozen=True)
class BlockPanels(Panels):
    @property
    def layout(self) -> np.dtype[Any]:
        return np.dtype((np.uint8, (-(-self.width // PANEL), len(self.parts), self.groups * self._block.itemsize)))

    def pack(self, source: Weights) -> NDArray[Any]:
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
        return Blocks(codes.reshape(len(rows), -1, BLOCK), scales, steps).values()

    @property
    def _block(self) -> np.dtype[Any]:
        steps = 1 if self.precision is Precision.Q6_K else 2
        codes = 8, self.precision.bits, PANEL, 4
        return np.dtype([("steps", "f2", (steps, PANEL)), ("scales", "i1", (16, PANEL)), ("codes", "u1", codes)])

    def _pack_part(self, source: Weights, part: tuple[Weight, ...], panels: NDArray[Any]) -> None:
        stack = [source.read_blocks(weight) for weight in part]
        panels["steps"] = in_panels([blocks.steps for blocks in stack]).transpose(0, 2, 3, 1)
        panels["scales"] = in_panels([blocks.scales for blocks in stack]).transpose(0, 2, 3, 1)
        quads = in_panels([blocks.codes for blocks in stack]).view(np.uint32)
        quads = quads.reshape(*quads.shape[:3], 8, 8).transpose(0, 2, 3, 4, 1)  # [panels, blocks, runs, quads, PANEL]
        rows, high = panels["codes"].view(np.uint32)[..., 0], self.precision.bits - 4
        rows[:] = 0
        for quad in range(8):
            rows[..., quad // 2, :] |= (quads[..., quad, :] & 0x0F0F0F0F) << quad % 2 * 4
            if high:
                rows[..., 4 + quad * high // 8, :] |= (quads[..., quad, :] & 0x30303030) >> 4 << quad * high % 8
