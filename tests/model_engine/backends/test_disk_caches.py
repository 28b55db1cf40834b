import gc
import os
import shutil
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton_common.settings import CpuIsa, Dtype, KernelBackendName, Quantization
from baton_common.system import disk_cache
from model_engine.backends.core_share import CoreShare
from model_engine.backends.cpu.packed_file import PackedWeightFile
from model_engine.weights import WeightPrecision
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


def entries(folder):
    return {path for path in folder.iterdir() if not path.suffix}


def left_behind(entry, size_bytes, used_at=0):
    """Makes a cache entry as an earlier run would have left it. The file is sparse, and so takes no room."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.open("wb") as file:
        file.truncate(size_bytes)
    os.utime(entry, (used_at, used_at))
    return entry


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
    intact, written_at = file.read_bytes(), file.stat().st_mtime_ns
    assert logits(tiny_model, warm_cache) == expected
    assert file.stat().st_mtime_ns == written_at

    damage(file)
    assert logits(tiny_model, warm_cache) == expected
    assert file.read_bytes() == intact


def test_new_weights_in_the_same_folder_are_not_served_from_the_cache(warm_cache, cache_dir, tmp_path):
    old = logits(save_random_model(tmp_path / "model", seed=1), warm_cache)
    new = logits(save_random_model(tmp_path / "model", seed=2), warm_cache)
    assert old != new == logits(save_random_model(tmp_path / "fresh", seed=2), cache_dir)


def test_weights_that_other_code_packed_are_packed_again(tiny_model, warm_cache, monkeypatch):
    Probe(tiny_model, warm_cache)
    (file,) = (path for path in (warm_cache / "weights").iterdir() if not path.suffix)
    before = file.read_bytes()
    monkeypatch.setattr("model_engine.backends.cpu.packed_file.build_digest", lambda: "another release")
    Probe(tiny_model, warm_cache)
    assert file.read_bytes() != before


def test_by_default_old_packed_weights_go_and_a_users_own_files_stay(tiny_model, warm_cache):
    folder, gigabytes = warm_cache / "weights", 10**9
    oldest = left_behind(folder / f"{'a' * 32}-int8-panel16", 12 * gigabytes, used_at=1)
    cut_short = left_behind(folder / f"{'b' * 32}-mostly-float16-panel32-tp2-pp1-rank0.partial", 12 * gigabytes, 2)
    newest = left_behind(folder / f"{'c' * 32}-int4-panel16", 12 * gigabytes, used_at=3)
    own = left_behind(folder / "model.safetensors", 30 * gigabytes)
    Probe(tiny_model, warm_cache)
    assert [file.exists() for file in (oldest, cut_short, newest, own)] == [False, False, True, True]
    assert not list(folder.glob("[ab]" * 32 + "*")), "nor do their locks stay"


def test_the_weights_that_go_are_those_that_were_started_longest_ago(tiny_model, warm_cache):
    def start(**settings):
        Probe(tiny_model, warm_cache, **settings)
        gc.collect()
        return {entry.name.split("-")[1] for entry in entries(warm_cache / "weights")}

    start(dtype=Dtype.BFLOAT16)
    (first,) = entries(warm_cache / "weights")
    start(dtype=Dtype.FLOAT16)
    start(dtype=Dtype.BFLOAT16)
    assert start(quantization=Quantization.INT8, max_cache_gb=2.5 * first.stat().st_size / 1e9) == {"bfloat16", "int8"}


def test_a_full_disk_evicts_weights_that_are_within_the_limit(tiny_model, warm_cache, monkeypatch):
    old = left_behind(warm_cache / "weights" / f"{'a' * 32}-int8-panel16", 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    Probe(tiny_model, warm_cache)
    assert not old.exists()


@pytest.mark.parametrize("precision", WeightPrecision)
def test_weights_of_every_precision_are_evicted(precision, tmp_path):
    weights = SimpleNamespace(digest="a" * 32, precision=f"mostly-{precision}", shard="-tp2-pp1-rank0")
    PackedWeightFile(weights, CpuIsa.AVX512_BF16, tmp_path, 1000).load()
    assert entries(tmp_path / "weights")
    disk_cache.evict(tmp_path / "weights", limit_bytes=0)
    assert not entries(tmp_path / "weights")


def test_what_another_process_uses_stays_until_that_process_is_killed(deployment, warm_cache):
    deployment.master()
    node = deployment.node("unified", f"--cache-dir={warm_cache}")
    deployment.wait_for_nodes(1)

    def survivors():
        for kind in ("weights", "kernels", "cores"):
            disk_cache.evict(warm_cache / kind, limit_bytes=0)
        return [len(entries(warm_cache / kind)) for kind in ("weights", "kernels", "cores")]

    assert survivors() == [1, 1, 1]
    node.kill()
    node.wait()
    assert survivors() == [0, 0, 0]
    assert not [path for path in warm_cache.glob("*/*") if path.parent.name != "digests"]


@pytest.mark.parametrize("kind", ["kernels", "gguf", "digests", "cores"])
def test_the_small_kinds_of_entry_are_bounded_too(kind, tmp_path):
    old = tmp_path / kind / ("a" * 16)
    if kind in ("kernels", "gguf"):
        left_behind(old / "part", 10**9)
        with disk_cache.verified_folder(tmp_path / kind / ("b" * 16)):
            pass
    else:
        left_behind(old, 10**9)
        disk_cache.file_digest(Path(__file__), tmp_path)
        CoreShare(1, None, tmp_path)
    assert not old.exists()
    assert len(entries(tmp_path / kind)) == 1


@pytest.mark.parametrize("kernels", [KernelBackendName.CPU, KernelBackendName.REFERENCE])
def test_a_build_that_could_give_other_bits_has_other_numerics(kernels, tiny_model, warm_cache, monkeypatch):
    def numerics():
        return Probe(tiny_model, warm_cache, kernels=kernels).engine.numerics

    read, version, usual = Path.read_bytes, metadata.version, numerics()
    assert numerics() == usual
    for edited in (
        "model_engine/models/llama.py",
        "model_engine/sampling/logits_processors.py",
        "model_engine/sampling/sampler.py",
        "model_engine/weights/quantization.py",
        "model_engine/backends/reference/mixers.py",
        "common/baton_common/grammars.py",
        "node_runtime/hooks/encoder.py",
    ):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda path, end=edited: read(path) + b"#" * path.match(end))
            assert numerics() != usual, edited
    for library in ("numpy", "llguidance", "transformers"):
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "version", lambda name, other=library: version(name) + "1" * (name == other))
            assert numerics() != usual, library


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
