import json
import logging
from itertools import product
from shutil import copytree

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import CpuIsa, KernelBackendName, ModelSettings, Quantization
from model_engine.backends.cpu.isa import host_isas
from model_engine.models import model_family
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows, each_isa
from tests.support.families import FAMILIES, SHORT_CONTEXT, load_oracle
from tests.support.marks import slow_except
from tests.support.models import random_prompt

FULL = ["full_attention"] * 3
# For each family, other values of the options that set it apart.
OTHER_OPTIONS = {
    "deepseek-v3": [
        {"rope_interleave": False},
        {"topk_group": 4},
        {"norm_topk_prob": False, "routed_scaling_factor": 1.0},
        {"rope_parameters": {"mscale_all_dim": 2.0}},
    ],
    "gemma2": [{"attn_logit_softcapping": None}],
    "gemma3": [{"query_pre_attn_scalar": 20}, {"final_logit_softcapping": None}, {"sliding_window": 20}],
    "gemma4": [{"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}}],
    "gemma4-moe": [{"top_k_experts": 2}],
    "gpt-neox": [{"use_parallel_residual": False}, {"hidden_act": "relu2"}],
    "gpt-oss": [{"swiglu_limit": 7.0}, {"layer_types": FULL}],
    "gpt2": [{"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}],
    "granite": [{"attention_multiplier": 0.2}, {"logits_scaling": 1.0}],
    "granite-moe": [{"residual_multiplier": 0.7}, {"embedding_multiplier": 2.0}],
    "llama2": [{"rope_parameters": {"rope_type": "dynamic"}}],
    "mixtral": [{"num_experts_per_tok": 3, "sliding_window": 30}],
    "olmo2": [{"rms_norm_eps": 0.01}],
    "phi3": [{"rope_parameters": {"attention_factor": 1.0}}],
    "qwen3-moe": [{"norm_topk_prob": True}],
    "qwen3.5-moe": [{"num_experts_per_tok": 2}],
    "smollm3": [{"no_rope_layers": [1, 1, 1]}],
}


@pytest.mark.parametrize(
    "kernels", slow_except([KernelBackendName.CPU, KernelBackendName.REFERENCE], KernelBackendName.CPU)
)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_follow_transformers_and_every_tensor_is_accounted_for(name, kernels, family, cache_dir, caplog):
    with caplog.at_level(logging.WARNING, "model_engine"):
        probe = Probe(family(name), cache_dir, kernels=kernels, threads=2, page_size=16)
    assert not [record for record in caplog.records if record.name.startswith("model_engine")]
    assert probe.engine.shards[0].implementation == "baton"
    assert_follows(load_oracle(family(name)), probe)


@pytest.mark.parametrize(
    ("name", "isa"),
    [
        *product(["mistral", "qwen3.5-text", "phi3"], [CpuIsa.BASELINE]),
        *product(["gpt-oss"], host_isas()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                *product(["qwen2", "qwen3.5", "gpt2", "gemma2", "gemma4"], [CpuIsa.BASELINE]),
                *product(["granite-moe", "deepseek-v3"], host_isas()),
            )
        ),
    ],
)
def test_pages_chunks_threads_neighbours_and_preemption_change_no_bit(name, isa, family, cache_dir):
    def logits(**settings):
        probe = Probe(family(name), cache_dir, cpu_isa=isa, **settings)
        outputs = probe.generate([random_prompt(length) for length in (1, 2, 4, 37, 70, 130)], 40)
        return [each.tobytes() for _, each in outputs], probe.engine.scheduler.preemptions > 0

    alone, _ = logits(max_num_seqs=1, no_prefix_cache=True, chunk_tokens=1)
    assert logits(page_size=48, chunk_tokens=500, threads=3) == (alone, False)
    assert logits(page_size=7, chunk_tokens=13, kv_tokens=200) == (alone, True)


def changed(folder, target, changes):
    folder = copytree(folder, target)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key, value in changes.items():
        text[key] = text[key] | value if isinstance(value, dict) else value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "changes"), [(name, each) for name in OTHER_OPTIONS for each in OTHER_OPTIONS[name]], ids=str
)
def test_another_value_of_an_option_is_followed_and_would_show_if_it_were_not(
    name, changes, family, cache_dir, tmp_path
):
    folder = changed(family(name), tmp_path / "model", changes)
    probe = Probe(folder, cache_dir)
    assert probe.engine.shards[0].implementation == "baton"
    assert_follows(load_oracle(folder), probe)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_follows(load_oracle(family(name)), probe, tolerance=0.05)


@pytest.mark.parametrize(
    "name", slow_except(["deepseek-v3", "gemma2", "gpt-oss", "granite-moe", "qwen3.5-moe"], "gpt-oss")
)
@each_isa
def test_rounded_activations_err_no_more_than_transformers_does_in_bfloat16(name, isa, family, cache_dir):
    prompts = [random_prompt(length) for length in (30, 60, 90)]
    exact, rounded, ours, theirs = load_oracle(family(name)), load_oracle(family(name)).bfloat16(), [], []
    rounded.config._experts_implementation = "eager"  # the default needs sizes that are multiples of a vector's
    for token_ids, logits in Probe(family(name), cache_dir, cpu_isa=isa).generate(prompts, 30):
        with torch.no_grad():
            expected, other = (
                each(torch.tensor([token_ids[:-1]])).logits[0, -30:].float() for each in (exact, rounded)
            )
        ours.append(np.abs(logits - expected.numpy()))
        theirs.append((other - expected).abs().numpy())
    assert np.mean(ours) < np.mean(theirs)


@pytest.mark.parametrize(
    "name", ["deepseek-v3", "gemma4", "gemma4-moe", "gpt-neox", "gpt-oss", "olmo2", "phi3", "qwen3.5-moe"]
)
def test_ranks_and_stages_divide_it(name, family, cache_dir):
    whole, divided = Probe(family(name), cache_dir), Probe(family(name), cache_dir, tp=2, pp=2)
    assert_follows(load_oracle(family(name)), divided)
    assert max(shard.weight_bytes for shard in divided.engine.shards) < 0.6 * whole.engine.shards[0].weight_bytes


def test_a_row_never_touches_an_expert_that_it_did_not_choose(family, cache_dir, tmp_path):
    tensors = {name: t for file in family("gpt-oss").glob("*.safetensors") for name, t in load_file(file).items()}
    folder = copytree(family("gpt-oss"), tmp_path / "model", ignore=lambda _, names: [n for n in names if "safet" in n])
    for name, tensor in tensors.items():
        if name.endswith("router.bias") or ".experts." in name:
            tensor[2] = torch.nan if ".experts." in name else -100
    save_file(tensors, folder / "model.safetensors")
    assert np.isfinite(Probe(folder, cache_dir).generate([random_prompt(100)], 5)[0][1]).all()


def test_latent_attention_caches_one_latent_for_all_heads(family, cache_dir):
    assert [spec.size_bytes for spec in Probe(family("deepseek-v3"), cache_dir).engine.pool.stores] == [
        2 * (32 + 10)
    ] * 3


def test_longrope_changes_its_factors_where_transformers_does(family, cache_dir):
    probe, oracle = Probe(family("phi3"), cache_dir, page_size=8), load_oracle(family("phi3"))
    prompts = [[*range(256)][:length] for length in (SHORT_CONTEXT - 3, SHORT_CONTEXT, SHORT_CONTEXT + 1, 20)]
    for _ in ("cold", "warm"):
        for token_ids, logits in probe.generate(prompts, 6, cache_salt=""):
            with torch.no_grad():
                expected = [oracle(torch.tensor([token_ids[:end]])).logits[0, -1] for end in range(-6, 0)]
            np.testing.assert_allclose(logits, torch.stack(expected), atol=0.02)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt2", "granite-moe"])
def test_rearranged_weights_are_quantized_alike_by_both_back_ends(name, family, cache_dir):
    probes = [
        Probe(family(name), cache_dir, kernels=k, quantization=Quantization.INT4)
        for k in KernelBackendName
        if k in ("cpu", "reference")
    ]
    tuned, plain = (probe.generate([random_prompt(50)], 1)[0][1] for probe in probes)
    np.testing.assert_allclose(tuned, plain, atol=INT8_TOLERANCE)


@pytest.mark.parametrize("name", FAMILIES)
def test_int8_stays_near_the_checkpoint(name, family, cache_dir):
    probe, oracle = (
        Probe(family(name), cache_dir, cpu_isa=CpuIsa.AUTO, quantization=Quantization.INT8),
        load_oracle(family(name)),
    )
    ((token_ids, logits),) = probe.generate([random_prompt(50)], 20)
    with torch.no_grad():
        expected = oracle(torch.tensor([token_ids[:-1]])).logits[0, -20:].numpy()
    assert 1e-3 < np.median(np.abs(logits - expected)) < 0.1 * expected.std()


def test_a_recurrent_model_starts_clean_in_a_slot_that_held_anything(family, cache_dir):
    probe = Probe(family("qwen3.5"), cache_dir, max_num_seqs=1)
    expected = probe.generate([random_prompt(2)], 5)[0][1]
    for spec, store in probe.engine.pool.stores.items():
        store.write(np.arange(1), np.full((1, *spec.shape), np.nan, spec.dtype))
    assert probe.generate([random_prompt(2)], 5)[0][1].tobytes() == expected.tobytes()


def test_a_recurrent_model_goes_on_from_a_snapshot_with_the_same_bits(family, cache_dir):
    probe, start = Probe(family("qwen3.5"), cache_dir, page_size=8), random_prompt(100)
    (whole, _), *_ = probe.generate([start], 30, cache_salt="")
    for prompt, cached in ((start, 96), ([*start[:93], 1, 2], 80), ([*whole, 1, 2], 128)):
        before = probe.engine.scheduler.tokens_computed
        (_, warm), *_ = probe.generate([prompt], 1, cache_salt="")
        assert probe.engine.scheduler.tokens_computed - before == len(prompt) - cached
        assert warm.tobytes() == probe.generate([prompt], 1)[0][1].tobytes()


def test_the_published_qwen3_5_has_float32_gates_and_an_mtp_head(family, cache_dir, tmp_path, caplog):
    tensors = {
        name: tensor for file in family("qwen3.5").glob("*.safetensors") for name, tensor in load_file(file).items()
    }
    assert {name.split(".")[1] for name in tensors} == {"language_model", "visual"}
    tensors |= {name: t.float() for name, t in tensors.items() if name.endswith(("A_log", "linear_attn.norm.weight"))}
    tensors["mtp.fc.weight"] = tensors["model.language_model.norm.weight"].clone()
    folder = copytree(
        family("qwen3.5"), tmp_path / "published", ignore=lambda _, names: [n for n in names if "safet" in n]
    )
    save_file(tensors, folder / "model.safetensors")
    assert_follows(load_oracle(family("qwen3.5")), Probe(folder, cache_dir))
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("llama3", {"hidden_act": "mish"}, "hidden_act=mish"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "layer_types=chunked_attention"),
        ("qwen3.5-text", {"layer_types": ["linear_attention"] * 3}, "full_attention layers=0"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("smolvlm", {"text_config": {"model_type": "gemma"}}, "text_config.model_type=gemma"),
        ("qwen2", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "version=gemv"),
        ("qwen2", {"quantization": {"group_size": 64, "bits": 4}}, "quant_method=mlx"),
        ("qwen3.5", {"text_config": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "bitsandbytes"),
    ],
)
def test_what_nothing_implements_is_refused_by_name(name, changes, complaint, family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((family(name) / "config.json").read_text()) | changes))
    with pytest.raises(SetupError, match=complaint):
        model_family(Checkpoint(ModelSettings(str(tmp_path))))


def test_trusting_remote_code_keeps_the_librarys_config_for_a_type_that_it_has(family, tmp_path):
    folder = changed(family("deepseek-v3"), tmp_path / "model", {})
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.OwnConfig"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("from transformers import PreTrainedConfig\nclass OwnConfig(PreTrainedConfig): pass")
    assert type(Checkpoint(ModelSettings(str(folder), trust_remote_code=True)).config).__name__ == "DeepseekV3Config"


def test_yarn_that_is_added_to_a_config_lengthens_its_context(family, tmp_path):
    config = json.loads((family("qwen3") / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint(ModelSettings(str(tmp_path))).max_model_len == 16384


@pytest.mark.parametrize(("generation", "expected"), [({"eos_token_id": [5, 7]}, {5, 7, 257}), ({}, {9, 257})])
def test_stop_ids_come_from_the_generation_config_or_else_the_text_model(generation, expected, family, tmp_path):
    folder = copytree(family("qwen3.5"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 9
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    checkpoint = Checkpoint(ModelSettings(str(folder)))
    assert checkpoint.eos_ids(checkpoint.load_tokenizer()) == expected
