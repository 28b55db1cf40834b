"""The tier in --kv-cache-dir. Any number of nodes may share the folder, whatever their models.

    usage                 the bytes that all entries take, which is read and changed under `usage.lock`
    KEY/NAME              an entry: a checksum, and then its bytes

KEY is a digest of everything besides the tokens that decides an entry's bytes, so entries that cannot serve a node are
simply in another folder, where they age. A file's time of modification is when it was last used. Whoever finds the
limit reached counts the files anew, and removes the least recently used. Nothing is synced: after a power cut, the
checksums tell which entries are whole.
"""

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock

from baton_common.errors import SetupError

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 16
_BLOCK_BYTES = 4096  # the least that a file takes of a disk
_KEPT_SHARE = 0.9  # an eviction goes this far below the limit, so that the next one is not soon
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.05  # the lesser of these is left free on the disk, for everything else
_LOCK_TIMEOUT_S = 10.0  # the node that holds the lock may be frozen
_WARN_EVERY_S = 60.0
# The folder may have the user's own files too, and those are never removed.
_KEY, _ENTRY = re.compile(r"kv-[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}[~+]?(\.[0-9a-f]{8})?")
_open_private = partial(os.open, mode=0o600)


class _EntryFile(NamedTuple):
    used_at_ns: int
    size_bytes: int
    path: str


class DiskTier:
    def __init__(self, root: Path, key: str, limit_bytes: int) -> None:
        self._root, self.limit_bytes = root, limit_bytes
        self._folder = root / f"kv-{xxhash.xxh3_128_hexdigest(key.encode())}"
        self._lock = FileLock(root / "usage.lock", _LOCK_TIMEOUT_S, mode=0o600)
        self._warn_at = 0.0
        try:
            self._make_folder()
        except OSError as error:
            if not root.is_dir() or isinstance(error, PermissionError):  # whereas a full disk may yet be emptied
                raise SetupError(f"Cannot use --kv-cache-dir {root}: {error.strerror}.") from error

    def __contains__(self, name: str) -> bool:
        return os.access(self._folder / name, os.R_OK)

    def names(self) -> list[str]:
        names = (Path(file.path).name for file in sorted(_entry_files(self._folder)))
        return [name for name in names if "." not in name]

    def touch(self, name: str) -> bool:
        now_ns = time.time_ns()  # the file system's own clock would give a whole prefix the same time
        try:
            os.utime(self._folder / name, ns=(now_ns, now_ns))
        except OSError:
            return False
        return True

    def put(self, name: str, data: memoryview) -> bool:
        unfinished = self._folder / f"{name}.{secrets.token_hex(4)}"
        try:
            self._make_folder()  # someone may have emptied the cache
            with self._lock:
                if not self._reserve(_on_disk(_CHECKSUM_BYTES + len(data))):
                    return self._fail("it has no room")
                file = open(unfinished, "xb", opener=_open_private)  # noqa: SIM115
                with suppress(OSError):  # so that a count of the files includes this one; if not, the write fails too
                    file.truncate(_CHECKSUM_BYTES + len(data))
            with file:
                file.writelines([self._checksum(name, data), data])
            unfinished.replace(self._folder / name)
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            return self._fail(error.strerror or str(error))
        return self.touch(name)

    def get(self, name: str, into: memoryview) -> bool:
        try:
            with (self._folder / name).open("rb") as file:
                checksum, size_bytes = file.read(_CHECKSUM_BYTES), file.readinto(into)
            if size_bytes == len(into) and checksum == self._checksum(name, into):
                return True
            (self._folder / name).unlink()  # so that it is saved again
        except FileNotFoundError:
            return False
        except OSError as error:
            return self._fail(error.strerror or str(error))
        return self._fail("a file in it was damaged")

    def _checksum(self, name: str, data: memoryview) -> bytes:
        """It covers the file's place too, so that one which was copied over another is not taken for it."""
        checksum = xxhash.xxh3_128(f"{self._folder.name}/{name}".encode())
        checksum.update(data)
        return checksum.digest()

    def _make_folder(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)

    def _reserve(self, size_bytes: int) -> bool:
        """Adds to the usage, and evicts first if it must. A crash can only leave the usage too high."""
        with os.fdopen(_open_private(self._root / "usage", os.O_RDWR | os.O_CREAT), "r+b") as usage:
            written, disk = usage.read(20), shutil.disk_usage(self._root)
            used_bytes = int(written) if len(written) == 20 and written.isdigit() else None
            free_bytes = disk.free - int(min(_SPARE_BYTES, _SPARE_SHARE * disk.total))
            if used_bytes is None or size_bytes > min(self.limit_bytes - used_bytes, free_bytes):
                used_bytes, room_bytes = self._evict(size_bytes, free_bytes)
                size_bytes *= size_bytes <= room_bytes
            usage.seek(0)
            usage.write(b"%020d" % (used_bytes + size_bytes))
        return size_bytes > 0

    def _evict(self, size_bytes: int, free_bytes: int) -> tuple[int, int]:
        """Makes room for a new entry. Returns the bytes that are still used, and how many more may be."""
        folders = [path for path in self._root.iterdir() if _KEY.fullmatch(path.name)]
        files = sorted((file for folder in folders for file in _entry_files(folder)), reverse=True)
        used_bytes = sum(file.size_bytes for file in files)
        limit_bytes = min(self.limit_bytes, used_bytes + free_bytes)
        while files and used_bytes + size_bytes > _KEPT_SHARE * limit_bytes:
            oldest = files.pop()
            with suppress(OSError):
                Path(oldest.path).unlink(missing_ok=True)
                used_bytes -= oldest.size_bytes
        for folder in set(folders) - {self._folder}:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()
        return used_bytes, limit_bytes - used_bytes

    def _fail(self, problem: str) -> bool:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + _WARN_EVERY_S
            logger.warning("--kv-cache-dir %s: %s, so some KV will be computed again", self._root, problem)
        return False


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _entry_files(folder: Path) -> Iterator[_EntryFile]:
    with suppress(OSError), os.scandir(folder) as found:
        for each in found:
            with suppress(OSError):  # another node may be evicting it
                if _ENTRY.fullmatch(each.name):
                    stat = each.stat(follow_symlinks=False)
                    yield _EntryFile(stat.st_mtime_ns, _on_disk(stat.st_size), each.path)
