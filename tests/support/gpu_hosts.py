"""A host that seems to have NVIDIA GPUs: stand-ins for nvidia-smi, and for the part of torch that probes the GPUs."""

import os
from pathlib import Path

GIB = 1 << 30
# What torch raises, with the lines that follow the first.
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by downloading "
    "and installing a new version."
)
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be..."
OUT_OF_MEMORY = "CUDA error: out of memory\nCUDA kernel errors might be..."

_TORCH = """
import sys, threading
from types import SimpleNamespace

if not sys.argv[0].endswith("gpu_probe.py"):
    threading.Event().wait()  # a node that was given a GPU gets no further

def answer(value):
    if isinstance(value, str):
        raise RuntimeError(value)
    return value

def ones(size, device):
    answer(gpus[int(device[5:])])
    return SimpleNamespace(add=lambda term: SimpleNamespace(item=lambda: 2.0))

__version__, version = "2.11.0", SimpleNamespace(cuda=built_for)
cuda = SimpleNamespace(
    init=lambda: answer(driver), device_count=lambda: len(gpus), mem_get_info=lambda device: gpus[int(device[5:])]
)
"""


def fake_gpu(total_gib, taken_gib=0.0):
    """A GPU's free and total bytes, as a process sees them once the driver has taken that process's part."""
    return int((total_gib - taken_gib - 0.5) * GIB), int(total_gib * GIB)


def gpu_host(folder, *gpus, driver=None, built_for="13.0"):
    """The environment variables that give a process these GPUs. A GPU or driver given as text raises that error."""
    (folder := Path(folder) / "gpu-host").mkdir(exist_ok=True)
    (folder / "torch.py").write_text(f"gpus, driver, built_for = {gpus!r}, {driver!r}, {built_for!r}\n{_TORCH}")
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 8192, 8192'\n")
    (folder / "nvidia-smi").chmod(0o755)
    paths = {name: [str(folder), os.environ.get(name)] for name in ("PATH", "PYTHONPATH")}
    variables = {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}
    return variables | {"BATON_DEVICE": "auto", "CUDA_VISIBLE_DEVICES": "0"}
