"""Turns a matrix product into instructions: the kernel for its weights and the node's ISA, and its input's rounding."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from common.settings import CpuIsa
from model_engine.backends.cpu.kernels import matmul, rowwise, tile
from model_engine.backends.cpu.packed_file import Packed
from model_engine.backends.cpu.packing import Panels
from model_engine.backends.cpu.program import Symbol
from model_engine.weights import Precision

_ENCODINGS = {
    Precision.BFLOAT16: tile.BFLOAT16,
    Precision.FLOAT16: tile.FLOAT16,
    Precision.FLOAT32: tile.FLOAT32,
    Precision.INT8: tile.INT8,
    Precision.INT4: tile.INT4,
}


class Gated(NamedTuple):
    """SwiGLU's result. It is the widest of all, so it waits for the product that reads it to name the form it needs."""

    product: "Product"
    x: Symbol


@dataclass(frozen=True)
class Product:
    """A matrix in one or more pieces, which divide its input features. Each piece adds to the sums of those before."""

    pieces: list[tuple[Panels, Packed]]
    biases: Packed | None
    isa: CpuIsa

    def __call__(self, x: Symbol | Gated, residual: Symbol | None = None, *, rounds_out: bool = False) -> Symbol:
        x, width = self._input(x), self.pieces[0][0].width
        out = residual or x.trace.symbol(_bfloat16_width(width) if rounds_out else width)
        skipped = 0
        for panels, packed in self.pieces:
            count, parts, panel_bytes = packed.array.shape
            biases = None if skipped else self.biases
            operands = {
                "panels": packed.array,
                "encoding": _ENCODINGS[panels.precision],
                "group": panels.group,
                "parts": parts,
                "panel_bytes": panel_bytes,
                "out": out.place,
                "width": width,
                "adds_to_out": residual is not None or skipped > 0,
                "biases": biases.array if biases else 0,
                "is_biased": biases is not None,
            }
            if panels.for_dot_products:
                self._add_dot_products(x, skipped, panels, operands | {"rounds_out": rounds_out}, count)
            else:
                _add_baseline(x, panels, operands, count)
            skipped += panels.depth
        return out

    def _add_dot_products(self, x: Symbol, skipped: int, panels: Panels, operands: dict[str, Any], units: int) -> None:
        from model_engine.backends.cpu.kernels.x86 import matmul as x86

        x, floats = (_in_int8(x, skipped, panels), 0) if panels.precision.is_integer else (x, skipped // 2)
        product = x86.Product(x.place, x.width, floats, panels.padded_depth, amx=self.isa is CpuIsa.AMX, **operands)
        x.trace.add(x86.multiply, product, units=units)

    @property
    def _takes_bfloat16(self) -> bool:
        panels = self.pieces[0][0]
        return panels.for_dot_products and panels.precision is Precision.BFLOAT16

    def _input(self, x: Symbol | Gated) -> Symbol:
        if isinstance(x, Gated) and self._takes_bfloat16 and x.product._takes_bfloat16:
            return x.product(x.x, rounds_out=True)
        x = x.product(x.x) if isinstance(x, Gated) else x
        assert x.width == sum(panels.depth for panels, _ in self.pieces)
        return _in_bfloat16(x) if self._takes_bfloat16 else x


def _add_baseline(x: Symbol, panels: Panels, operands: dict[str, Any], units: int) -> None:
    x = _in_int16(x, panels.padded_depth) if panels.precision.is_integer else x
    x.trace.add(matmul.multiply, matmul.Product(x.place, x.width, **operands), units=units)


def _bfloat16_width(features: int) -> int:
    return -(-features // 32) * 16


def _in_bfloat16(x: Symbol) -> Symbol:
    from model_engine.backends.cpu.kernels.x86.bfloat16 import Rounding, round_to_bfloat16

    out = x.trace.symbol(_bfloat16_width(x.width))
    x.trace.add(round_to_bfloat16, Rounding(x.place, x.width, out.place, out.width), units_per_row=1)
    return out


def _in_int8(x: Symbol, skipped: int, panels: Panels) -> Symbol:
    from model_engine.backends.cpu.kernels.x86.int8 import Quantizing, quantize_to_int8

    out, features = x.trace.symbol(panels.padded_depth // 4 + 2 * panels.groups), (skipped, panels.depth)
    operands = Quantizing(x.place, x.width, *features, panels.padded_depth, panels.group, out.place, out.width)
    x.trace.add(quantize_to_int8, operands, units_per_row=1)
    return out


def _in_int16(x: Symbol, codes: int) -> Symbol:
    out = x.trace.symbol(codes // 2 + 1)
    x.trace.add(rowwise.quantize, rowwise.Rounding(x.place, x.width, out.place, out.width), units_per_row=1)
    return out
