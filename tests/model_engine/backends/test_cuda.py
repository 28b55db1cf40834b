"""The cuda backend: in Triton's interpreter, or on the GPU under `make test-gpu`."""

import numpy as np
import pytest
import torch

from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import Dtype, KernelBackendName
from model_engine.backends.interface import AttentionOptions
from model_engine.sampling import sampler
from tests.support.devices import CUDA_DEVICE
from tests.support.engines import Probe
from tests.support.models import random_prompt

pytest.importorskip("triton")
from model_engine.backends.cuda import backend, kernels
from model_engine.backends.cuda.check import GroupedMatmulSelfTest, KernelSelfTest

DEVICE = torch.device(CUDA_DEVICE)
PLAIN, CAPPED = AttentionOptions(), AttentionOptions(scale=0.4, soft_cap=2.0)
READER = AttentionOptions(bidirectional=True, stores_kv=False)
CHECKS = {
    "uneven heads": (KernelSelfTest("attend", ((15 + 2 * 5) * 10,), (2, 5, 10), (), (15, None, PLAIN)), 7),
    "a head for each key": (KernelSelfTest("attend", (3 * 2 * 64,), (2, 2, 64), (), (2, None, PLAIN)), 32),
    "a window": (KernelSelfTest("attend", (5 * 24,), (2, 1, 24), (), (3, 21, PLAIN)), 16),
    "wide heads": (KernelSelfTest("attend", (4 * 256,), (2, 1, 256), (), (2, None, PLAIN)), 1),
    "sinks and a cap": (KernelSelfTest("attend", (4 * 16,), (2, 1, 16), ((2,),), (2, None, CAPPED)), 16),
    "an image, on another layer's KV": (KernelSelfTest("attend", (2 * 16,), (2, 1, 16), (), (2, 21, READER)), 16),
    "latents": (KernelSelfTest("attend", (3 * 42,), (2, 1, 21), (), (2, None, AttentionOptions(latent=True))), 16),
    "experts": (GroupedMatmulSelfTest(70, 100, torch.bfloat16, is_biased=True), 1),
    "convolution": (KernelSelfTest("convolve", (300,), (3, 300), ((4, 300),)), 1),
    "short convolution": (KernelSelfTest("convolve", (20,), (1, 20), ((2, 20),)), 1),
    "delta rule": (KernelSelfTest("delta_rule", (2 * 20 + 2 * 40, 4), (2, 20, 40), ((2,), (2,))), 1),
}


def probe_of(folder, cache_dir, **settings):
    return Probe(
        folder, cache_dir, **{"kernels": KernelBackendName.CUDA, "device": CUDA_DEVICE, "max_num_seqs": 4, **settings}
    )


@pytest.mark.parametrize("case", CHECKS)
def test_each_kernel_follows_the_reference(case):
    check, page_size = CHECKS[case]
    assert check.passes(DEVICE, page_size)


def test_the_sampling_kernel_picks_what_the_definition_does():
    random = np.random.default_rng(0)
    logits, specs = random.normal(0, 3, (24, 5003)).astype(np.float32), []
    for position in range(len(logits)):
        options = [random.choice(values).item() for values in ([0, 0.3, 1, 2], [0, 0, 1, 40], [1, 1, 0.95, 0])]
        specs.append(
            sampler.SampleSpec(SamplingParams(*options, seed=2**64 - 1 - position, min_p=position % 3 / 100), position)
        )
    logits[0, 4500], logits[1, 7], logits[2], logits[3, ::2] = np.nan, np.inf, -np.inf, -np.inf
    logits[4, [4200, 9, 10]], specs[4] = 50, sampler.SampleSpec(SamplingParams(temperature=0), 0)
    expected = list(map(sampler.sample, logits, specs))
    assert (expected[:3], expected[4]) == ([None] * 3, 9)
    assert kernels.sample(torch.from_numpy(logits).to(DEVICE), specs) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "deepseek-v3", "gemma4"])
def test_steps_that_are_padded_for_a_graph_follow_the_reference(name, family, cache_dir, monkeypatch):
    replayed, run = [], backend.CudaGraphs.run

    def count(self, x, batch):
        out = run(self, x, batch)
        replayed.extend([len(x)] * (out is not None))
        return out

    monkeypatch.setattr(backend.CudaGraphs, "run", count)
    prompts = [random_prompt(length) for length in (1, 3, 45)]
    probe = probe_of(family(name), cache_dir, dtype=Dtype.FLOAT32, page_size=8, no_prefix_cache=True)
    plain = Probe(family(name), cache_dir, kernels=KernelBackendName.REFERENCE)
    for (_, logits), (_, expected) in zip(probe.generate(prompts, 4), plain.generate(prompts, 4), strict=True):
        np.testing.assert_allclose(logits, expected, atol=0.02)
    assert probe.engine.numerics.startswith("cuda/")
    assert 3 in replayed


@pytest.mark.parametrize("fault", ["differs from the reference", "cannot run here"])
def test_a_node_whose_kernel_is_wrong_warns_and_uses_the_reference(fault, tiny_model, cache_dir, monkeypatch, caplog):
    def attend(qkv, batch, pool, heads, window, options):
        assert fault.startswith("differs"), "out of shared memory"
        return qkv[:, : heads * pool.shape[-1]]

    monkeypatch.setattr(kernels, "attend", attend)
    probe = probe_of(tiny_model, cache_dir, dtype=Dtype.FLOAT32)
    assert f"the cuda kernel attend {fault}" in caplog.text
    assert probe.engine.numerics.startswith("reference/")
    logits, expected = (each.generate([random_prompt(30)], 3)[0][1] for each in (probe, Probe(tiny_model, cache_dir)))
    np.testing.assert_allclose(logits, expected, atol=0.02)
