"""The cache in --cache-dir. Its files only save time: several processes share them, and any may vanish or be damaged.

The cache has a folder for each kind of entry. An entry is a file or a folder that is named for a hash, together with
the files that add a suffix to that name. Whoever adds an entry first evicts the least recently used of its kind, so a
start that adds nothing removes nothing. A process that uses an entry holds a shared lock on its `.use` file, and
eviction needs it exclusively. The system releases it when the process ends, however that happens.
"""

import fcntl
import logging
import os
import re
import shutil
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from filelock import FileLock

from baton_common.errors import SetupError

logger = logging.getLogger(__name__)

SMALL_FILES_BYTES = 16 << 20  # for each kind whose entries are single small files
_FOLDERS_BYTES = 512 << 20  # for each kind whose entries are folders
_SPARE_DISK_BYTES = 1 << 30
_BLOCK_BYTES = 4096  # the least that a file takes of a disk
# --cache-dir may name a folder that has the user's own files too, and those are never evicted.
_ENTRY_FILE = re.compile(r"((?:[0-9a-f]{16}){1,2}(?:-[a-z0-9_-]+)?)(?:\.(?:use|seal|partial|(?:\d+\.)?lock))?")

_pinned_folders: dict[Path, "DiskCachePin"] = {}


class DiskCachePin:
    """Keeps an entry from eviction until it is released or collected."""

    def __init__(self, entry: Path) -> None:
        with _as_setup_error(entry):
            entry.parent.mkdir(parents=True, exist_ok=True)
            while (descriptor := _lock_use(entry, fcntl.LOCK_SH)) is None:
                pass  # it was evicted while we waited
            self.release = weakref.finalize(self, os.close, descriptor)
            os.utime(descriptor)


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Locks a cache entry, so that only this process checks or rebuilds it."""
    pin = DiskCachePin(entry)
    try:
        with _as_setup_error(entry), FileLock(f"{entry}.lock"):
            yield
    finally:
        pin.release()


def evict(kind: Path, limit_bytes: int, new_bytes: int = 0) -> None:
    """Evicts from the folder `kind` until `new_bytes` fit both the limit and the disk, or all entries are in use."""
    files = defaultdict[str, list[Path]](list)
    for path in kind.iterdir():
        if own := _ENTRY_FILE.fullmatch(path.name):
            files[own[1]].append(path)
    usages = {name: _usage(paths) for name, paths in files.items()}
    excess_bytes = sum(usage.size_bytes for usage in usages.values()) + new_bytes - limit_bytes
    if new_bytes:
        excess_bytes = max(excess_bytes, new_bytes + _SPARE_DISK_BYTES - shutil.disk_usage(kind).free)
    for name in sorted(usages, key=usages.__getitem__):
        if excess_bytes <= 0:
            break
        if _remove_if_unused(kind / name, files[name]):
            logger.debug("evicted %s", kind / name)
            excess_bytes -= usages[name].size_bytes


@contextmanager
def replacing(entry: Path) -> Iterator[BinaryIO]:
    """Writes an entry whole or not at all; whoever has the old one mapped keeps it. Hold the entry's lock."""
    partial = Path(f"{entry}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def verified_folder(folder: Path) -> Iterator[bool]:
    """Locks a folder, and yields whether it still matches its checksum. If not, it is emptied for the caller to refill.

    Its files may be read at any later time, so it stays pinned for as long as this process lives.
    """
    seal = folder.with_suffix(".seal")
    with locked(folder):
        _pinned_folders[folder] = DiskCachePin(folder)
        intact = folder.is_dir() and seal.is_file() and seal.read_bytes() == checksum(folder.rglob("*")).encode()
        if not intact:
            shutil.rmtree(folder, ignore_errors=True)
            evict(folder.parent, _FOLDERS_BYTES)
            folder.mkdir(exist_ok=True)
        yield intact
        seal.write_text(checksum(folder.rglob("*")))


def checksum(paths: Iterable[Path], salt: str = "") -> str:
    hasher = xxhash.xxh3_64(salt.encode())
    for path in sorted(paths):
        if path.is_file():
            hasher.update(path.name.encode())
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


def file_digest(path: Path, cache_folder: Path) -> str:
    """A hash of the file's content, remembered for as long as the file is untouched."""
    stat = path.stat()
    identity = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    memo = cache_folder / "digests" / xxhash.xxh3_128_hexdigest(bytes(path.resolve()))

    def seal(digest: str) -> str:
        return xxhash.xxh3_64_hexdigest(f"{identity} {digest}".encode())

    with locked(memo):
        with suppress(FileNotFoundError, ValueError):
            digest, its_seal = memo.read_text().split()
            if its_seal == seal(digest):
                return digest
        hasher = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                hasher.update(block)
        digest = hasher.hexdigest()
        evict(memo.parent, SMALL_FILES_BYTES)
        memo.write_text(f"{digest} {seal(digest)}")
        return digest


class _DiskCacheEntryUsage(NamedTuple):
    used_at_ns: int
    size_bytes: int


def _usage(paths: Iterable[Path]) -> _DiskCacheEntryUsage:
    used_at_ns = size_bytes = 0
    for path in paths:
        with suppress(OSError):  # another process may be evicting it
            used_at_ns = max(used_at_ns, path.stat().st_mtime_ns)
            size_bytes += sum(max(each.stat().st_size, _BLOCK_BYTES) for each in (path, *path.rglob("*")))
    return _DiskCacheEntryUsage(used_at_ns, size_bytes)


def _remove_if_unused(entry: Path, files: Iterable[Path]) -> bool:
    use = Path(f"{entry}.use")
    try:
        if (descriptor := _lock_use(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
            try:
                for path in [*{*files} - {use}, use]:  # the lock goes last, since its next holder starts to write
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink(missing_ok=True)
            finally:
                os.close(descriptor)
    except OSError:  # it is in use, or another user's
        return False
    return True


def _lock_use(entry: Path, operation: int) -> int | None:
    """The descriptor that has the lock, or None if an eviction removed the file before the lock was granted.

    `filelock` is of no use here: its file locks cannot be shared.
    """
    use = Path(f"{entry}.use")
    with use.open("a+b") as file:
        try:
            fcntl.flock(file, operation)
        except OSError:
            if operation != fcntl.LOCK_SH:  # on a file system without locks, all may use and none may evict
                raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), use.stat()):
                return os.dup(file.fileno())
    return None


@contextmanager
def _as_setup_error(entry: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write to {entry.parent} ({error.strerror}); try another --cache-dir.") from error
