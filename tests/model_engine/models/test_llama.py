import pytest
import torch
from transformers import AutoModelForCausalLM

from baton_common.settings import Dtype, KernelBackendName
from tests.support.engines import Probe, assert_follows
from tests.support.models import save_random_model

SHAPES = {
    "uneven": {},
    "tied float16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "float32 with a head for each key": {"num_key_value_heads": 6, "head_dim": 10, "dtype": torch.float32},
    "one key for many wide heads": {"num_attention_heads": 18, "num_key_value_heads": 1, "head_dim": 80},
}


@pytest.mark.parametrize("kernels", [KernelBackendName.CPU, KernelBackendName.REFERENCE])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_follow_transformers(shape, kernels, tmp_path, cache_dir):
    folder = save_random_model(tmp_path, **SHAPES[shape])
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_follows(oracle, Probe(folder, cache_dir, kernels=kernels, chunk_tokens=200, threads=2))


def test_a_sharded_checkpoint_loads_whole(tiny_model, tmp_path, cache_dir):
    oracle = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    oracle.save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "tokenizer.json").write_bytes((tiny_model / "tokenizer.json").read_bytes())
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_follows(oracle, Probe(tmp_path, cache_dir))


def test_dtype_rounds_the_weights(tmp_path, cache_dir):
    folder = save_random_model(tmp_path, dtype=torch.float32)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in oracle.parameters():
        parameter.data = parameter.data.bfloat16().float()
    probe = Probe(folder, cache_dir, dtype=Dtype.BFLOAT16)
    assert probe.engine.fingerprint.precision == "bfloat16"
    assert_follows(oracle, probe)
