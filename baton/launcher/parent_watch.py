"""The parent watch: a socket between a launcher and each of its children.

The kernel closes it when either process dies, however that happens. So a child never outlives its launcher, and the
launcher learns of a child's exit together with the exit reason, if the child sent one. A `baton serve` that is itself a
child also reports on this socket that it is ready.
"""

import functools
import logging
import os
import socket
import sys
import threading
from contextlib import suppress

from baton.terminal.text import one_line
from baton_common.logs import logs_json

VARIABLE = "_BATON_PARENT_WATCH_FD"
READY = "ready at "  # begins the ready line, and the URL follows


@functools.cache
def launcher_socket() -> socket.socket | None:
    """The socket to this process's launcher, or None without one. The first call starts watching the launcher."""
    if (descriptor := os.environ.pop(VARIABLE, None)) is None:
        return None
    parent = socket.socket(fileno=int(descriptor))
    parent.set_inheritable(False)

    def exit_with_parent() -> None:
        try:
            parent.recv(1)
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_parent, name="parent-watch", daemon=True).start()
    return parent


def report_exit_reason(reason: str) -> None:
    """Says why this process is failing: to its launcher if it has one, and otherwise to the user."""
    if (launcher := launcher_socket()) is not None:
        with suppress(OSError):
            launcher.sendall(reason.encode(errors="replace"))
    elif logs_json():
        logging.getLogger("baton").error("%s", reason)
    else:
        print(f"baton: {one_line(reason)}", file=sys.stderr, flush=True)
