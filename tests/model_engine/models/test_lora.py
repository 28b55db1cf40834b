import json

import numpy as np
import pytest
import torch

from baton_common.errors import SetupError
from baton_common.protocol.prefix_hash import kv_salt
from baton_common.settings import CpuIsa, KernelBackendName, Quantization
from tests.support.adapters import save_adapter
from tests.support.engines import Probe
from tests.support.families import load_oracle
from tests.support.models import random_prompt

PROMPTS = [random_prompt(length) for length in (3, 40, 120)]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """The flag's entries, and each adapter's merged model after the base model."""
    folder = tmp_path_factory.mktemp("adapters")
    scaling = {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.mlp.down_proj": 2}}
    merged = [
        save_adapter(tiny_model, folder / "a"),
        save_adapter(tiny_model, folder / "b", 1, r=9, target_modules=["v_proj", "down_proj"], **scaling),
    ]
    return [f"b={folder / 'b'}", f"a={folder / 'a'}"], [load_oracle(tiny_model), *merged]


def assert_each_follows(probe, oracles, numbers):
    for number, (token_ids, logits) in zip(numbers, probe.generate(PROMPTS, 6, adapters=numbers), strict=True):
        with torch.no_grad():
            errors = [
                np.abs(logits - each(torch.tensor([token_ids[:-1]])).logits[0, -6:].numpy()).max() for each in oracles
            ]
        assert errors.pop(number) < 0.03
        assert min(errors) > 0.3


@pytest.mark.parametrize("settings", [{}, {"kernels": KernelBackendName.REFERENCE}, {"tp": 2, "pp": 2}], ids=str)
def test_each_request_of_a_batch_follows_its_own_merged_model(settings, adapters, tiny_model, cache_dir):
    assert_each_follows(Probe(tiny_model, cache_dir, adapters[0], **settings), adapters[1], [2, 0, 1])


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", "all-linear"),
        ("gpt-neox", "all-linear"),
        ("phi3", "all-linear"),
        ("qwen3.5-text", "all-linear"),
        ("granite-moe", ATTENTION),
    ],
)
def test_matrices_that_are_fused_or_transposed_are_adapted_too(name, targets, family, cache_dir, tmp_path):
    merged = save_adapter(family(name), tmp_path, target_modules=targets)
    assert_each_follows(
        Probe(family(name), cache_dir, [f"a={tmp_path}"], tp=2), [load_oracle(family(name)), merged], [1, 0, 1]
    )


@pytest.mark.parametrize("quantization", [Quantization.NONE, Quantization.INT8])
def test_other_adapters_in_the_batch_and_in_the_cache_change_no_bit(quantization, adapters, tiny_model, cache_dir):
    probe = Probe(tiny_model, cache_dir, adapters[0], threads=2, cpu_isa=CpuIsa.AUTO, quantization=quantization)
    together = probe.generate([PROMPTS[2]] * 3, 6, cache_salt="", adapters=[1, 2, 0])
    for number, (token_ids, logits) in zip([1, 2, 0], together, strict=True):
        prefixes = [token_ids[:end] for end in range(-6, 0)]
        alone = [probe.generate([prefix], 1, adapters=[number])[0][1][0] for prefix in prefixes]
        assert np.array(alone).tobytes() == logits.tobytes()


def test_no_cache_salt_reaches_the_kv_of_another_adapter():
    salts = ["", "a", kv_salt("a", 1), kv_salt("a", long_rope=True), kv_salt(kv_salt("a", 1))]
    keys = {kv_salt(salt, adapter, long_rope=long) for salt in salts for adapter in (0, 1) for long in (False, True)}
    assert len(keys) == 4 * len(salts)


def test_an_adapter_of_other_weights_gives_another_fingerprint(adapters, tiny_model, cache_dir):
    first, second = (Probe(tiny_model, cache_dir, [f"x={entry[2:]}"]).engine.fingerprint for entry in adapters[0])
    assert (first.adapters, first.weights != second.weights) == (("x",), True)


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("llama3", {"use_dora": True}, "use_dora=True"),
        ("llama2", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama2", {"target_modules": ["lm_head"]}, "only the decoder's layers"),
        ("llama2", {"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ("llama2", {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "self_attn.kv_b_proj of layer 0"),
    ],
)
def test_an_adapter_that_would_be_applied_only_in_part_is_refused(
    name, options, complaint, family, cache_dir, tmp_path
):
    save_adapter(family(name), tmp_path, **options)
    with pytest.raises(SetupError, match=complaint):
        Probe(family(name), cache_dir, [f"a={tmp_path}"])


def test_bad_entries_are_refused(adapters, family, tiny_model, cache_dir, tmp_path):
    for entries, complaint in [
        ([str(tmp_path)], "takes NAME=PATH"),
        (["a=x", "a=y"], "two adapters named 'a'"),
        ([f"a={tmp_path}"], "it has no adapter_config.json"),
        (adapters[0], "is for another model"),
    ]:
        with pytest.raises(SetupError, match=complaint):
            Probe(family("qwen3"), cache_dir, entries)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"lora_alpha": None}, "wrong lora_alpha"),
        ({"alpha_pattern": {"*.q_proj": 4}}, "wrong alpha_pattern"),
        ({"lora_alpha": 1e40}, "not finite"),
    ],
)
def test_a_config_with_a_wrong_scale_is_refused(changes, complaint, tiny_model, cache_dir, tmp_path):
    save_adapter(tiny_model, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(SetupError, match=complaint):
        Probe(tiny_model, cache_dir, [f"a={tmp_path}"])
