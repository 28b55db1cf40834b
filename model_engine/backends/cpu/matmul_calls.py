"""Turns a matmul into kernel calls: one that rounds or quantizes its input, and one for each of its submatrices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from baton_common.settings import CpuIsa
from model_engine.backends.cpu.isa import ISAS, kernel_module
from model_engine.backends.cpu.kernels import tiles
from model_engine.backends.cpu.kernels.input_quantization import QuantizeArgs, quantize
from model_engine.backends.cpu.kernels.matmul import MatmulArgs
from model_engine.backends.cpu.kernels.workspace import scale_index
from model_engine.backends.cpu.packed_file import PackedFileEntry
from model_engine.backends.cpu.packing import PackedMatrix, PackedPairMatrix, Stack
from model_engine.backends.cpu.program import KernelCall, SymbolicTensor
from model_engine.weights import WeightPrecision, WeightSpec
from model_engine.weights.quantization import BLOCK

# For quantized inputs: how many features share an offset, and the factor that turns their codes' sum into it.
_OFFSETS = {WeightPrecision.Q4_K: (32, -1), WeightPrecision.Q5_K: (32, -1), WeightPrecision.Q6_K: (16, -32)}
_MAX_DEPTH = 2048


class KernelCallWeights(NamedTuple):
    """The part of a matrix that one kernel call multiplies by."""

    matrix: PackedMatrix
    skipped: int = 0  # its first input feature
    column: int = 0  # its first output column
    continues: bool = False  # its result is added to that of the features before


def split_matrix(
    stacked: Stack, precision_of: Callable[[WeightSpec], WeightPrecision], matrix_of: Callable[[Stack], PackedMatrix]
) -> Iterator[KernelCallWeights]:
    """Splits by precision if all are quantized, and by depth so that the cache holds many rows of input."""
    stacks, column = [stacked], 0
    if all(precision_of(weight).is_quantized for weight in stacked):
        stacks = [tuple(alike) for _, alike in groupby(stacked, precision_of)]
    for stack in stacks:
        whole = matrix_of(stack)
        # An LM head is wider than it is deep, and so stays whole, which lets a tied embedding use the same array.
        count = -(-whole.depth // _MAX_DEPTH) if type(whole) is not PackedMatrix and whole.depth > whole.width else 1
        features, size = range(whole.depth), -(-whole.depth // (count * BLOCK)) * BLOCK
        for at in features[::size]:
            part = matrix_of(tuple(weight.columns(features[at : at + size]) for weight in stack))
            yield KernelCallWeights(part, at, column, continues=at > 0)
        column += whole.width


class PendingSwiglu(NamedTuple):
    """A SwiGLU that is traced only by the matmul that reads it, so that its wide result can be written as bfloat16."""

    matmul: "CpuLinear"
    x: SymbolicTensor


@dataclass(frozen=True)
class CpuLinear:
    submatrices: dict[KernelCallWeights, PackedFileEntry]
    biases: PackedFileEntry | None
    isa: CpuIsa

    def __call__(
        self, x: SymbolicTensor | PendingSwiglu, residual: SymbolicTensor | None = None, *, rounds_out: bool = False
    ) -> SymbolicTensor:
        if isinstance(x, PendingSwiglu):
            is_rounded = self.takes_bfloat16 and x.matmul.takes_bfloat16
            inputs = self.inputs(x.matmul(x.x, rounds_out=is_rounded), is_rounded=is_rounded)
        else:
            inputs = self.inputs(x)
        out = residual or self.output(inputs[0], rounds_out=rounds_out)
        out.trace.calls += self.calls(inputs, out, adds_to_out=residual is not None, rounds_out=rounds_out)
        return out

    @cached_property
    def takes_bfloat16(self) -> bool:
        return all(type(each.matrix) is PackedPairMatrix for each in self.submatrices)

    def inputs(self, x: SymbolicTensor, *, is_rounded: bool = False) -> list[SymbolicTensor]:
        """The input in the form that each submatrix takes. Those that lie side by side can often share one."""
        assert is_rounded or x.width == max(each.skipped + each.matrix.depth for each in self.submatrices)
        x = _in_bfloat16(x, self.isa) if self.takes_bfloat16 and not is_rounded else x
        quantized = cache(partial(_quantized, x))
        return [
            x if matrix.encoding < tiles.INT16 else quantized(_input_form(matrix, skipped))
            for matrix, skipped, *_ in self.submatrices
        ]

    def output(self, like: SymbolicTensor, *, rounds_out: bool = False) -> SymbolicTensor:
        width = max(each.column + each.matrix.width for each in self.submatrices)
        return like.trace.tensor(_bfloat16_width(width) if rounds_out else width, like.height)

    def calls(
        self, inputs: list[SymbolicTensor], out: SymbolicTensor, *, adds_to_out: bool = False, rounds_out: bool = False
    ) -> Iterator[KernelCall]:
        for x, ((matrix, skipped, column, continues), packed) in zip(inputs, self.submatrices.items(), strict=True):
            count, parts, panel_bytes = packed.array.shape
            biases = None if continues else self.biases
            args = MatmulArgs(
                x=x.offset,
                x_width=x.width,
                skipped=skipped // (1 + self.takes_bfloat16) if matrix.encoding < tiles.INT16 else 0,
                depth=matrix.padded_depth,
                panels=packed.array,
                encoding=matrix.encoding,
                group=matrix.precision.group,
                levels=np.array(matrix.precision.levels, np.int8),
                dot=ISAS[self.isa].dot,
                parts=parts,
                panel_bytes=panel_bytes,
                out=out.offset,
                out_width=out.width,
                column=column,
                width=matrix.width,
                adds_to_out=adds_to_out or continues,
                biases=biases.array if biases else 0,
                is_biased=biases is not None,
                rounds_out=rounds_out,
                amx=self.isa is CpuIsa.AMX,
            )
            yield KernelCall(kernel_module("matmul", self.isa, matrix.precision).multiply, args, units=count)


def _bfloat16_width(features: int) -> int:
    return -(-features // 32) * 16


def _in_bfloat16(x: SymbolicTensor, isa: CpuIsa) -> SymbolicTensor:
    x86 = kernel_module("matmul", isa, WeightPrecision.BFLOAT16)
    out = x.trace.tensor(_bfloat16_width(x.width), x.height)
    args = x86.Bfloat16CastArgs(x.offset, x.width, out.offset, out.width)
    x.trace.add(x86.round_to_bfloat16, args, units_per_row=x.height)
    return out


def _input_form(matrix: PackedMatrix, skipped: int) -> QuantizeArgs:
    """How the matrix's kernel wants its input in integers, with the tensors' places left blank."""
    depth, group = matrix.padded_depth, matrix.precision.group
    run, factor = _OFFSETS.get(matrix.precision, (group, -128))
    width = scale_index(depth, -(-depth // group), group // run) if group else depth // 2 + 1
    return QuantizeArgs(0, 0, skipped, matrix.depth, depth, matrix.precision.is_rotated, group, run, factor, 0, width)


def _quantized(x: SymbolicTensor, form: QuantizeArgs) -> SymbolicTensor:
    out = x.trace.tensor(form.out_width, x.height)
    x.trace.add(quantize, form._replace(x=x.offset, width=x.width, out=out.offset), units_per_row=x.height)
    return out
