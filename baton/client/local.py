"""A `baton serve` that belongs to this process, and ends with it."""

import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress

from baton.client.errors import BatonError
from baton.launcher import parent_watch
from baton.launcher.children import ChildSpec, describe_exit, spawn

_DEFAULTS = {"host": "127.0.0.1", "port": 0, "log_level": "warning"}
_SECRETS = "api_key", "cluster_token", "backend_api_key"
# The `BATON_*` variables for these settings describe the user's public cluster, if there is one, and not this one.
_NOT_INHERITED = "host", "port", "api_key", "api_key_file", "tls_cert", "tls_key", "config_server", "announce_url"
_EXIT_TIMEOUT_S = 10.0


class LocalCluster:
    def __init__(self, model: str | os.PathLike[str] | None, flags: Mapping[str, object]) -> None:
        """Starts the cluster without waiting for it. The future `url` is set once it is ready."""
        from baton_common.system.peak_memory import PeakMemorySampler  # here, so that `import baton` loads no pydantic

        environment: dict[str, str | None] = {_variable(name): None for name in _NOT_INHERITED}
        environment |= {_variable(name): None for name, value in flags.items() if value is False}
        given = {name: value for name, value in flags.items() if value is not None and value is not False}
        if flags.get("enable_prefix_caching") is False:  # vLLM's name for the one switch that is on by default
            given["no_prefix_cache"] = True
        environment |= {_variable(name): str(given.pop(name)) for name in _SECRETS if name in given}
        inherited = {name for name in _DEFAULTS if name not in _NOT_INHERITED and _variable(name) in os.environ}
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in inherited}
        arguments = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in (defaults | given).items()
            for value in (values if isinstance(values, list | tuple) else [values])
        ]
        arguments += [] if model is None else ["--", os.fspath(model)]
        self._link, self._process = spawn(ChildSpec("serve", arguments, environment))
        self.memory = PeakMemorySampler(self._process.pid, pss=True, start=False)
        self.url = Future[str]()
        self.url.set_running_or_notify_cancel()  # so that a caller who gives up does not cancel it for all
        self.stop = weakref.finalize(self, _stop, self._link, self._process, self.url, self.memory.sample)
        threading.Thread(target=self._await_url, name="baton-start", daemon=True).start()

    def _await_url(self) -> None:
        """Reads what `baton serve` sends its parent: the cluster's URL, or the reason why it did not start."""
        reason = ""
        with suppress(OSError), self._link.makefile(encoding="utf-8", errors="replace") as lines:
            if (first := lines.readline()).startswith(parent_watch.READY):
                self.memory.start()
                self.url.set_result(first.removeprefix(parent_watch.READY).strip())
                return
            reason = first + lines.read()
        self.url.set_exception(BatonError(reason or describe_exit("serve", self._process.wait())))


def _variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def _stop(link: socket.socket, process: subprocess.Popen[bytes], url: Future[str], sample: Callable[[], int]) -> None:
    sample()  # the memory one last time, for `get_stats` after the shutdown
    process.send_signal(signal.SIGINT if url.done() else signal.SIGTERM)  # SIGTERM ends a start quietly
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_S)
    finally:
        process.kill()
        process.wait()
        link.close()
