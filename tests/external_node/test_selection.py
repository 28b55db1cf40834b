import json
import logging
from shutil import copytree

import pytest
import typer

from baton.cli.main import app
from baton.launcher.backend_choice import choose_backend
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import ExternalEngineSettings, ModelSettings, NodeSettings, Quantization
from tests.support.deployment import free_port
from tests.support.gguf_files import load_random_model, save_gguf
from tests.support.models import CONTEXT, VOCAB_SIZE

GPU = "0, GPU-a, 8192, 7000"


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model, file):
    folder = tmp_path_factory.mktemp("choice")
    config = copytree(tiny_model, folder / "novel") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "novel"}))
    other = save_gguf(load_random_model(folder), folder / "other.gguf", architecture="olmo")
    return {"folder": tiny_model, "gguf": file, "novel folder": config.parent, "novel gguf": other}


@pytest.fixture
def choose(models, cache_dir, install):
    def run(model, node=None, **given):
        checkpoint = Checkpoint(ModelSettings(str(models[model]), cache_dir=cache_dir))
        return choose_backend(checkpoint, NodeSettings(**node or {}), ExternalEngineSettings(**given), None).backend

    return run


@pytest.mark.parametrize(
    ("model", "programs", "expected"),
    [
        ("folder", "llama-server vllm sglang nvidia-smi", "baton"),
        ("gguf", "llama-server", "baton"),
        ("novel gguf", "llama-server vllm nvidia-smi", "llama-cpp"),
        ("novel folder", "llama-server vllm sglang nvidia-smi", "vllm"),
        ("novel folder", "llama-server sglang nvidia-smi", "sglang"),
        ("novel folder", "vllm sglang", "vllm"),
    ],
)
def test_auto_goes_by_the_model_the_gpu_and_what_is_installed(choose, install, caplog, model, programs, expected):
    caplog.set_level(logging.INFO)
    for name in programs.split():
        install(name, GPU)
    assert choose(model) == expected
    assert f"the backend is {expected}, since " in caplog.text


@pytest.mark.parametrize(
    ("model", "programs", "advice"),
    [
        ("novel gguf", "vllm", "its architecture is olmo.* install llama-cpp with `brew"),
        ("novel folder", "llama-server sglang", "architecture 'novel'.* install vllm with `pip.*a GGUF file of it"),
        ("novel folder", "nvidia-smi", "install vllm with .* or sglang with"),
    ],
)
def test_when_nothing_fits_it_says_what_to_install(choose, install, model, programs, advice):
    for name in programs.split():
        install(name, GPU)
    with pytest.raises(SetupError, match=advice):
        choose(model)


@pytest.mark.parametrize("name", ["llama-cpp", "llama.cpp", "llama_cpp", "LlamaCpp", "llama-server"])
def test_the_usual_spellings_are_taken(choose, install, name):
    install("llama-server")
    assert choose("gguf", backend=name) == choose("gguf", n_gpu_layers="auto") == "llama-cpp"


@pytest.mark.parametrize(
    ("model", "given", "complaint"),
    [
        ("gguf", {"backend": "ollama"}, "--backend is one of auto, baton, llama-cpp, vllm, sglang"),
        ("folder", {"backend": "sglang"}, "sglang is not on the PATH. Install it with `pip"),
        ("folder", {"backend": "vllm", "backend_program": "/none"}, "which is no program"),
        ("folder", {"backend": "llama-cpp"}, "needs a GGUF file"),
        ("gguf", {"backend": "vllm"}, "a GGUF file is for --backend llama-cpp"),
        ("gguf", {"backend_args": ["--mlock"]}, "What follows -- is not for Baton's own engine"),
        ("gguf", {"backend": "baton", "n_gpu_layers": "3"}, "--n-gpu-layers is not for Baton's own engine"),
        ("gguf", {"n_gpu_layers": "half"}, "a number, auto or all"),
        ("gguf", {"backend": "llama-cpp", "backend_args": ["--port=1"]}, "Baton sets the engine's --port"),
        ("gguf", {"backend": "llama-cpp", "node": {"tp": 2}}, "--tp does not apply to llama-cpp"),
        ("folder", {"backend": "vllm", "node": {"quantization": Quantization.INT8}}, "--quantization does not apply"),
        ("folder", {"backend": "vllm", "backend_url": "h:1", "backend_args": ["-x"]}, "cannot change the engine"),
    ],
)
def test_flags_that_an_engine_could_not_keep_are_refused(choose, install, model, given, complaint):
    install("llama-server")
    install("vllm")
    with pytest.raises(SetupError, match=complaint):
        choose(model, **given)


def test_a_url_must_lead_to_an_engine(choose, unified):
    with pytest.raises(SetupError, match="Cannot ask"):
        choose("folder", backend_url=f"127.0.0.1:{free_port()}")
    with pytest.raises(SetupError, match="is none of llama-cpp, vllm, sglang"):
        choose("folder", backend_url=unified.url)


@pytest.mark.parametrize("model", ["novel folder", "novel gguf"])
def test_a_master_can_read_a_model_that_only_another_engine_knows(models, cache_dir, model):
    checkpoint = Checkpoint(ModelSettings(str(models[model]), cache_dir=cache_dir))
    assert (checkpoint.vocab_size, checkpoint.max_model_len) == (VOCAB_SIZE, CONTEXT)
    assert checkpoint.load_tokenizer().encode("ab", add_special_tokens=False) == [*b"ab"]


@pytest.mark.parametrize(
    ("line", "own", "passed"),
    [
        ("serve m -- -ngl 3", "m", ["-ngl", "3"]),
        ("serve m --port 1 -- --mlock", "m", ["--mlock"]),
        ("serve -- -ngl 3", None, ["-ngl", "3"]),
        ("serve -- m --port 1 -- x", "m", ["--port", "1", "--", "x"]),
        ("unified --backend vllm -- --enforce-eager", None, ["--enforce-eager"]),
        ("chat m --stop -- -- -x", "m", ["-x"]),
        ("bench m --", "m", []),
        ("serve -- -model", "-model", []),
        ("generate --n-gpu-layers 0 -- --mlock", None, ["--mlock"]),
        ("generate -- -5", "-5", []),
        ("generate --stop -- hello", "hello", []),
    ],
)
def test_what_follows_two_dashes_is_the_engines_unless_it_is_the_model_or_the_prompt(line, own, passed):
    name, *words = line.split()
    values = typer.main.get_command(app).commands[name].make_context(name, words).params
    given = values["prompt" if name == "generate" else "model"]
    assert (None if given == ModelSettings().model else given, list(values["backend_args"] or ())) == (own, passed)
