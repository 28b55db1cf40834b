"""Tries each kernel against the reference, at the sizes of the model that a node has loaded.

Drivers, cards and Triton's versions differ, and a kernel that is compiled wrongly still gives fluent text.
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
# Each span's first position and number of rows: a step with prompts, and one of answers only.
STEPS = ([(0, 70), (45, 1), (3, 2)], [(0, 1), (130, 1)])
_CONTEXT = 131


@dataclass(frozen=True)
class KernelCheck:
    """A mixer, and the shapes of what it takes."""

    name: str
    widths: tuple[int, ...]  # of its inputs
    state: tuple[int, ...]  # one position's or one slot's
    weights: tuple[tuple[int, ...], ...] = ()
    options: tuple[Any, ...] = ()

    def passes(self, device: torch.device, page_size: int) -> bool:
        return all(self.passes_step(spans, device, page_size) for spans in STEPS)

    def passes_step(self, spans: list[tuple[int, int]], device: torch.device, page_size: int) -> bool:
        batch, random = _batch(spans, page_size), _random(device)
        inputs = [random(len(batch.positions), width) for width in self.widths]
        rest = [*(random(*shape) for shape in self.weights), *self.options]
        if self.name == "attend":
            expected_state = random(batch.block_tables.size, page_size, *self.state).half()
        else:
            expected_state = random(len(spans), *self.state)
        state = expected_state.clone()
        expected = getattr(mixers, self.name)(*inputs, batch, expected_state, *rest)
        out = getattr(kernels, self.name)(*inputs, DeviceBatch.of(batch, device), state, *rest)
        pairs = (out, expected), (state, expected_state)
        return all(torch.allclose(ours, theirs, _TOLERANCE, _TOLERANCE) for ours, theirs in pairs)


def sampler_passes(device: torch.device, vocab_size: int) -> bool:
    ways = [
        SamplingParams(temperature=0),
        SamplingParams(0.7),
        SamplingParams(top_k=5),
        SamplingParams(top_p=0.6),
        SamplingParams(min_p=0.1),
    ]
    draws = [sampler.SampleSpec(sampling, position) for position, sampling in enumerate(ways)]
    logits = 3 * _random(device)(len(draws), vocab_size)
    return kernels.sample(logits, draws) == [*map(sampler.sample, logits.cpu().numpy(), draws)]


def _random(device: torch.device) -> Callable[..., Tensor]:
    numbers = np.random.default_rng(0)
    return lambda *shape: torch.from_numpy(numbers.standard_normal(shape, np.float32)).to(device)


def _batch(spans: list[tuple[int, int]], page_size: int) -> Batch:
    tables = np.random.default_rng(0).permutation(len(spans) * -(-_CONTEXT // page_size)).reshape(len(spans), -1)
    counts = [count for _, count in spans]
    positions = np.concatenate([np.arange(start, start + count) for start, count in spans])
    owners = np.repeat(np.arange(len(spans)), counts)
    cells = tables[owners, positions // page_size] * page_size + positions % page_size
    slots = np.arange(len(spans))[::-1].copy()
    return Batch(positions * 0, positions, cells, owners, np.cumsum([0, *counts]), tables, slots, {})
