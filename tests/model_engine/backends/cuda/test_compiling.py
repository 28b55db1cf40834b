"""Every Triton kernel compiles for real GPUs, as it is launched for models of common shapes. That needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from model_engine.backends.cuda import kernels

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # for one program


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_within_the_shared_memory(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", str(capability), str(SHARED_BYTES[capability])]
    report = json.loads(subprocess.check_output(command, env=environment))
    sources = "".join(file.read_text() for file in Path(kernels.__file__).parent.glob("*.py"))
    assert set(report) == set(re.findall(r"(?<!def )\blaunch\([\s*(]*(\w+),", sources))
    assert not {name: max(sizes) for name, sizes in report.items() if max(sizes) > SHARED_BYTES[capability]}
