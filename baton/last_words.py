"""How a command says why it fails: to its launcher if it has one, and otherwise to its user."""

import logging
import sys
from contextlib import suppress

from baton import lifeline
from baton.terminal.text import one_line
from common.logs import logs_json


def say_last_words(reason: str) -> None:
    if (launcher := lifeline.hold()) is not None:
        with suppress(OSError):
            launcher.sendall(reason.encode(errors="replace"))
    elif logs_json():
        logging.getLogger("baton").error("%s", reason)
    else:
        print(f"baton: {one_line(reason)}", file=sys.stderr, flush=True)
