"""How each quantization tool lays out a matrix in tensors of its own. The tensors' names and types say which it is."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from baton_common.checkpoint.quantization import CheckpointQuantization
from baton_common.errors import SetupError
from model_engine.weights.array_source import ArraySource
from model_engine.weights.scaled_tensor import Array, ScaledTensor
from model_engine.weights.source import WeightPrecision
from model_engine.weights.weight import Shape

_WORD_BITS = 32
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
_FP4_LEVELS = np.array(WeightPrecision.MXFP4.levels, np.int8)
_FP4_PAIRS = np.stack([np.tile(_FP4_LEVELS, 16), np.repeat(_FP4_LEVELS, 16)], axis=1).view(np.uint16)[:, 0]  # by byte
_EXPERT_BLOCKS = re.compile(r"(.*\bexperts)\.(gate_up|down)_proj_blocks")
_EXPERT_ROWS = {"gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)}, "down": {"down": slice(None)}}


class QuantizedLayouts:
    def __init__(self, source: ArraySource, quantization: CheckpointQuantization) -> None:
        self._source = source
        self._quantization = quantization
        self.parts: set[str] = set()  # the stored tensors that have gone into a `ScaledTensor`

    def tensors_in(self, name: str) -> Iterator[tuple[str, ScaledTensor]]:
        """The tensors whose codes this stored one holds, if any, under the names that they had as floats."""
        module, _, leaf = name.rpartition(".")
        form = self._source.tensors[name].format
        if leaf == "qweight":
            yield f"{module}.weight", (self._awq if self._quantization.method == "awq" else self._gptq)(module)
        elif leaf == "weight_packed":
            yield f"{module}.weight", (self._packed_fp4 if form == "U8" else self._packed_integers)(module)
        elif found := _EXPERT_BLOCKS.fullmatch(name):
            yield from self._mxfp4_experts(found[1], found[2])
        elif form == "I8" or form.startswith("F8"):
            # Despite its name, `scale_inv` too is what the codes are multiplied by.
            scales = [each for each in (f"{name}_scale_inv", f"{name}_scale") if each in self._source.tensors]
            if scales:
                yield name, self._bytes(name, scales[0])

    def _gptq(self, module: str) -> ScaledTensor:
        """Codes are packed along the inputs, as `[words, out]`, and zero points along the outputs."""
        (codes, (words, width)), (zeros, (count, zero_words)) = self._matrices(module, "qweight", "qzeros")
        bits = zero_words * _WORD_BITS // width
        self._expect(bits in (2, 3, 4, 8), f"{module}.qzeros")
        shape = width, words * _WORD_BITS // bits

        def read_zeros() -> Array:
            if not self._quantization.zeros_are_one_less:
                return _fields(zeros(), bits).T
            if bits == 3:
                return np.asarray((_fields(zeros(), bits).T + 1) % 8)
            # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
            return _fields(zeros().view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits).T

        tensor = self._transposed(
            module, shape, count, bits, lambda rows: _fields(codes()[:, rows].T, bits), read_zeros
        )
        return self._in_order(tensor, f"{module}.g_idx", count)

    def _awq(self, module: str) -> ScaledTensor:
        """Codes and zero points are both packed along the outputs, the codes as `[in, words]`."""
        (codes, (depth, words)), (zeros, (count, zero_words)) = self._matrices(module, "qweight", "qzeros")
        self._expect(zero_words == words, f"{module}.qzeros")

        def unpack(packed: Array) -> Array:
            # Transposing the words is eight times less work than transposing their fields.
            fields = _fields(packed.T, 4).reshape(words, -1, 8).transpose(0, 2, 1)
            return fields[:, _AWQ_FIELDS].reshape(8 * words, -1)

        shape = 8 * words, depth
        return self._transposed(module, shape, count, 4, lambda rows: unpack(codes())[rows], lambda: unpack(zeros()))

    def _transposed(
        self,
        module: str,
        shape: Shape,
        count: int,
        bits: int,
        codes: Callable[[slice], Array],
        zeros: Callable[[], Array],
    ) -> ScaledTensor:
        """GPTQ and AWQ have unsigned codes, and scales as `[groups, out]`."""
        scales, stored = self._part(f"{module}.scales")
        self._expect(stored == (count, shape[0]), f"{module}.scales")
        block = self._block(f"{module}.scales", shape, stored[::-1])
        return ScaledTensor(shape, f"INT{bits}", block, codes, lambda: scales().T, zeros, code_range=range(1 << bits))

    def _packed_integers(self, module: str) -> ScaledTensor:
        """compressed-tensors packs signed codes along the inputs and zero points along the outputs, both shifted up."""
        ((codes, (width, words)),) = self._matrices(module, "weight_packed")
        shape = width, int(self._part(f"{module}.weight_shape")[0]()[-1])
        bits = words * _WORD_BITS // max(shape[1], 1)
        self._expect(1 <= bits <= 8, f"{module}.weight_packed")

        def unpack(packed: Array, count: int) -> Array:
            return (_fields(packed, bits)[:, :count] - np.uint8(1 << bits - 1)).view(np.int8)

        tensor = self._scaled(
            f"{module}.weight_scale", shape, f"INT{bits}", lambda rows: unpack(codes()[rows], shape[1])
        )
        tensor = replace(tensor, code_range=range(-(1 << bits - 1), 1 << bits - 1))
        return self._with_zeros(tensor, f"{module}.weight", lambda packed, count: unpack(packed.T, count).T)

    def _packed_fp4(self, module: str) -> ScaledTensor:
        """NVFP4 has scales in FP8, which one more number brings into its range. MXFP4 has exponents."""
        tensor = self._fp4(f"{module}.weight_packed", f"{module}.weight_scale")
        if (name := f"{module}.weight_global_scale") not in self._source.tensors:
            return tensor
        divisor = self._part(name)[0]()
        self._expect(divisor.size == 1 and divisor.item() > 0, name)
        return replace(tensor, factor=1 / float(divisor.item()))

    def _bytes(self, name: str, scale_name: str) -> ScaledTensor:
        """FP8 or int8, under the weight's own name. Experts may be stacked along a first axis."""
        (codes, shape), form = self._part(name), self._source.tensors[name].format
        if form == "I8" and self._quantization.method == "fp8":  # such a checkpoint's integers are pairs of FP4
            return self._fp4(name, scale_name)
        tensor = self._scaled(scale_name, shape, form, lambda rows: codes()[rows])
        return self._with_zeros(replace(tensor, code_range=range(-128, 128) if form == "I8" else None), name)

    def _fp4(self, name: str, scale_name: str) -> ScaledTensor:
        codes, (*rest, pairs) = self._part(name)
        tensor = self._scaled(scale_name, (*rest, 2 * pairs), "FP4", lambda rows: _fp4_levels(codes()[rows]))
        return replace(tensor, is_fp4=True)

    def _mxfp4_experts(self, prefix: str, kind: str) -> Iterator[tuple[str, ScaledTensor]]:
        """gpt-oss stacks its experts as `[experts, out, groups, 16 bytes]`, with rows of gate and up in turn."""
        (blocks, shape), (scales, grid) = (self._part(f"{prefix}.{kind}_proj_{part}") for part in ("blocks", "scales"))
        self._expect(len(grid) == 3 and shape == (*grid, 16), f"{prefix}.{kind}_proj_scales")

        def matrix(expert: int, own: slice) -> ScaledTensor:
            def codes(rows: slice) -> Array:
                return _fp4_levels(blocks()[expert, own][rows]).reshape(-1, size[1])

            size = len(range(grid[1])[own]), 32 * grid[2]
            return ScaledTensor(size, "FP4", (1, 32), codes, lambda: scales()[expert, own], is_fp4=True)

        for expert in range(grid[0]):
            for part, own in _EXPERT_ROWS[kind].items():
                yield f"{prefix}.{expert}.{part}_proj.weight", matrix(expert, own)

    def _scaled(self, scale_name: str, shape: Shape, form: str, codes: Callable[[slice], Array]) -> ScaledTensor:
        scales, stored = self._part(scale_name)
        grid = (*stored, *[1] * (len(shape) - len(stored)))  # one for the tensor, or for each row, may lack axes
        self._expect(len(stored) == len(shape) or grid[0] in (1, shape[0]), scale_name)
        return ScaledTensor(shape, form, self._block(scale_name, shape, grid), codes, lambda: scales().reshape(grid))

    def _with_zeros(
        self, tensor: ScaledTensor, weight: str, unpack: Callable[[Array, int], Array] | None = None
    ) -> ScaledTensor:
        """Adds the zero points and the order of columns that compressed-tensors may keep beside a weight."""
        grid = tuple(-(-size // step) for size, step in zip(tensor.shape, tensor.block, strict=True))
        if (name := f"{weight}_zero_point") in self._source.tensors:
            zeros, is_packed = self._part(name)[0], self._source.tensors[name].format == "I32"

            def read() -> Array:
                stored = unpack(zeros(), grid[0]) if unpack and is_packed else zeros()
                self._expect(stored.size == np.prod(grid), name)
                return stored.reshape(grid)

            tensor = replace(tensor, zeros=read)
        return self._in_order(tensor, f"{weight}_g_idx", grid[-1])

    def _in_order(self, tensor: ScaledTensor, name: str, count: int) -> ScaledTensor:
        if name not in self._source.tensors:
            return tensor
        read, shape = self._part(name)
        if ((groups := read()) == -1).all():  # compressed-tensors' mark for a list that was never filled in
            return tensor
        self._expect(shape == tensor.shape[-1:] and 0 <= groups.min() <= groups.max() < count, name)
        return replace(tensor, column_groups=read)

    def _block(self, scale_name: str, shape: Shape, grid: Shape) -> Shape:
        """The config's block is tried first, since a short last block hides its size from the shapes."""
        self._expect(len(grid) == len(shape) and 0 not in grid, scale_name)
        for rows, columns in self._quantization.blocks:
            block = (*[1] * (len(shape) - 2), rows, columns)
            if grid == tuple(-(-size // step) for size, step in zip(shape, block, strict=False)):
                return block
        self._expect(not np.remainder(shape, grid).any(), scale_name)
        return tuple(size // count for size, count in zip(shape, grid, strict=True))

    def _matrices(self, module: str, *leaves: str) -> list[tuple[Callable[[], Array], Shape]]:
        """Parts that must be matrices of 32-bit words."""
        parts = []
        for name in (f"{module}.{leaf}" for leaf in leaves):
            parts.append(self._part(name))
            stored = self._source.tensors[name]
            self._expect(len(stored.shape) == 2 and 0 not in stored.shape and stored.format == "I32", name)
        return parts

    def _part(self, name: str) -> tuple[Callable[[], Array], Shape]:
        if name not in self._source.tensors:
            raise SetupError(f"The checkpoint has no tensor {name}, which {self._quantization.method} needs.")
        self.parts.add(name)
        return partial(self._source.mapped, name), self._source.tensors[name].shape

    def _expect(self, fits: bool, name: str) -> None:
        if not fits:
            stored, method = self._source.tensors[name], self._quantization.method
            raise SetupError(f"{name}, stored as {stored.format} {stored.shape}, does not fit its weight in {method}.")


def _fields(words: Array, bits: int) -> Array:
    """Unpacks each row's bit fields, one to a byte. They start at the lowest bit, and may straddle words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(data, axis=1, count=8 * data.shape[1] // bits * bits, bitorder="little")
        return np.packbits(stream.reshape(len(data), -1, bits), axis=2, bitorder="little")[..., 0]
    fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), 8 // bits * data.shape[1])


def _fp4_levels(pairs: Array) -> Array:
    return np.ascontiguousarray(_FP4_PAIRS[pairs.view(np.uint8)]).view(np.int8)
