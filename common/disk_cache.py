"""Files that only save time. Several processes share them, and any of them may vanish or be damaged."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock

from common.errors import SetupError


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """The sole right to check or rebuild a cache entry."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            yield
    except OSError as error:
        raise SetupError(f"Cannot write to {entry.parent} ({error.strerror}); try another --cache-dir.") from error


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
def sealed(folder: Path) -> Iterator[bool]:
    """The sole right to a folder, and whether it is as it was last left. If not, it is empty now."""
    seal = folder.with_suffix(".seal")
    with locked(folder):
        sound = folder.is_dir() and seal.is_file() and seal.read_bytes() == checksum(folder.rglob("*")).encode()
        if not sound:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
        yield sound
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
        memo.write_text(f"{digest} {seal(digest)}")
        return digest
