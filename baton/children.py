"""Child processes that run `baton` commands, and that end with their launcher."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from baton import lifeline

_GOODBYE_S = 5.0


@dataclass(frozen=True, eq=False)
class Child:
    command: str
    arguments: Sequence[str]
    environment: Mapping[str, str | None]  # None takes a variable away
    inherited: Sequence[int] = ()  # file descriptors


@dataclass(frozen=True)
class Exit:
    child: Child
    status: int
    reason: str  # one sentence


class Children:
    def __init__(self) -> None:
        self._running: dict[socket.socket, tuple[Child, subprocess.Popen[bytes]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _child, process in self._running.values():
            process.kill()
        for line, (_child, process) in self._running.items():
            process.wait()
            line.close()
        self._running.clear()

    def start(self, child: Child) -> None:
        line, process = spawn(child)
        self._running[line] = child, process

    def stop(self, child: Child, grace_s: float) -> None:
        """Gives it that long to finish its work, and a moment more to tell its clients if it has not."""
        for process in [process for each, process in self._running.values() if each is child]:
            process.terminate()  # first, since a child that is still starting ends quietly on this one
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_s)
            finally:
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GOODBYE_S)

    def next_exit(self, timeout_s: float | None) -> Exit | None:
        ended, _, _ = select.select(self._running, [], [], timeout_s)
        if not ended:
            return None
        child, process = self._running.pop(ended[0])
        with ended[0] as line, line.makefile(errors="replace") as last_words:
            reason = last_words.read()
        status = process.wait()
        return Exit(child, status, reason or describe_end(child.command, status))


def spawn(child: Child) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Returns our end of its lifeline too."""
    ours, theirs = socket.socketpair()
    environment = {**os.environ, **child.environment, lifeline.VARIABLE: str(theirs.fileno())}
    if search_path := environment.get("PYTHONPATH"):  # where an IDE puts the folder with a user's `common.py`
        environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), search_path])
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", child.command, *child.arguments],  # -P: the folder shadows nothing
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in environment.items() if value is not None},
            pass_fds=[theirs.fileno(), *child.inherited],
            start_new_session=True,  # Ctrl-C reaches only the launcher
        )


def describe_end(command: str, status: int) -> str:
    how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"The {command} process {how}."
