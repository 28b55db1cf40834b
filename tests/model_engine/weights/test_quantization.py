import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton_common.settings import KernelBackendName, Quantization
from model_engine.weights.quantization import LONG_GROUP, quantize
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows, each_isa
from tests.support.models import random_prompt, save_random_model

INTEGERS = [Quantization.INT8, Quantization.INT4]


@pytest.mark.parametrize(("bits", "error"), [(8, 0.0075), (5, 0.051), (4, 0.1)])  # a normal's least are 0.050 and 0.097
def test_rounding_is_close_shrinks_nothing_and_a_large_weight_spoils_only_its_own_group(bits, error):
    matrix = np.random.default_rng(0).laplace(size=(300, 3 * LONG_GROUP + 50)).astype(np.float32) / 2**0.5
    matrix[:, 0], matrix[7] = 1000, 0
    groups = quantize(matrix, bits)
    assert len(np.unique(groups.codes)) <= 2**bits
    values = groups.values(matrix.shape[1])
    rest, rounded = matrix[:, LONG_GROUP:], values[:, LONG_GROUP:]
    assert np.sqrt(np.mean((rounded - rest) ** 2)) < error
    assert (rounded * rest).sum() / (rest * rest).sum() == pytest.approx(1, abs=0.001)
    np.testing.assert_allclose(values[:, 0], matrix[:, 0], rtol=0.01)
    assert not values[7].any()


@pytest.mark.parametrize("bits", [8, 5, 4])
def test_a_feature_with_a_huge_weight_is_rounded_more_finely_at_little_cost_to_the_rest(bits):
    matrix = np.random.default_rng(0).normal(size=(2000, 600)).astype(np.float32)
    matrix[3, 330] = 40
    errors = np.median(np.abs(quantize(matrix, bits).values(600) - matrix), axis=0)
    assert errors[330] < np.median(errors) / 4
    assert errors[320:384].mean() < 1.1 * np.median(errors)


@pytest.mark.parametrize("kernels", [KernelBackendName.CPU, KernelBackendName.REFERENCE])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("quantization", INTEGERS)
def test_logits_follow_transformers_with_the_same_rounded_weights(quantization, tied, kernels, tmp_path, cache_dir):
    folder = save_random_model(tmp_path, tie_word_embeddings=tied)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, parameter in oracle.named_parameters():
        if parameter.ndim == 2:
            is_plain = re.search(r"layers\.[01]\.\w+\.[^kv]", name) or ("embed" in name and not tied)
            bits = 5 if quantization is Quantization.INT4 and is_plain else 8
            groups = quantize(parameter.data.numpy(), bits)
            parameter.data = torch.tensor(groups.values(parameter.shape[1]))
    probe = Probe(folder, cache_dir, quantization=quantization, kernels=kernels, chunk_tokens=200, threads=2)
    assert probe.engine.fingerprint.precision == quantization
    assert_follows(oracle, probe, INT8_TOLERANCE if kernels == "cpu" else 0.02)


def test_int4_gives_a_wide_models_matrices_the_bits_that_the_docs_say(tmp_path, cache_dir):
    sizes = {"hidden_size": 2048, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    folder = save_random_model(tmp_path, **sizes, num_attention_heads=4, num_key_value_heads=4, initializer_range=0.02)
    oracle, size_bits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
    for name, parameter in oracle.named_parameters():
        if parameter.ndim == 2:
            bits = 8 if re.search(r"layers\.1|lm_head", name) else 4 if re.search("gate|up_", name) else 5
            parameter.data = torch.tensor(quantize(parameter.data.numpy(), bits).values(parameter.shape[1]))
            size_bits += bits * parameter.numel()
    probe = Probe(folder, cache_dir, quantization=Quantization.INT4)
    assert probe.backend.weight_bytes == pytest.approx(size_bits / 8, rel=0.03)
    assert_follows(oracle, probe, tolerance=0.1)


@pytest.mark.parametrize("quantization", INTEGERS)
@each_isa
def test_neighbours_chunks_and_threads_change_no_bit(isa, quantization, tiny_model, cache_dir):
    prompts = [random_prompt(1 + 17 * index) for index in range(14)]
    alone, together = (
        Probe(tiny_model, cache_dir, quantization=quantization, cpu_isa=isa, **settings).generate(prompts, 10)
        for settings in ({"max_num_seqs": 1, "chunk_tokens": 5}, {"threads": 3, "chunk_tokens": 500})
    )
    assert [logits.tobytes() for _, logits in together] == [logits.tobytes() for _, logits in alone]


def test_a_weight_that_is_not_finite_is_noticed_and_harms_no_neighbour(scripted_model, cache_dir):
    (broken, _), (healthy, _) = Probe(scripted_model, cache_dir, quantization=Quantization.INT8).generate(
        [b"~", b"!"], 4
    )
    assert (bytes(broken), bytes(healthy).decode()) == (b"~", "!😀")
