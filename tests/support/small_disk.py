"""A real file system that is quickly full. It is mounted in a namespace of its own, so nothing can be left behind."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def small_disk(folder, megabytes):
    """Yields the path by which any process reaches it, or None if there is no right to mount one."""
    script = f'mount -t tmpfs -o size={megabytes}m none "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", 'exec unshare --mount sh -c "$0" "$1"', script, folder], **pipes) as holder:
        yield Path(f"/proc/{holder.pid}/root{folder}") if holder.stdout.readline() else None
        holder.kill()


@contextmanager
def filled(disk):
    with (filler := disk / "filler").open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))
    try:
        yield
    finally:
        filler.unlink()
