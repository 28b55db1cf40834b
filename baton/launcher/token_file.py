"""The file in which `baton serve` publishes the cluster token that it generated, for this user's other commands.

The launcher holds a lock on the file for as long as it lives, so a file that a crash left behind is ignored.
"""

import fcntl
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from baton_common.protocol.messages import Address

logger = logging.getLogger(__name__)


def token_path(master: Address) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    address = master._replace(host="127.0.0.1") if master.host == "localhost" else master
    return state / "baton" / socket.gethostname() / f"{address}.token"  # machines may share a home


@contextmanager
def publishing_token(master: Address, token: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            path = token_path(master)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False))  # mode 0600
            fcntl.flock(file, fcntl.LOCK_EX)
            print(token, file=file, flush=True)
            Path(file.name).replace(path)
            stack.callback(path.unlink, missing_ok=True)
            logger.info("the cluster token is in %s", path)
        except (OSError, RuntimeError) as error:
            logger.warning(
                "cannot leave the cluster token for other commands (%s); give them all --cluster-token", error
            )
        yield


def published_token(master: Address) -> str | None:
    try:
        with token_path(master).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip()
    except (OSError, RuntimeError):
        pass
    return None
