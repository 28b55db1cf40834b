"""The kernels for Arm under qemu-user, against this host's baseline. `make test-arm` sets up their Python."""

import json
import os
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

from tests.support.gguf_files import GROUPS_OF_32, K_QUANTS, load_random_model, save_gguf
from tests.support.models import save_random_model

pytestmark = pytest.mark.timeout(3600)  # the first engine compiles the kernels under emulation

ROOT = Path(__file__).parents[2]
ARM = ROOT / ".venv-arm"
CACHE = ARM / "cache"  # it outlasts the run, so that only a change to the kernels compiles them again
NEWEST_CPU = "max,sve=off,sme=off,pauth=off"  # libc would use these three, which are slow to emulate
ISAS = "baseline", "dotprod", "i8mm"
CASES = {
    "bfloat16": ("llama", {}),
    "float16": ("llama", {"dtype": "float16"}),
    "int8": ("llama", {"quantization": "int8"}),
    "int4": ("llama", {"quantization": "int4"}),
    "k-quants": ("k-quants", {}),
    "groups-of-32": ("groups-of-32", {}),
    "int8-kv": ("llama", {"quantization": "int8", "kv_cache_dtype": "int8"}),
    "recurrence": ("qwen3.5", {"quantization": "int8"}),
}


def emulate(cpu, *arguments):
    """Runs the Python for Arm, and returns what it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "common", ARM / "packages")))
    environment |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+neon"}  # LLVM would read the host's cpuinfo
    libc, python = ARM / "python/aarch64-conda-linux-gnu/sysroot", ARM / "python/bin/python"
    command = ["qemu-aarch64", "-cpu", cpu, "-L", libc, python, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def save_mixed_gguf(folder, kinds):
    """The types take turns, but a gate and its up share one, since they are packed together."""
    model = load_random_model(folder, hidden_size=256, intermediate_size=512, head_dim=64, num_hidden_layers=2)
    turns, chosen = cycle(kinds), {}

    def type_of(name):
        name = name.replace("up_proj", "gate_proj")
        chosen[name] = chosen[name] if name in chosen else next(turns)
        return chosen[name]

    return save_gguf(model, folder / "model.gguf", type_of)


@pytest.fixture(scope="module")
def results(tmp_path_factory, family):
    """A folder with a file for each case and ISA. One process makes all of a side's, since a start is slow."""
    folder = tmp_path_factory.mktemp("arm")
    models = {
        "llama": save_random_model(folder / "llama", intermediate_size=300),  # a whole group and a short one
        "k-quants": save_mixed_gguf(folder / "k-quants", K_QUANTS),
        "groups-of-32": save_mixed_gguf(folder / "groups-of-32", GROUPS_OF_32),
        "qwen3.5": family("qwen3.5"),
    }

    def arguments(side, isas):
        jobs = [
            (str(models[model]), settings | {"cpu_isa": isa}, str(folder / f"{side}-{case}-{isa}.npz"))
            for case, (model, settings) in CASES.items()
            for isa in isas
        ]
        return "-m", "tests.arm.generate", str(CACHE), json.dumps(jobs)

    subprocess.run([sys.executable, *arguments("host", ["baseline"])], cwd=ROOT, check=True)
    emulate(NEWEST_CPU, *arguments("arm", ISAS))
    return folder


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("case", CASES)
def test_kernels_for_arm_give_the_bits_of_this_hosts_baseline(case, isa, results):
    with np.load(results / f"arm-{case}-{isa}.npz") as arm, np.load(results / f"host-{case}-baseline.npz") as host:
        assert host["logits"].std() > 0.5, "flat logits would hide a mistake"
        np.testing.assert_array_equal(arm["logits"], host["logits"])
        np.testing.assert_array_equal(arm["token_ids"], host["token_ids"])


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [(NEWEST_CPU, "i8mm dotprod baseline"), ("neoverse-n1", "dotprod baseline"), ("cortex-a72", "baseline")],
)
def test_auto_tries_the_isas_that_the_cpu_has_fastest_first(cpu, expected):
    script = "from model_engine.backends.cpu.isa import *; print(*candidates(CpuIsa.AUTO, {WeightPrecision.INT8}))"
    assert emulate(cpu, "-c", script).strip() == expected
