"""Which files hold a model's weights, in a folder and on the hub."""

import json

import pytest
from huggingface_hub import constants, hf_api

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.gguf_file.names import file_with_tag
from baton_common.errors import SetupError
from baton_common.settings import ModelSettings
from tests.support.hub import NAME, Hub

GGUF_FILES = [
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m-IQ4_XS.gguf",
    "m.BF16.gguf",
    "m-f16.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "m-UD-Q2_K_XL.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "m-q5_0-00001-of-00002.gguf",
    "m-q5_0-00002-of-00002.gguf",
    "m-q5_0.gguf",
    "Q6_K/model.gguf",
    "m-Q3_K_S.gguf.md5",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The library read its environment when it was imported, so this process is pointed at the stand-in otherwise."""
    with Hub(tmp_path, tmp_path) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def weight_files(name):
    return Checkpoint(ModelSettings(str(name))).weight_files


def contents(names):
    """An index names two shards, a and b."""
    files = {"config.json": b"{}"}
    for name in names.split():
        shards = {shard: f"{shard}.{name.split('.')[1]}" for shard in "ab"}
        files[name] = (json.dumps({"weight_map": shards}) if name.endswith(".json") else name).encode()
    return files


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        ("pytorch_model.bin", "pytorch_model.bin"),
        ("pytorch_model.bin.index.json a.bin b.bin", "a.bin b.bin"),
        ("pytorch_model.bin.index.json a.bin b.bin model.safetensors", "model.safetensors"),
        ("pytorch_model.bin model.safetensors.index.json a.safetensors b.safetensors", "a.safetensors b.safetensors"),
        ("pytorch_model.bin model.safetensors.index.json", "pytorch_model.bin"),
    ],
)
def test_only_the_preferred_weights_are_fetched_and_then_found_offline(present, chosen, hub, monkeypatch):
    hub.files = contents(present)
    files = weight_files(NAME)
    assert [file.name for file in files] == chosen.split()
    assert {file for file in files[0].parent.iterdir() if file.suffix != ".json"} == set(files)
    assert weight_files(files[0].parent) == files  # as the launcher names the model to its nodes
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weight_files(NAME) == files


@pytest.mark.parametrize(
    ("present", "complaint"),
    [
        ("", "has no model.safetensors or pytorch_model.bin"),
        ("model.safetensors.index.json a.safetensors pytorch_model.bin", "has no b.safetensors, which its index names"),
    ],
)
def test_missing_weights_are_named(present, complaint, tmp_path):
    for name, content in contents(present).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=complaint):
        weight_files(tmp_path)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q4_K", "m-Q4_K.gguf"),
        ("F16", "m-f16.gguf"),
        ("bf16", "m.BF16.gguf"),
        ("UD-Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("Q6_K", "Q6_K/model.gguf"),
    ],
)
def test_a_tag_stands_for_one_file(tag, file):
    assert file_with_tag(NAME, tag, GGUF_FILES) == file


@pytest.mark.parametrize("tag", ["Q4", "K_M", "Q4_XS", "Q2_K", "F32", "Q3_K_S"])
def test_another_tag_gets_a_list_of_those_on_offer(tag):
    with pytest.raises(SetupError, match=f"tag {tag}; it has BF16, F16, IQ4_XS, Q4_K, Q4_K_M, Q5_0, Q6_K, Q8_0, UD-Q2"):
        file_with_tag(NAME, tag, GGUF_FILES)


def test_a_tag_that_two_models_have_is_not_guessed_at():
    with pytest.raises(SetupError, match=f"name {NAME}/1b-Q8_0.gguf or {NAME}/7b-Q8_0.gguf"):
        file_with_tag(NAME, "Q8_0", ["7b-Q8_0.gguf", "1b-Q8_0.gguf"])


def test_a_tag_fetches_all_its_parts_and_then_works_offline(hub, monkeypatch):
    hub.files = {name: name.encode() for name in GGUF_FILES}
    files = weight_files(f"{NAME}:q8_0")
    assert [file.read_text() for file in files] == [name for name in GGUF_FILES if "Q8_0" in name]
    assert set(files[0].parents[1].rglob("*.gguf")) == set(files)
    with pytest.raises(SetupError, match="no GGUF file with the tag Q9; it has BF16"):
        weight_files(f"{NAME}:Q9")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weight_files(f"{NAME}:Q8_0") == files
    with pytest.raises(SetupError, match=f"Cannot download {NAME}"):
        weight_files(f"{NAME}:Q4_K_M")
