"""Child processes that run `baton` commands, and that end with their launcher."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from baton.launcher import parent_watch

_GOODBYE_S = 5.0


@dataclass(frozen=True, eq=False)
class ChildSpec:
    command: str
    arguments: Sequence[str]
    environment: Mapping[str, str | None]  # None takes a variable away
    inherited: Sequence[int] = ()  # file descriptors


@dataclass(frozen=True)
class ChildExit:
    child: ChildSpec
    status: int
    reason: str  # one sentence


class ChildProcess:
    """One run of a child. To `select`, it is readable once it has ended."""

    def __init__(self, child: ChildSpec) -> None:
        self.child = child
        self._line, self._process = spawn(child)
        self.pid = self._process.pid
        self.fileno = self._line.fileno
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def stop(self, grace_s: float) -> None:
        """Gives it that long to finish its work, and a moment more to tell its clients if it has not."""
        self.terminate()  # first, since a child that is still starting ends quietly on this one
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        finally:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GOODBYE_S)

    def wait(self) -> ChildExit:
        with self._line.makefile(errors="replace") as last_words:
            reason = last_words.read()
        status = self._process.wait()
        return ChildExit(self.child, status, reason or describe_end(self.child.command, status))

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._line.close()


def spawn(child: ChildSpec) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Returns our end of its lifeline too."""
    ours, theirs = socket.socketpair()
    environment = {**os.environ, **child.environment, parent_watch.VARIABLE: str(theirs.fileno())}
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", child.command, *child.arguments],  # -P: the folder shadows nothing
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in environment.items() if value is not None},
            pass_fds=[theirs.fileno(), *child.inherited],
            start_new_session=True,  # Ctrl-C reaches only the launcher
        )


@contextmanager
def leaving_no_child() -> Iterator[None]:
    """A signal can interrupt the block after a child has started, and before anything has taken charge of it."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - before:
            with suppress(psutil.NoSuchProcess):
                child.kill()
                child.wait()


def describe_end(command: str, status: int) -> str:
    how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"The {command} process {how}."
