"""The cores and the memory that this process may really use, a container's limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups v2 and then v1: the limit, the usage, and the line of memory.stat that counts reclaimable bytes.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def free_memory_bytes(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit.isdigit():
                    words = _words(group / "memory.stat")
                    stat = dict(zip(words[::2], words[1::2], strict=False))
                    free = min(free, int(limit) - int(usage) + int(stat.get(reclaimable, 0)))
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and each one above it, since a limit on any of them binds."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
