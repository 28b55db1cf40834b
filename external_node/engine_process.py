"""An engine's processes, which end with the node however that ends.

They form a process group, whose first member is a shell that only reads from a pipe. The system closes that pipe
when the node dies, and the shell then kills the group.
"""

import asyncio
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from baton_common.errors import SetupError

logger = logging.getLogger(__name__)

_WATCHDOG = "/bin/sh", "-c", "read _; kill -s KILL 0"
_EXIT_TIMEOUT_S = 3.0
_KEPT_LINES, _LINE_CHARACTERS = 400, 2000
# The surest sign of a fault comes first, since engines also mention errors that they recover from.
_ERROR_PATTERNS = r"\w(Error|Exception): ", r"\berror: |\berror (loading|while)|ASSERT", r"out of memory|failed to"
_ANSI_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def find_program(name: str) -> Path | None:
    """Looks on the PATH, and then in Baton's own virtual environment, which need not be activated."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return Path(found).absolute() if found else None


class ExternalEngineProcess:
    """A running engine. Its output is logged at the debug level, with `secret` masked."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], secret: str) -> None:
        self._secret = secret
        self._lines = deque[str](maxlen=_KEPT_LINES)
        self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        variables = {name: value for name, value in {**os.environ, **environment}.items() if "BATON_" not in name}
        # An engine in an environment of its own looks for its tools there.
        variables["PATH"] = os.pathsep.join([str(Path(command[0]).parent), variables.get("PATH", os.defpath)])
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=variables,
                process_group=self._watchdog.pid,
                errors="replace",
            )
        except OSError as error:
            self._watchdog.communicate()
            raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from error
        self.pid = self._process.pid
        self._status = asyncio.get_running_loop().run_in_executor(None, self._process.wait)
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), name="engine", daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Gives the engine a moment to remove its shared memory, and then kills its process group."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self._watchdog.communicate()
        self._process.kill()
        self._process.wait()

    async def wait(self) -> str:
        """Waits for the engine to end, and returns a phrase that says how it did."""
        status = await asyncio.shield(self._status)
        return f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"

    def first_error(self) -> str | None:
        """The line of output that best explains why the engine ended. Later errors only pass the first one on."""
        self._reader.join(_EXIT_TIMEOUT_S)
        lines = list(self._lines)
        return next((line for sign in _ERROR_PATTERNS for line in lines if re.search(sign, line)), None)

    def clear_output(self) -> None:
        self._lines.clear()

    @property
    def last_line(self) -> str:
        return self._lines[-1] if self._lines else "it printed nothing"

    def _read(self, output: IO[str]) -> None:
        with output:
            while text := output.readline(_LINE_CHARACTERS):
                line = _ANSI_COLOUR.sub("", text).replace(self._secret, "***")
                if line := "".join(each if each.isprintable() else " " for each in line).strip():
                    self._lines.append(line)
                    logger.debug("| %s", line)
