import shutil

import pytest

from tests.support.deployment import Deployment
from tests.support.engines import Probe
from tests.support.models import random_prompt, save_random_model

PROMPT = random_prompt(20)


def flip_the_middle(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


def logits(model, cache):
    return Probe(model, cache).generate([PROMPT], 2)[0][1].tobytes()


@pytest.fixture
def warm_cache(tiny_model, cache_dir, tmp_path):
    """A private cache that has the kernels already."""
    Probe(tiny_model, cache_dir)
    shutil.copytree(cache_dir / "kernels", tmp_path / "cache" / "kernels")
    return tmp_path / "cache"


@pytest.mark.parametrize("folder", ["weights", "digests"])
@pytest.mark.parametrize("damage", [flip_the_middle, lambda file: file.write_bytes(b""), lambda file: file.unlink()])
def test_packed_weights_are_reused_and_what_is_damaged_is_rebuilt(folder, damage, tiny_model, warm_cache):
    expected = logits(tiny_model, warm_cache)
    (file,) = (path for path in (warm_cache / folder).iterdir() if not path.suffix)
    sound, written_at = file.read_bytes(), file.stat().st_mtime_ns
    assert logits(tiny_model, warm_cache) == expected
    assert file.stat().st_mtime_ns == written_at

    damage(file)
    assert logits(tiny_model, warm_cache) == expected
    assert file.read_bytes() == sound


def test_new_weights_in_the_same_folder_are_not_served_from_the_cache(warm_cache, cache_dir, tmp_path):
    old = logits(save_random_model(tmp_path / "model", seed=1), warm_cache)
    new = logits(save_random_model(tmp_path / "model", seed=2), warm_cache)
    assert old != new == logits(save_random_model(tmp_path / "fresh", seed=2), cache_dir)


def test_weights_that_other_code_packed_are_packed_again(tiny_model, warm_cache, monkeypatch):
    Probe(tiny_model, warm_cache)
    (file,) = (path for path in (warm_cache / "weights").iterdir() if not path.suffix)
    before = file.read_bytes()
    monkeypatch.setattr("model_engine.backends.cpu.packed_file.code_digest", lambda: "another release")
    Probe(tiny_model, warm_cache)
    assert file.read_bytes() != before


@pytest.mark.slow
def test_compiled_kernels_are_reused_and_damaged_ones_are_compiled_again(tiny_model, warm_cache, unified, tmp_path):
    def start():
        with Deployment(tiny_model, tmp_path) as deployment:
            deployment.serve("--unified=1", f"--cache-dir={warm_cache}")
            assert deployment.complete(PROMPT) == unified.complete(PROMPT)
            return deployment.processes[0].log

    compiled = {file: file.stat().st_mtime_ns for file in warm_cache.rglob("*.nbc")}
    assert compiled
    assert "compiling" not in start()
    assert compiled == {file: file.stat().st_mtime_ns for file in warm_cache.rglob("*.nbc")}
    for file in compiled:
        flip_the_middle(file)
    assert "compiling" in start()
