"""A `baton serve` that belongs to this process, and ends with it."""

import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from baton.client.errors import BatonError
from baton.client.memory import PeakMemorySampler
from baton.launcher import parent_watch
from baton.launcher.children import ChildSpec, describe_end, spawn

_DEFAULTS = {"host": "127.0.0.1", "port": 0, "log_level": "warning"}
_SECRETS = "api_key", "cluster_token", "backend_api_key"
# These describe the user's public cluster, if there is one.
_NOT_INHERITED = "host", "port", "api_key", "tls_cert", "tls_key", "config_server", "announce_url"
_GOODBYE_S = 10.0


class LocalCluster:
    def __init__(self, model: str | os.PathLike[str] | None, flags: Mapping[str, object]) -> None:
        """It starts at once, and `url` is set when it is ready."""
        environment: dict[str, str | None] = {_variable(name): None for name in _NOT_INHERITED}
        environment |= {_variable(name): None for name, value in flags.items() if value is False}
        given = {name: value for name, value in flags.items() if value is not None and value is not False}
        environment |= {_variable(name): str(given.pop(name)) for name in _SECRETS if name in given}
        defaults = {
            name: value
            for name, value in _DEFAULTS.items()
            if name in _NOT_INHERITED or _variable(name) not in os.environ
        }
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in (defaults | given).items()
            for value in (values if isinstance(values, list | tuple) else [values])
        ]
        arguments += [] if model is None else ["--", os.fspath(model)]
        self._line, self._process = spawn(ChildSpec("serve", arguments, environment))
        self.memory = PeakMemorySampler(self._process.pid)
        self.url = Future[str]()
        self.url.set_running_or_notify_cancel()  # so that a waiter who gives up does not cancel it for all
        self.stop = weakref.finalize(self, _stop, self._line, self._process, self.url, self.memory)
        threading.Thread(target=self._listen, name="baton-start", daemon=True).start()

    def _listen(self) -> None:
        """For the URL, or for why there is none."""
        reason = ""
        with suppress(OSError), self._line.makefile(encoding="utf-8", errors="replace") as words:
            if (first := words.readline()).startswith(parent_watch.READY):
                self.memory.start()
                self.url.set_result(first.removeprefix(parent_watch.READY).strip())
                return
            reason = first + words.read()
        self.url.set_exception(BatonError(reason or describe_end("serve", self._process.wait())))


def _variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def _stop(line: socket.socket, process: subprocess.Popen[bytes], url: Future[str], memory: PeakMemorySampler) -> None:
    memory.stop()
    process.send_signal(signal.SIGINT if url.done() else signal.SIGTERM)  # the latter ends a start quietly
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GOODBYE_S)
    finally:
        process.kill()
        process.wait()
        line.close()
