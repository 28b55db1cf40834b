"""Checkpoints as people save them, each against what `transformers` makes of it."""

import json
from shutil import copytree

import pytest
from safetensors.torch import load_file, save_file, save_model

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import Dtype, ModelSettings, Quantization
from model_engine.models import model_family
from model_engine.weights import WeightLoader
from tests.support.engines import Probe, assert_follows
from tests.support.families import load_oracle
from tests.support.models import save_random_model


def edit_json(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def without_weights(folder, to):
    return copytree(folder, to, ignore=lambda _, names: [name for name in names if "safetensors" in name])


def weights_of(folder):
    return WeightLoader(Checkpoint(ModelSettings(str(folder))), Dtype.AUTO, Quantization.NONE)


def test_a_stored_head_is_used_though_the_config_ties_it(tiny_model, tmp_path, cache_dir):
    folder = copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config | {"tie_word_embeddings": True})
    oracle = load_oracle(folder)
    assert not oracle.lm_head.weight.equal(oracle.model.embed_tokens.weight)
    assert_follows(oracle, Probe(folder, cache_dir))


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_head_is_passed_over_only_if_its_last_row_too_is_the_embeddings(is_copy, tmp_path, cache_dir):
    file = save_random_model(tmp_path, tie_word_embeddings=True, vocab_size=5000) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += not is_copy
    save_file(tensors, file)
    assert ("lm_head.weight" not in weights_of(tmp_path).names) == is_copy


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tied_file_may_keep_only_the_head(name, family, tmp_path, cache_dir):
    original = family(name) if name == "gpt2" else save_random_model(tmp_path / "tied", tie_word_embeddings=True)
    oracle, folder = load_oracle(original), without_weights(original, tmp_path / "model")
    save_model(oracle, folder / "model.safetensors")
    assert not any("embed_tokens" in key or "wte" in key for key in load_file(folder / "model.safetensors"))
    assert_follows(oracle, Probe(folder, cache_dir))


def test_the_index_says_which_copy_of_a_tensor_counts(family, tmp_path, cache_dir):
    folder, name = copytree(family("qwen2"), tmp_path / "model"), "model.layers.0.mlp.up_proj.weight"
    index = folder / "model.safetensors.index.json"
    home, last = folder / json.loads(index.read_text())["weight_map"][name], max(folder.glob("*.safetensors"))
    assert home < last
    save_file(load_file(last) | {name: -load_file(home)[name]}, last)
    assert_follows(load_oracle(family("qwen2")), Probe(folder, cache_dir))

    digest = weights_of(folder).digest
    edit_json(index, lambda old: {"weight_map": old["weight_map"] | {name: last.name}})
    assert weights_of(folder).digest != digest


def test_one_file_counts_before_an_index_that_was_left_behind(family, tmp_path, cache_dir):
    folder = copytree(family("qwen2"), tmp_path / "model")
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.norm.weight": -tensors["model.norm.weight"]}, folder / "model.safetensors")
    assert_follows(load_oracle(folder), Probe(folder, cache_dir))


@pytest.mark.parametrize(
    ("file", "complaint"),
    [("hf_quant_config.json", "uses quant_method=modelopt"), ("adapter_config.json", "has an adapter")],
)
def test_a_file_that_changes_the_weights_is_refused_before_they_are_read(file, complaint, tiny_model, tmp_path):
    folder = without_weights(tiny_model, tmp_path / "model")
    (folder / file).write_text("{}")
    with pytest.raises(SetupError, match=complaint):
        model_family(Checkpoint(ModelSettings(str(folder))))
