"""Controls the nodes that `baton serve` starts, here or on Ray, through a `sitecustomize` module."""

import os
from pathlib import Path

_HOOK = """
import pathlib, sys, time

if sys.orig_argv[2:4] == ["-m", "baton"] and sys.orig_argv[4] in ("prefill", "decode", "unified"):
    from model_engine.scheduling.scheduler import Scheduler

    commit = Scheduler.commit
    Scheduler.commit = lambda *arguments: time.sleep(0.02) or commit(*arguments)
    flags = pathlib.Path(__file__).with_name("flags")
    sys.argv += flags.read_text().split()
    while flags.with_name("hold").exists():
        time.sleep(0.05)
"""


class LaunchedNodes:
    """Nodes that inherit `environment` step slowly, add the flags in the file `flags`, and wait while `hold` exists."""

    def __init__(self, folder):
        (folder := Path(folder, "hook")).mkdir()
        (folder / "sitecustomize.py").write_text(_HOOK)
        self.flags, self.hold = folder / "flags", folder / "hold"
        self.flags.touch()
        search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": search_path}
