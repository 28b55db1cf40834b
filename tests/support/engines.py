"""Engines inside the test's own process."""

import secrets
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import CpuIsa, ModelSettings, NodeSettings
from model_engine.backends.cpu.isa import host_isas
from model_engine.loader import load_engine
from model_engine.scheduling.sequence import Sequence
from tests.support.models import random_prompt
from tests.support.ranks import threaded_ranks

each_isa = pytest.mark.parametrize("isa", host_isas())
INT8_TOLERANCE = 0.5  # of logits, where the cpu kernels round activations to eight bits


class Probe:
    """An engine that keeps the logits that it samples from. By default it computes in float32 on any CPU."""

    def __init__(self, model, cache_dir, lora_modules=None, **settings):
        settings = NodeSettings(
            **{"kv_tokens": 4096, "threads": 1, "device": "cpu", "cpu_isa": CpuIsa.BASELINE, **settings}
        )
        checkpoint = Checkpoint(ModelSettings(str(model), cache_dir=cache_dir, lora_modules=lora_modules))
        ranks = threaded_ranks(self, checkpoint, settings) if settings.ranks > 1 else ()
        self.engine = load_engine(checkpoint, settings, *ranks)
        self.backend = self.engine.runner.stage.backend
        self._logits = {}
        sample = self.backend.sample

        def record(logits, specs):
            for row, spec in zip(self.backend.to_numpy(logits), specs, strict=True):
                self._logits[spec.sampling.seed, spec.position] = row.copy()  # replaces that after a wrong draft
            return sample(logits, specs)

        self.backend.sample = record

    def generate(self, prompts, new_tokens, cache_salt=None, adapters=None):
        """For each prompt, its token log and the logits of each new token. A prompt's index is its seed."""
        self._logits.clear()
        scheduler = self.engine.scheduler
        requests = [
            GenerateCommand(
                Attempt("test", seed, 0), tuple(prompt), len(prompt) + new_tokens, SamplingParams(seed=seed)
            )
            for seed, prompt in enumerate(prompts)
        ]
        salt = secrets.token_hex(8) if cache_salt is None else cache_salt
        pairs = zip(requests, adapters or [0] * len(requests), strict=True)
        sequences = [Sequence.of(replace(request, cache_salt=salt, adapter=adapter)) for request, adapter in pairs]
        for sequence in sequences:
            scheduler.add(sequence)
        self.most_in_flight = 0
        while self.engine.step(lambda: 0.0):
            self.most_in_flight = max(self.most_in_flight, len(self.engine.in_flight) + 1)
        assert not scheduler.sequences
        return [(sequence.token_ids, self.logits_of(sequence)) for sequence in sequences]

    def logits_of(self, sequence):
        positions = range(sequence.prompt_tokens, len(sequence.token_ids))
        return np.array([self._logits[sequence.sampling.seed, position] for position in positions])


def assert_follows(oracle, probe, tolerance=0.02):
    """A router's near tie may fall the other way with KV in float16, so with experts one row of the 24 may be off."""
    prompts, errors = [random_prompt(length) for length in (1, 33, 300)], []
    for prompt, (token_ids, logits) in zip(prompts, probe.generate(prompts, 8), strict=True):
        with torch.no_grad():
            expected = oracle(torch.tensor([token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert expected.std() > 0.5, "flat logits would hide a mistake"
        errors += np.abs(logits - expected.numpy()).max(axis=1).tolist()
    has_experts = any("experts" in name for name, _ in oracle.named_parameters())
    np.testing.assert_allclose(np.sort(errors)[: len(errors) - has_experts], 0, atol=tolerance)
