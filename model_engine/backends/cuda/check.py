"""Checks each Triton kernel against the reference at start-up, at the sizes of the node's model.

Drivers, GPUs and Triton's versions differ, and a kernel that is compiled wrongly still gives fluent text.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton_common.protocol.sampling_params import SamplingParams
from model_engine.backends.batch import Batch
from model_engine.backends.cuda import kernels
from model_engine.backends.cuda.device_batch import DeviceBatch
from model_engine.backends.reference import mixers
from model_engine.sampling import sampler

_TOLERANCE = 0.01
# Each chunk's first position and number of rows, for a step with prefills and for a step of decodes only.
STEPS = ([(0, 70), (45, 1), (3, 2)], [(0, 1), (130, 1)])
_CONTEXT = 131


@dataclass(frozen=True)
class KernelSelfTest:
    """A function that both `kernels` and `mixers` have, and the shapes of the random inputs to compare them on."""

    name: str
    widths: tuple[int, ...]  # of its inputs
    state: tuple[int, ...]  # the shape for one position, or for one state slot
    weights: tuple[tuple[int, ...], ...] = ()
    options: tuple[Any, ...] = ()

    def passes(self, device: torch.device, page_size: int) -> bool:
        return all(self.passes_step(chunks, device, page_size) for chunks in STEPS)

    def passes_step(self, chunks: list[tuple[int, int]], device: torch.device, page_size: int) -> bool:
        batch, random = _batch(chunks, page_size), _random(device)
        inputs = [random(len(batch.positions), width) for width in self.widths]
        rest = [*self.options, *(random(*shape) for shape in self.weights)]
        if self.name == "attend":
            expected_state = random(batch.block_tables.size, page_size, *self.state).half()
        else:
            expected_state = random(len(chunks), *self.state)
        state = expected_state.clone()
        expected = getattr(mixers, self.name)(*inputs, batch, expected_state, *rest)
        out = getattr(kernels, self.name)(*inputs, DeviceBatch.of(batch, device), state, *rest)
        pairs = (out, expected), (state, expected_state)
        return all(torch.allclose(ours, theirs, _TOLERANCE, _TOLERANCE) for ours, theirs in pairs)


@dataclass(frozen=True)
class GroupedMatmulSelfTest:
    width: int
    depth: int
    dtype: torch.dtype
    is_biased: bool
    name: str = "multiply_grouped"

    def passes(self, device: torch.device, page_size: int) -> bool:
        random, bounds = _random(device), torch.tensor([2, 3, 3, 40], device=device)
        matrices = (random(3, self.width, self.depth) / self.depth**0.5).to(self.dtype)
        arguments = random(43, self.depth), bounds, matrices, random(3 * self.width) if self.is_biased else None
        out, expected = kernels.multiply_grouped(*arguments), mixers.multiply_grouped(*arguments)
        return torch.allclose(out, expected, _TOLERANCE, _TOLERANCE)


def sampler_passes(device: torch.device, vocab_size: int) -> bool:
    cases: list[Any] = [{"temperature": 0}, {"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.1}]
    specs = [sampler.SampleSpec(SamplingParams(**case), position) for position, case in enumerate(cases)]
    logits = 3 * _random(device)(len(specs), vocab_size)
    return kernels.sample(logits, specs) == [*map(sampler.sample, logits.cpu().numpy(), specs)]


def _random(device: torch.device) -> Callable[..., Tensor]:
    numbers = np.random.default_rng(0)
    return lambda *shape: torch.from_numpy(numbers.standard_normal(shape, np.float32)).to(device)


def _batch(chunks: list[tuple[int, int]], page_size: int) -> Batch:
    pages = np.random.default_rng(0).permutation(2 * len(chunks) * -(-_CONTEXT // page_size))
    starts, counts = np.array(chunks).T
    slots = np.arange(len(chunks))[::-1].copy()
    batch = Batch.of_text(starts, counts, pages.reshape(2, len(chunks), -1), page_size, slots, {})
    batch.ends[: counts[0] // 2] = counts[0] // 2  # an image
    return batch
