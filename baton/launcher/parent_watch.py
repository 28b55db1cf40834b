"""A socket between a launcher and each of its children.

The system closes it when either process dies, however that happens. So a child never outlives its
launcher, and the launcher learns of a child's end together with the child's last words, if it had any.
A `baton serve` also says there when it is ready.

How a command says why it fails: to its launcher if it has one, and otherwise to its user.
"""

import functools
import logging
import os
import socket
import sys
import threading
from contextlib import suppress

from baton.launcher import parent_watch
from baton.terminal.text import one_line
from baton_common.logs import logs_json

VARIABLE = "_BATON_LIFELINE_FD"
READY = "ready at "  # then the URL and a newline


@functools.cache
def hold() -> socket.socket | None:
    """In a launched process, arranges to exit with the launcher, and returns the socket to it."""
    if (descriptor := os.environ.pop(VARIABLE, None)) is None:
        return None
    parent = socket.socket(fileno=int(descriptor))
    parent.set_inheritable(False)

    def exit_with_parent() -> None:
        try:
            parent.recv(1)
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_parent, name="lifeline", daemon=True).start()
    return parent


def say_last_words(reason: str) -> None:
    if (launcher := parent_watch.hold()) is not None:
        with suppress(OSError):
            launcher.sendall(reason.encode(errors="replace"))
    elif logs_json():
        logging.getLogger("baton").error("%s", reason)
    else:
        print(f"baton: {one_line(reason)}", file=sys.stderr, flush=True)
