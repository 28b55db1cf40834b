"""The limit on a process's file descriptors, of which each connection takes one."""

import resource
from contextlib import suppress

_WANTED = 65536, 10240  # the second is what macOS allows, though it calls its hard limit infinite


def raise_open_files_limit() -> int:
    """The usual soft limit of 1,024 is only there for `select`. Returns the limit that holds now."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED[0]
    for wanted in _WANTED:
        limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit
    return soft
