"""Reaches into the nodes that `baton serve` starts, here or on Ray, which no test starts itself."""

import os
from pathlib import Path

_HOOK = """
import pathlib, sys, time

if sys.orig_argv[2:4] == ["-m", "baton"] and sys.orig_argv[4] in ("prefill", "decode", "unified"):
    from model_engine.scheduler import Scheduler

    commit = Scheduler.commit
    Scheduler.commit = lambda *arguments: time.sleep(0.02) or commit(*arguments)
    flags = pathlib.Path(__file__).with_name("flags")
    sys.argv += flags.read_text().split()
    while flags.with_name("hold").exists():
        time.sleep(0.05)
"""


class LaunchedNodes:
    """With `environment`, they are `unhurried`. They add the flags in `flags`, and do not start while `hold` exists."""

    def __init__(self, folder):
        (folder := Path(folder, "hook")).mkdir()
        (folder / "sitecustomize.py").write_text(_HOOK)
        self.flags, self.hold = folder / "flags", folder / "hold"
        self.flags.touch()
        search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": search_path}
