import json
import logging
from shutil import copytree

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import KernelBackendName, ModelSettings, Quantization
from model_engine.models import model_family
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows
from tests.support.families import FAMILIES, load_oracle
from tests.support.models import random_prompt


@pytest.mark.parametrize("kernels", [KernelBackendName.CPU, KernelBackendName.REFERENCE])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_follow_transformers_and_every_tensor_is_accounted_for(name, kernels, family, cache_dir, caplog):
    with caplog.at_level(logging.WARNING, "model_engine"):
        probe = Probe(family(name), cache_dir, kernels=kernels, threads=2, page_size=16)
    assert not caplog.records
    assert_follows(load_oracle(family(name)), probe)


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3.5", "qwen3.5-text", "gpt2"])
def test_pages_chunks_threads_neighbours_and_preemption_change_no_bit(name, family, cache_dir):
    def logits(**settings):
        probe = Probe(family(name), cache_dir, **settings)
        outputs = probe.generate([random_prompt(length) for length in (1, 2, 4, 37, 70, 120)], 40)
        return [each.tobytes() for _, each in outputs], probe.engine.scheduler.preemptions > 0

    alone, _ = logits(max_num_seqs=1, no_prefix_cache=True, chunk_tokens=1)
    assert logits(page_size=48, chunk_tokens=500, threads=3) == (alone, False)
    assert logits(page_size=7, chunk_tokens=13, kv_tokens=200) == (alone, True)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt2"])
def test_rearranged_weights_are_quantized_alike_by_both_back_ends(name, family, cache_dir):
    probes = [
        Probe(family(name), cache_dir, kernels=k, quantization=Quantization.INT4)
        for k in KernelBackendName
        if k in ("cpu", "reference")
    ]
    tuned, plain = (probe.generate([random_prompt(50)], 1)[0][1] for probe in probes)
    np.testing.assert_allclose(tuned, plain, atol=INT8_TOLERANCE)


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
        ("llama3", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type=dynamic"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "layer_types=chunked_attention"),
        ("qwen3.5-text", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3.5-text", {"layer_types": ["linear_attention"] * 3}, "full_attention layers=0"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("smolvlm", {"text_config": {"model_type": "gemma"}}, "text_config.model_type=gemma"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("qwen2", {"quantization": {"group_size": 64, "bits": 4}}, "uses quantization,"),
        ("qwen3.5", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "quantization_config"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(name, changes, complaint, family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((family(name) / "config.json").read_text()) | changes))
    with pytest.raises(SetupError, match=complaint):
        model_family(Checkpoint(ModelSettings(str(tmp_path))))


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
