"""Files in memory that have no name in any folder, so that no crash can leave one behind. Only Linux has them."""

import ctypes

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_libc = ctypes.CDLL(None, use_errno=True)  # conda's Python is built against a libc so old that `os` lacks the call


def create_memfd(name: str) -> int:
    if not hasattr(_libc, "memfd_create"):
        raise OSError("only Linux has memfd_create")
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return int(descriptor)
