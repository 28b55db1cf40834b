"""Weights in `pytorch_model.bin`."""

import json
import os
import sys
from shutil import copytree, ignore_patterns

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from baton_common.errors import SetupError
from baton_common.settings import KernelBackendName
from model_engine.weights import WeightSpec
from tests.support.engines import Probe, assert_follows
from tests.support.families import load_oracle
from tests.support.quantized_files import weights_of


@pytest.fixture
def file(tiny_model, tmp_path):
    return copytree(tiny_model, tmp_path / "model", ignore=ignore_patterns("*.safetensors")) / "pytorch_model.bin"


@pytest.fixture
def tensors(tiny_model):
    return load_file(tiny_model / "model.safetensors")


def test_shards_give_the_logits_of_their_weights(file, tensors, tiny_model, cache_dir):
    shards = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, file.with_name(shard))
    file.with_name("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_follows(load_oracle(tiny_model), Probe(file.parent, cache_dir, kernels=KernelBackendName.REFERENCE))


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_tensor_may_be_a_view_of_another(is_archive, file, cache_dir):
    whole = torch.arange(48.0).reshape(6, 8).bfloat16()
    views = {"parameter": torch.nn.Parameter(whole), "transposed": whole.T, "part": whole[2:, 1::2]}
    torch.save(views | {"mask": torch.ones(2, dtype=bool), "step": 3}, file, _use_new_zipfile_serialization=is_archive)
    weights = weights_of(file.parent, cache_dir)
    for name, view in views.items():
        read = weights.read(WeightSpec(name, tuple(view.shape)).rows(range(1, 3)))
        np.testing.assert_array_equal(read.astype(np.float32), view.detach()[1:3].float())


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickled_object_is_refused_and_not_run(is_archive, file, tensors, tmp_path, cache_dir):
    torch.save(tensors | {"extra": MakesFolder(tmp_path / "ran")}, file, _use_new_zipfile_serialization=is_archive)
    with pytest.raises(SetupError, match=r"holds a pickled posix\.mkdir, which could run code"):
        weights_of(file.parent, cache_dir)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: (torch.save({"a": torch.ones(999)}, file), os.truncate(file, 2000)), "fetch it again"),
        (lambda file: torch.save([torch.ones(1)], file), "not a model's state dict"),
    ],
    ids=["pointer", "cut short", "list"],
)
def test_a_file_without_weights_is_refused(write, complaint, file, cache_dir):
    write(file)
    with pytest.raises(SetupError, match=complaint):
        weights_of(file.parent, cache_dir)


def test_without_torch_the_error_says_how_to_get_it(file, tensors, cache_dir, monkeypatch):
    torch.save(tensors, file)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r"pytorch_model.bin needs torch; .*baton-serve\[torch\]"):
        weights_of(file.parent, cache_dir)
