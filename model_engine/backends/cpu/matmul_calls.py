"""Turns a matrix product into instructions: the kernel for its weights and the node's ISA, and its input's rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from baton_common.settings import CpuIsa
from model_engine.backends.cpu.kernels import input_quantization, matmul
from model_engine.backends.cpu.kernels.tiles import floats
from model_engine.backends.cpu.packed_file import PackedArray
from model_engine.backends.cpu.packing import PackedMatrix
from model_engine.backends.cpu.program import SymbolicTensor
from model_engine.weights import Precision, Weight
from model_engine.weights.quantization import BLOCK, LONG_GROUP

_ENCODINGS = {
    Precision.BFLOAT16: floats.BFLOAT16,
    Precision.FLOAT16: floats.FLOAT16,
    Precision.FLOAT32: floats.FLOAT32,
    Precision.INT8: floats.INT8,
    Precision.INT4: floats.INT4,
    Precision.Q4_K: floats.Q4_K,
    Precision.Q5_K: floats.Q5_K,
    Precision.Q6_K: floats.Q6_K,
}
# How many features share an offset, and what their sum is multiplied by to give it.
_OFFSETS = {Precision.Q4_K: (32, -1), Precision.Q5_K: (32, -1), Precision.Q6_K: (16, -32)}
_PIECE_DEPTH = 2048


class MatmulPart(NamedTuple):
    """The part of a matrix that one instruction multiplies by."""

    panels: PackedMatrix
    skipped: int = 0  # input features before its own. Unless there are none, it adds to the sums of those.
    column: int = 0


def matmul_parts(
    stacked: tuple[Weight, ...], panels_of: Callable[[tuple[Weight, ...]], PackedMatrix]
) -> Iterator[MatmulPart]:
    """Quantized matrices keep each their own type. Deep ones are cut, so that the cache holds many rows of input."""
    stacks, column = [stacked], 0
    if all(panels_of((weight,)).precision.is_quantized for weight in stacked):
        stacks = [tuple(alike) for _, alike in groupby(stacked, lambda weight: panels_of((weight,)).precision)]
    for stack in stacks:
        whole = panels_of(stack)
        # An output head is wider than it is deep, and so stays whole, to serve as the embedding too.
        count = -(-whole.depth // _PIECE_DEPTH) if whole.for_dot_products and whole.depth > whole.width else 1
        features, size = range(whole.depth), -(-whole.depth // (count * BLOCK)) * BLOCK
        for at in features[::size]:
            yield MatmulPart(panels_of(tuple(weight.columns(features[at : at + size]) for weight in stack)), at, column)
        column += whole.width


class PendingSwiglu(NamedTuple):
    """SwiGLU's result. It is the widest of all, so it waits for the product that reads it to name the form it needs."""

    product: "Matmul"
    x: SymbolicTensor


@dataclass(frozen=True)
class Matmul:
    pieces: dict[MatmulPart, PackedArray]
    biases: PackedArray | None
    isa: CpuIsa

    def __call__(
        self, x: SymbolicTensor | PendingSwiglu, residual: SymbolicTensor | None = None, *, rounds_out: bool = False
    ) -> SymbolicTensor:
        x, width = self._input(x), max(piece.column + piece.panels.width for piece in self.pieces)
        out = residual or x.trace.symbol(_bfloat16_width(width) if rounds_out else width)
        for (panels, skipped, column), packed in self.pieces.items():
            count, parts, panel_bytes = packed.array.shape
            own, biases = _quantized(x, skipped, panels), None if skipped else self.biases
            operands = matmul.MatmulArgs(
                x=own.place,
                x_width=own.width,
                skipped=skipped // 2 if own is x else 0,
                depth=panels.padded_depth,
                panels=packed.array,
                encoding=_ENCODINGS[panels.precision],
                group=panels.group,
                parts=parts,
                panel_bytes=panel_bytes,
                out=out.place,
                out_width=out.width,
                column=column,
                width=panels.width,
                adds_to_out=residual is not None or skipped > 0,
                biases=biases.array if biases else 0,
                is_biased=biases is not None,
                rounds_out=rounds_out,
                amx=self.isa is CpuIsa.AMX,
            )
            kernel = matmul.multiply
            if panels.for_dot_products:
                from model_engine.backends.cpu.kernels.x86.matmul import multiply as kernel
            x.trace.add(kernel, operands, units=count)
        return out

    @property
    def _takes_bfloat16(self) -> bool:
        return all(panels.for_dot_products and panels.precision is Precision.BFLOAT16 for panels, *_ in self.pieces)

    def _input(self, x: SymbolicTensor | PendingSwiglu) -> SymbolicTensor:
        if isinstance(x, PendingSwiglu) and self._takes_bfloat16 and x.product._takes_bfloat16:
            return x.product(x.x, rounds_out=True)
        x = x.product(x.x) if isinstance(x, PendingSwiglu) else x
        assert x.width == max(piece.skipped + piece.panels.depth for piece in self.pieces)
        return _in_bfloat16(x) if self._takes_bfloat16 else x


def _bfloat16_width(features: int) -> int:
    return -(-features // 32) * 16


def _in_bfloat16(x: SymbolicTensor) -> SymbolicTensor:
    from model_engine.backends.cpu.kernels.x86.bfloat16 import Bfloat16CastArgs, round_to_bfloat16

    out = x.trace.symbol(_bfloat16_width(x.width))
    x.trace.add(round_to_bfloat16, Bfloat16CastArgs(x.place, x.width, out.place, out.width), units_per_row=1)
    return out


def _quantized(x: SymbolicTensor, skipped: int, panels: PackedMatrix) -> SymbolicTensor:
    """As those weights need it."""
    if not panels.precision.is_quantized:
        return x
    depth, (run, factor) = panels.padded_depth, _OFFSETS.get(panels.precision, (panels.group, -128))
    if panels.precision.is_integer and not panels.for_dot_products:
        group, out = 0, x.trace.symbol(depth // 2 + 1)
    else:
        group, out = panels.group, x.trace.symbol(depth // 4 + panels.groups * (1 + panels.group // run))
    rotates = panels.precision.is_integer and panels.group == LONG_GROUP
    how = skipped, panels.depth, depth, rotates, group, run, factor
    x.trace.add(
        input_quantization.quantize,
        input_quantization.QuantizeArgs(x.place, x.width, *how, out.place, out.width),
        units_per_row=1,
    )
    return out
