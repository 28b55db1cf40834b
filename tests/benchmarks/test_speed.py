"""The arithmetic behind the tables of `make bench-speed`."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cluster import chosen
from benchmarks.throughput.speed import LOADS, ModelWork, rate_cells

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "vocab_size": 100}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def test_the_arithmetic_of_a_request_is_what_torch_counts_without_the_masked_attention():
    model = LlamaForCausalLM(LlamaConfig(**SIZES, attn_implementation="eager"))
    with FlopCounterMode(display=False) as counter:
        model.generate(torch.tensor([[1] * 5]), min_new_tokens=3, max_new_tokens=3)
    masked = (4 + 3 + 2 + 1) * 3 * 4 * 16 * 2 * 2  # pairs of tokens, layers, heads, head size, K and V, multiply-add
    expected = counter.get_total_flops() - masked
    assert ModelWork.of(model.config, 0, 2).request_flops(5, 3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("tied", [True, False])
def test_a_step_reads_the_matmul_weights_and_the_kv_but_no_separate_embedding(tied):
    model = LlamaForCausalLM(LlamaConfig(**SIZES, tie_word_embeddings=tied))
    stored = sum(each.numel() for each in model.parameters() if each.dim() == 2)
    multiplied = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    assert ModelWork.of(model.config, 2 * stored, 2).step_bytes(10, 4) == 2 * multiplied + 12 * (3 * 2 * 2 * 16 * 2)


def test_only_batons_rates_get_a_ratio_and_it_is_to_the_best_peer():
    assert rate_cells([50, 200, 300, 20], ["a", "b"]) == ["50.0", "200", "300 (1.50x b)", "20.0 (0.10x b)"]
    assert rate_cells([1500], []) == ["1,500"]


@pytest.mark.parametrize(("context", "total"), [(32768, 8192), (8192, 8192), (1024, 1024)])
def test_the_long_load_fits_the_models_context(context, total):
    load = LOADS["long"].within(context)
    assert load.prompt_tokens + load.output_tokens == total


def test_an_unknown_load_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setenv("LOADS", "one lengthy")
    with pytest.raises(SystemExit, match="lengthy; choose among prefill, one, many, long"):
        chosen("LOADS", LOADS)
