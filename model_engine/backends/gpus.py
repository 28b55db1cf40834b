"""Finds the NVIDIA GPUs that torch can compute on, numbered as torch numbers them.

They are probed in a throwaway process, since a process that touches a GPU keeps hundreds of its megabytes until it
exits. A host without a driver starts no process and imports no torch.
"""

import ctypes
import json
import logging
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from baton_common.errors import SetupError
from baton_common.system import nvidia

logger = logging.getLogger(__name__)

INSTALL_TORCH = "install it with `pip install 'baton-serve[torch]'`"
_TIMEOUT_S = 300.0
_OCCUPIED = "out of memory", "busy or unavailable"  # CUDA's errors for a GPU that other programs have taken


class UsableGpu(NamedTuple):
    device: str
    free_bytes: int
    total_bytes: int


class DetectedGpus(NamedTuple):
    usable: tuple[UsableGpu, ...] = ()
    problems: tuple[str, ...] = ()  # why the other GPUs cannot be used


@cache
def survey_gpus() -> DetectedGpus:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_driver():
        return DetectedGpus()
    if find_spec("torch") is None:
        return DetectedGpus(problems=(f"torch is missing; {INSTALL_TORCH}",))
    command = [sys.executable, "-P", str(Path(__file__).with_name("gpu_probe.py"))]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return DetectedGpus(problems=(f"CUDA gave no answer in {_TIMEOUT_S:.0f} s",))
    if probe.returncode:
        lines = probe.stderr.strip().splitlines() or [f"torch ended with status {probe.returncode}"]
        return DetectedGpus(problems=(lines[-1].rstrip("."),))
    gpus = json.loads(probe.stdout.splitlines()[-1])
    errors = {gpu["device"]: gpu["error"].partition("\n")[0] for gpu in gpus if "error" in gpu}
    usable = tuple(UsableGpu(**gpu) for gpu in gpus if "error" not in gpu)
    return DetectedGpus(usable, tuple(f"{device} says {error}" for device, error in errors.items()))


@cache
def automatic_gpus() -> tuple[UsableGpu, ...]:
    """The GPUs that `--device auto` may take. The user is told, once, of any that cannot be used."""
    usable, problems = survey_gpus()
    reasons = "; ".join(problems)
    if usable and problems:
        logger.warning("--device auto leaves out a GPU that torch cannot use: %s", reasons)
    elif any(words in reasons for words in _OCCUPIED):  # a busy GPU may come free, but a CPU node stays one
        raise SetupError(f"No GPU is free ({reasons}); stop what runs there, or give --device cpu.")
    elif problems:
        logger.warning("this host has an NVIDIA driver, but --device auto takes the CPU: %s", reasons)
    return usable


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return bool(nvidia.list_gpus())  # a container may have nvidia-smi without libcuda, which torch then explains
    return True
