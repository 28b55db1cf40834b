"""Checks the kernels at start-up, at the sizes of the node's model: against the reference, and for batch invariance.

Drivers, GPUs and Triton's versions differ, and a kernel that is compiled wrongly still gives fluent text. The checks
run on several threads, so that the kernels are compiled side by side.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_common.errors import first_line
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.system.host import usable_cores
from model_engine.backends import BrokenKernel
from model_engine.backends.batch import Batch
from model_engine.backends.cuda.attention_plan import SPLIT_KEYS
from model_engine.backends.cuda.device_batch import DeviceBatch
from model_engine.backends.cuda.formats import MatrixFormat, MatrixSpec
from model_engine.backends.cuda.kernels import experts, kv_copy, matmul, recurrence, sampling
from model_engine.backends.cuda.kernels import logits as logits_kernels
from model_engine.backends.cuda.kernels.attention import PagedAttention
from model_engine.backends.cuda.kernels.jit import new_rows
from model_engine.backends.cuda.kernels.matmul import Matrix
from model_engine.backends.cuda.kernels.rowwise import KernelActivation
from model_engine.backends.cuda.matrices import UnpackedMatrix, private_matrix
from model_engine.backends.cuda.tiles import MatmulShape, Tile, keep_to_one_tile
from model_engine.backends.cuda.transfers import use_device
from model_engine.backends.interface import ActivationKind, AttentionOptions, ExpertShard, Routing
from model_engine.backends.reference import activated, mixers
from model_engine.backends.reference.routing import route
from model_engine.cache.state import LayerCacheSpec
from model_engine.sampling import sampler
from model_engine.sampling.logits_processors import LogitsEdits, TokenAmounts

logger = logging.getLogger(__name__)

_TOLERANCE = 0.02
_VARIES = "gives a row other bits in another batch"
_WIDTH = 256  # a matrix is checked with only this many rows, and its remainder


class KernelCheck(Protocol):
    @property
    def name(self) -> str: ...

    def fault(self, device: torch.device) -> str | None: ...


def run_all(checks: Sequence[KernelCheck], device: torch.device) -> None:
    """Raises `BrokenKernel` unless all pass."""

    def fault_of(check: KernelCheck) -> str | None:
        try:
            use_device(device)
            return check.fault(device)
        except Exception as error:  # Triton's compiler and its launcher raise many unrelated types
            return f"cannot run here ({first_line(error)}; Triton needs gcc and Python.h)"

    with ThreadPoolExecutor(usable_cores() if device.type == "cuda" else 1) as threads:
        faults = {
            (check.name, fault) for check, fault in zip(checks, threads.map(fault_of, checks), strict=True) if fault
        }
    if faults == {(MatmulCheck.name, _VARIES)}:
        logger.warning(
            "matmul tiles of different shapes give different bits on this GPU, so one serves all, more slowly"
        )
        keep_to_one_tile()
    elif faults:
        raise BrokenKernel("the cuda kernel for {} {}".format(*min(faults)))


@dataclass(frozen=True)
class RandomMatrix:
    format: MatrixFormat
    width: int
    depth: int
    is_biased: bool = False

    @classmethod
    def like(cls, spec: MatrixSpec, count: int = 1) -> Self:
        """Like one of the `count` matrices in that stack."""
        width, form = spec.width // count, spec.format
        depth = form.padded(spec.depth) if form.precision.is_rotated else spec.depth
        return cls(form, min(width, _WIDTH + width % _WIDTH), depth, "biases" in spec.planes)

    def create(self, device: torch.device, count: int = 1) -> tuple[Matrix, Callable[[Tensor], Tensor]]:
        """A stack of that many, and a plain function that multiplies by it."""
        form, (stored, values) = self.format, self._weights((count * self.width, self.depth))
        biases = _random(device)(len(values)) if self.is_biased else None
        weights = torch.from_numpy(values).to(device, getattr(torch, form.dtype)).float()
        matrix = private_matrix(form, stored, device)._replace(biases=biases)
        return matrix, lambda x: torch.nn.functional.linear(x.float(), weights, biases)

    def _weights(self, shape: tuple[int, int]) -> tuple[UnpackedMatrix, NDArray[np.float32]]:
        """As they are stored, and their values."""
        form, numbers, spread = self.format, np.random.default_rng(0), np.float32(self.depth**-0.5)
        if not form.bits:
            return UnpackedMatrix(values := spread * numbers.standard_normal(shape, np.float32)), values
        codes: NDArray[Any] = numbers.integers(0, 1 << form.bits, shape, np.uint8)
        if form.is_fp8:
            levels = torch.from_numpy(codes := codes & 0xF7).view(torch.float8_e4m3fn).float().numpy()  # and no NaN
        elif form.bits == 8:
            levels = (codes := codes.view(np.int8)).astype(np.float32)
        else:
            levels = np.array(form.levels or range(-form.zero, (1 << form.bits) - form.zero), np.float32)[codes]
        group = np.arange(self.depth) // form.group
        scales = (spread / levels.std() * numbers.uniform(0.5, 1, (len(codes), group[-1] + 1))).astype(np.float16)
        mins = (form.has_mins * levels.mean() * scales).astype(np.float16)
        return UnpackedMatrix(codes, scales, mins if form.has_mins else None), levels * scales[:, group] - mins[
            :, group
        ]


@dataclass(frozen=True)
class MatmulCheck:
    """One tile must be right, and give the very bits of another."""

    matrix: RandomMatrix
    gate: ActivationKind | None
    tiles: tuple[Tile, Tile]
    name = "matmuls"

    @classmethod
    def of(cls, spec: MatrixSpec, gate: ActivationKind | None) -> Iterator[Self]:
        form = spec.format
        tiles = MatmulShape(spec.width, form.padded(spec.depth), getattr(torch, form.dtype), form.bits > 0).all_tiles()
        return (cls(RandomMatrix.like(spec), gate, (tile, tiles[0])) for tile in tiles[1:] or tiles)

    def fault(self, device: torch.device) -> str | None:
        matrix, plain = self.matrix.create(device)
        x = _random(device)(self.tiles[0].rows + 3, self.matrix.depth).to(getattr(torch, self.matrix.format.dtype))
        expected, gate = plain(x), KernelActivation.of(self.gate) if self.gate else None
        if self.gate:
            expected = activated(self.gate, 0.0, expected[:, ::2], expected[:, 1::2])
        outs = [new_rows(x, expected.shape[1], x.dtype if gate else torch.float32) for _ in self.tiles]
        for out, tile in zip(outs, self.tiles, strict=True):
            matmul.multiply(x, matrix, out, gate=gate, tile=tile)
        return _difference((outs[0], expected)) or _variance(*outs)


@dataclass(frozen=True)
class ExpertsCheck:
    inputs: RandomMatrix
    outputs: RandomMatrix
    activation: tuple[ActivationKind, float]
    routing: Routing
    total: int
    name = "experts"

    @classmethod
    def of(cls, inputs: MatrixSpec, outputs: MatrixSpec, shard: ExpertShard, routing: Routing) -> Self:
        first, second = (RandomMatrix.like(spec, len(shard.weights)) for spec in (inputs, outputs))
        plain = replace(routing, expert_scales=None, choice_biases=None)
        return cls(first, second, (shard.activation, shard.limit), plain, shard.total)

    def fault(self, device: torch.device) -> str | None:
        """The rank has two of the experts."""
        random, own, top_k = _random(device), range(max(0, self.total - 2), self.total), self.routing.top_k
        logits = random(40, self.total)
        logits[:, -1] += 2
        chosen, weights = route(logits, self.routing, None, None)
        choices = experts.choose(logits, self.routing, None, None, own)
        is_own, pairs = (chosen >= own.start).flatten(), [(choices.weights, weights)]
        for like, gate in ((self.inputs, KernelActivation.of(*self.activation)), (self.outputs, None)):
            matrix, plain = like.create(device, len(own))
            x = random(len(is_own), like.depth).to(getattr(torch, like.format.dtype))
            by_expert = plain(x[::top_k].repeat_interleave(top_k, 0) if gate else x).view(len(x), len(own), -1)
            expected = by_expert[is_own, chosen.flatten()[is_own] - own.start]
            expected = activated(*self.activation, expected[:, ::2], expected[:, 1::2]) if gate else expected
            inputs, dtype = (x[::top_k].contiguous(), x.dtype) if gate else (x, torch.float32)
            pairs.append((experts.multiply_grouped(inputs, matrix, choices, dtype, gate)[is_own], expected))
        return _difference(*pairs)


@dataclass(frozen=True)
class AttentionCheck:
    """A prefill that crosses a KV split must be right, and give the very bits of decodes at the same positions."""

    state: LayerCacheSpec
    heads: int
    options: AttentionOptions
    has_sinks: bool
    has_biases: bool
    page_size: int
    name = "attention"

    @classmethod
    def of(cls, state: LayerCacheSpec, heads: int, options: AttentionOptions, page_size: int) -> Self:
        plain = replace(options, scale=None, sinks=None, distance_biases=None)
        state = state._replace(name="", window=state.window and min(state.window, 48))
        return cls(state, heads, plain, bool(options.sinks), bool(options.distance_biases), page_size)

    def fault(self, device: torch.device) -> str | None:
        random, options, rows = _random(device), self.options, 24
        attention, first = PagedAttention(self.state, self.heads, options, self.page_size), SPLIT_KEYS - 15
        pages = np.random.default_rng(0).permutation(2 * -(-(first + rows) // self.page_size)).reshape(2, 1, -1)
        expected_pool = random(pages.size, self.page_size, *self.state.shape).half()
        pool, kv_width = expected_pool.clone(), expected_pool[0, 0].numel() * options.stores_kv
        qkv = random(rows, self.heads * attention.head_dim + kv_width)
        sinks = random(self.heads) if self.has_sinks else None
        biases = random(self.heads, 2 * (first + rows) + 1) if self.has_biases else None

        def attend(qkv: Tensor, batch: Batch, max_partials: int) -> Tensor:
            indices = DeviceBatch(batch, [attention.tiling._replace(max_partials=max_partials)], device).indices
            indices = indices._replace(plans=dict(zip([attention.tiling], indices.plans.values(), strict=True)))
            return attention(qkv, (), None, indices, pool, sinks, biases, torch.float32)

        prefill = Batch.of_text([first], [rows], pages, self.page_size, np.zeros(1, np.int64), {})
        prefill.ends[:5] = first + 5  # an image
        expected = mixers.attend(qkv, prefill, expected_pool, self.heads, self.state.window, options, sinks, biases)
        out, again = attend(qkv, prefill, 0), np.array([9, rows - 1])
        decodes = Batch.of_text(first + again, [1, 1], pages.repeat(2, axis=1), self.page_size, 0 * again, {})
        alone = attend(qkv[again], decodes, attention.tiling.max_partials)
        return _difference((out, expected), (pool, expected_pool)) or _variance(out[again], alone)


@dataclass(frozen=True)
class RecurrenceCheck:
    """A function that both `kernels.recurrence` and `mixers` have, and the shapes to compare them on."""

    name: str
    widths: tuple[int, ...]  # of its inputs
    state: tuple[int, ...]
    weights: tuple[tuple[int, ...], ...]

    def fault(self, device: torch.device) -> str | None:
        random, slots = _random(device), np.array([2, 1, 0])
        batch = Batch.of_text([0, 45, 3], [9, 1, 2], np.zeros((1, 3, 1), np.int64), 64, slots, {})
        inputs = [random(len(batch.positions), width) for width in self.widths]
        weights, state = [random(*shape) for shape in self.weights], random(len(slots), *self.state)
        expected = getattr(mixers, self.name)(*inputs, batch, expected_state := state.clone(), *weights)
        out = getattr(recurrence, self.name)(*inputs, DeviceBatch(batch, [], device).indices, state, *weights)
        return _difference((out, expected), (state, expected_state))


@dataclass(frozen=True)
class SamplingCheck:
    vocab_size: int
    name = "sampling"

    def fault(self, device: torch.device) -> str | None:
        cases: list[Any] = [{"temperature": 0}, {"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.1}]
        specs = [sampler.SampleSpec(SamplingParams(**case), position) for position, case in enumerate(cases)]
        logits = 3 * _random(device)(len(specs), self.vocab_size)
        rows, amounts = logits.cpu().numpy().copy(), TokenAmounts.of({0: 2.0, self.vocab_size - 1: 0.5})
        edits = LogitsEdits(amounts, amounts, amounts, b"\xed" * (self.vocab_size // 8 + 1), amounts.token_ids[:1])
        edits.apply(rows[1])
        token_ids = sampling.sample(logits := logits_kernels.edited(logits, {1: edits}), specs)
        if list(token_ids) != [*map(sampler.sample, rows, specs)]:
            return "differs from the reference"
        (found,) = logits_kernels.logprobs(logits, token_ids.on_device, {1: 2})
        expected = sampler.logprobs_of(rows[1], token_ids[1] or 0, 2)
        assert expected is not None
        return _difference((torch.tensor(found.top if found else 0), torch.tensor(expected.top)))


@dataclass(frozen=True)
class KvCopyCheck:
    name = "copying KV"

    def fault(self, device: torch.device) -> str | None:
        pool, cells = _random(device)(9, 2, 2, 8).half(), torch.tensor([[7, 1, 4]], device=device)
        chunk, other = torch.empty(3 * pool[0].nbytes, dtype=torch.uint8, device=device), torch.zeros_like(pool)
        kv_copy.KvLayers([pool]).copy(cells, chunk, to_pool=False)
        kv_copy.KvLayers([other]).copy(cells, chunk, to_pool=True)
        kv_copy.checksum(chunk, device)
        return _difference((other[cells], pool[cells]))


def _difference(*pairs: tuple[Tensor, Tensor]) -> str | None:
    is_close = all(torch.allclose(ours.float(), theirs.float(), _TOLERANCE, _TOLERANCE) for ours, theirs in pairs)
    return None if is_close else "differs from the reference"


def _variance(ours: Tensor, in_another_batch: Tensor) -> str | None:
    return None if torch.equal(ours, in_another_batch) else _VARIES


def _random(device: torch.device) -> Callable[..., Tensor]:
    numbers = np.random.default_rng(0)
    return lambda *shape: torch.from_numpy(numbers.standard_normal(shape, np.float32)).to(device)
