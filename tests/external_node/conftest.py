import sys

import pytest

from tests.support.gguf_files import load_random_model, save_gguf


@pytest.fixture(scope="session")
def file(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("gguf")
    return save_gguf(load_random_model(folder), folder / "tiny.gguf")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A host that has only the programs that the test gives it. Each prints a text."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))

    def add(name, output=""):
        (program := folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        program.chmod(0o755)
        return program

    return add
