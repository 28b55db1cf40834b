"""The master's process under `baton serve`, and the socket that carries node lists and resize requests from it."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Self

from baton.launcher.children import ChildExit, ChildProcess, ChildSpec
from baton.launcher.supervision.connection_keeper import ConnectionKeeper
from baton.launcher.supervision.replica_set import log_restart
from baton.launcher.supervision.restart_backoff import RestartBackoff
from baton_common.protocol.scaling import MAX_DATAGRAM_BYTES, TO_LAUNCHER, TO_MASTER, LauncherMessage, ResizeResult


class MasterProcess:
    def __init__(self, command: Callable[[], ChildSpec], expected_nodes: int) -> None:
        """Only the first master waits for `expected_nodes`, since the cluster may be resized before a restart."""
        self.channel, self._child_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self.channel.setblocking(False)
        for end in (self.channel, self._child_end):
            for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):  # the buffers limit the size of a datagram
                end.setsockopt(socket.SOL_SOCKET, buffer, MAX_DATAGRAM_BYTES)
        self._command = command
        self._restarts, self._keeper = RestartBackoff[MasterProcess](), ConnectionKeeper()
        self.process: ChildProcess | None = self._start(f"--expected-nodes={expected_nodes}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            self.process.close()
        self.channel.close()
        self._child_end.close()

    def messages(self) -> Iterator[LauncherMessage]:
        with suppress(BlockingIOError):
            while True:
                yield TO_LAUNCHER.decode(self.channel.recv(MAX_DATAGRAM_BYTES))

    def send_result(self, outcome: ResizeResult) -> None:
        with suppress(BlockingIOError):  # the master has stopped reading
            self.channel.send(TO_MASTER.encode(outcome))

    def reap(self) -> ChildExit:
        assert self.process is not None
        ended = self.process.wait()
        self.process.close()
        self.process = None
        return ended

    def restart_later(self, ended: ChildExit) -> None:
        log_restart(ended, self._restarts.schedule(self, monotonic(), failed=ended.status != 0))

    def restart_if_due(self) -> None:
        if self._restarts.take_due(monotonic()):
            self.process = self._start()

    def stop(self, grace_s: float) -> None:
        if self.process:
            self.process.stop(grace_s)

    def _start(self, *flags: str) -> ChildProcess:
        line, child = self._child_end.fileno(), self._command()
        with self._keeper.for_new_master() as handover:
            flags += f"--launcher-fd={line}", *(f"--handover-fd={descriptor}" for descriptor in handover)
            inherited = *child.inherited, line, *handover
            return ChildProcess(replace(child, arguments=[*child.arguments, *flags], inherited=inherited))
