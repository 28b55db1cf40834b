"""What `nvidia-smi` says of this host's GPUs. It costs no import of torch, and takes none of their memory."""

import os
import subprocess
from collections.abc import Container
from typing import NamedTuple

_TIMEOUT_S = 10.0


class GpuMemory(NamedTuple):
    name: str  # its UUID, by which CUDA_VISIBLE_DEVICES can select it
    total_bytes: int
    free_bytes: int


def list_gpus() -> list[GpuMemory]:
    """The GPUs that this process may use, in the order in which CUDA numbers them."""
    rows = [row for row in _query("gpu", "index,uuid,memory.total,memory.free") if "".join(row[2:]).isdigit()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = filter(None, map(str.strip, visible.split(",")))
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    return [GpuMemory(uuid, int(total) << 20, int(free) << 20) for _, uuid, total, free in rows]


def used_bytes(pids: Container[int]) -> int:
    rows = (row for row in _query("compute-apps", "pid,used_memory") if "".join(row).isdigit())
    return sum(int(used) << 20 for pid, used in rows if int(pid) in pids)


def _query(subject: str, columns: str) -> list[list[str]]:
    """Sizes are in MiB, or words such as [N/A]."""
    command = ["nvidia-smi", f"--query-{subject}={columns}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([cell.strip() for cell in line.split(",")] for line in table.splitlines())
    return [row for row in rows if len(row) == columns.count(",") + 1]
