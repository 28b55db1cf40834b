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

_EXIT_GRACE_S = 5.0


@dataclass(frozen=True, eq=False)
class ChildSpec:
    command: str
    arguments: Sequence[str]
    environment: Mapping[str, str | None]  # None unsets a variable
    inherited: Sequence[int] = ()  # file descriptors


@dataclass(frozen=True)
class ChildExit:
    child: ChildSpec
    status: int
    reason: str  # one sentence


class ChildProcess:
    """A running child. Its `fileno` becomes readable, for `select`, once the child has exited."""

    def __init__(self, child: ChildSpec) -> None:
        self.child = child
        self._socket, self._process = spawn(child)
        self.pid = self._process.pid
        self.fileno = self._socket.fileno
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def stop(self, grace_s: float) -> None:
        """Gives the child `grace_s` to finish its requests, and then a moment to tell the clients that remain."""
        self.terminate()  # SIGTERM comes first, since a child that is still starting exits quietly on it
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        finally:
            self._process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_GRACE_S)

    def wait(self) -> ChildExit:
        with self._socket.makefile(errors="replace") as file:
            reason = file.read()
        status = self._process.wait()
        return ChildExit(self.child, status, reason or describe_exit(self.child.command, status))

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._socket.close()


def spawn(child: ChildSpec) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Starts the child. Returns the launcher's end of the parent-watch socket, and the process."""
    ours, theirs = socket.socketpair()
    environment = {**os.environ, **child.environment, parent_watch.VARIABLE: str(theirs.fileno())}
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", "baton", child.command, *child.arguments],  # -P: ignore modules in the cwd
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in environment.items() if value is not None},
            pass_fds=[theirs.fileno(), *child.inherited],
            start_new_session=True,  # Ctrl-C reaches only the launcher
        )


@contextmanager
def killing_leftover_children() -> Iterator[None]:
    """Kills the children started in the block. A signal can arrive before a new child has an owner to stop it."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - before:
            with suppress(psutil.NoSuchProcess):
                child.kill()
                child.wait()


def describe_exit(command: str, status: int) -> str:
    how = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"The {command} process {how}."
