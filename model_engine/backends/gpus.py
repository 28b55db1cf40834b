"""The NVIDIA GPUs that torch can compute on, in its own numbering.

They are tried in a throwaway process, since whoever touches a card keeps hundreds of its megabytes until it exits. A
host without a driver starts no process and imports no torch.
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

log = logging.getLogger(__name__)

INSTALL_TORCH = "install it with `pip install 'baton-serve[torch]'`"
_TIMEOUT_S = 300.0
_OCCUPIED = "out of memory", "busy or unavailable"  # CUDA's words for a card that other programs have taken


class Gpu(NamedTuple):
    device: str
    free_bytes: int
    total_bytes: int


class GpuSurvey(NamedTuple):
    usable: tuple[Gpu, ...] = ()
    obstacles: tuple[str, ...] = ()  # why the others are not


@cache
def survey_gpus() -> GpuSurvey:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_driver():
        return GpuSurvey()
    if find_spec("torch") is None:
        return GpuSurvey(obstacles=(f"torch is missing; {INSTALL_TORCH}",))
    command = [sys.executable, "-P", str(Path(__file__).with_name("gpu_trial.py"))]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return GpuSurvey(obstacles=(f"CUDA gave no answer in {_TIMEOUT_S:.0f} s",))
    if trial.returncode:
        said = trial.stderr.strip().splitlines() or [f"torch ended with status {trial.returncode}"]
        return GpuSurvey(obstacles=(said[-1].rstrip("."),))
    cards = json.loads(trial.stdout.splitlines()[-1])
    errors = {card["device"]: card["error"].partition("\n")[0] for card in cards if "error" in card}
    usable = tuple(Gpu(**card) for card in cards if "error" not in card)
    return GpuSurvey(usable, tuple(f"{device} says {error}" for device, error in errors.items()))


@cache
def automatic_gpus() -> tuple[Gpu, ...]:
    """Those that `--device auto` may take. It tells the user, once, of any that it passes over."""
    usable, obstacles = survey_gpus()
    reasons = "; ".join(obstacles)
    if usable and obstacles:
        log.warning("--device auto leaves out a GPU that torch cannot use: %s", reasons)
    elif any(words in reasons for words in _OCCUPIED):  # that may pass, while a node on the CPU would stay there
        raise SetupError(f"No GPU is free ({reasons}); stop what runs there, or give --device cpu.")
    elif obstacles:
        log.warning("this host has an NVIDIA driver, but --device auto takes the CPU: %s", reasons)
    return usable


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return bool(nvidia.cards())  # a container may have the tool without the library, which torch then explains
    return True
