"""Every Triton kernel compiles for real GPUs, as it is launched for models of common shapes. That needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

SMALL_GPU_SHARED_BYTES = 99 << 10


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.interop.ahead_of_time", str(capability)]
    report = json.loads(subprocess.check_output(command, env=environment))
    assert set(report) == {
        *("store_kv", "attend_tiles", "merge_splits", "multiply_tiles"),
        *("convolve_rows", "update_conv_state", "delta_rule_chunks", "sample_rows"),
    }
    for variants in report.values():
        assert all(variant["cubin_bytes"] > 0 for variant in variants)
        assert capability > 80 or all(variant["shared_bytes"] <= SMALL_GPU_SHARED_BYTES for variant in variants)
