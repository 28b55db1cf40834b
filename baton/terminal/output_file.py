"""The file of `baton generate --output`: JSON Lines from which a later run resumes.

A record is appended and synced as soon as its request finishes, so a crash can tear only the last line. Each record has
a hash of its request, by which it is matched to its prompt even if that has moved in the input. When a run begins and
when it ends, the file is replaced atomically by a copy in the input's order.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from baton.terminal.input_line import InputLine, Record
from baton_common.errors import SetupError

_VERSION = 1
_RECORD_PREFIX = b'{"version": %d, "line": ' % _VERSION  # every record begins with these bytes


class ResultFileWriter:
    how_to_resume = "The same command resumes."

    def __init__(self, path: Path, lines: Sequence[InputLine]) -> None:
        """Locks and reads the file before any request is sent. A file that is refused is left unchanged."""
        self.path, self.total = path, len(lines)
        self._lines = {line.number: line for line in lines}
        self._model: str | None = None
        self._has_begun = False
        with self._naming_errors():
            self._target = Path(os.path.realpath(path.expanduser()))
            if self._target.exists() and not self._target.is_file():
                raise SetupError(f"--output takes a regular file, which {path} is not.")
            self._file: IO[bytes] = self._target.open("a+b")
            try:
                self._lock()
                self._records = self._match(self._read())  # by the number of the input's line
            except BaseException:
                self._file.close()
                raise

    def begin(self, model: str | None) -> list[InputLine]:
        """Returns the lines that are still to be answered, among them those that failed before."""
        for number, record in self._records.items():
            if self._lines[number].model is None and record.get("model") != model:  # a line's own is in its hash
                raise SetupError(
                    f"{self.path} has answers of {record.get('model')}, and this is {model}; give another --output."
                )
        self._model = model
        self._rewrite()
        self._has_begun = True
        return [line for number, line in self._lines.items() if number not in self._records]

    def add(self, line: InputLine, outcome: Record) -> None:
        model = self._model if line.model is None else line.model
        record = {"version": _VERSION, "line": line.number, **outcome, "model": model, "request_hash": _hash_of(line)}
        with self._naming_errors():
            _write(self._file, [record])
        self._records[line.number] = record

    @property
    def count(self) -> int:
        return len(self._records)

    def close(self) -> None:
        with self._naming_errors():
            try:
                if self._has_begun:
                    self._rewrite()
            finally:
                self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._file.fileno()), self._target.stat()):  # else another run replaced it
                return
        except BlockingIOError:
            pass
        raise SetupError(f"Another run is writing {self.path}; wait for it, or give another --output.")

    def _read(self) -> Iterator[tuple[int, Record]]:
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            try:
                record = json.loads(data)
            except (ValueError, RecursionError):
                if not data.strip() or _is_torn(data):
                    continue
                record = None
            if not (isinstance(record, dict) and "version" in record and isinstance(record.get("request_hash"), str)):
                raise SetupError(
                    f"Line {number} of {self.path} is not a record that --output wrote, so the file is left alone; "
                    "give another --output."
                )
            if record["version"] != _VERSION:
                raise SetupError(
                    f"{self.path} has format version {record['version']!r:.20}, and this Baton reads {_VERSION}; "
                    "upgrade it, or give another --output."
                )
            yield number, record

    def _match(self, saved: Iterable[tuple[int, Record]]) -> dict[int, Record]:
        """Matches saved records to input lines. Prompts may repeat, so a record keeps its line if that is unchanged."""
        hashes = {number: _hash_of(line) for number, line in self._lines.items() if line.problem is None}
        records, moved = dict[int, Record](), list[tuple[int, Record]]()
        for file_line, record in saved:
            if _has_failed(record):
                continue
            if isinstance(number := record.get("line"), int) and hashes.get(number) == record["request_hash"]:
                del hashes[number]
                records[number] = record
            else:
                moved.append((file_line, record))
        pending = defaultdict[str, deque[int]](deque)
        for number, request_hash in hashes.items():
            pending[request_hash].append(number)
        for file_line, record in moved:
            if not (numbers := pending[record["request_hash"]]):
                raise SetupError(
                    f"Line {file_line} of {self.path} answers what is no longer asked: the input or the flags have "
                    "changed. Give another --output, or delete the answers that you do not want."
                )
            number = numbers.popleft()
            records[number] = record | {"line": number}
        return records

    def _rewrite(self) -> None:
        """Replaces the file with a sorted copy, which is locked before the rename so that no other run can take it."""
        with self._naming_errors():
            descriptor, name = tempfile.mkstemp(prefix=".baton-", dir=self._target.parent)
            copy: IO[bytes] = os.fdopen(descriptor, "wb")
            try:
                fcntl.flock(copy, fcntl.LOCK_EX)
                shutil.copymode(self._target, name)
                _write(copy, (self._records[number] for number in sorted(self._records)))
                Path(name).replace(self._target)
                self._file, copy = copy, self._file
            finally:
                Path(name).unlink(missing_ok=True)
                copy.close()
        with suppress(OSError):  # not every file system can sync a folder
            _sync_folder(self._target.parent)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}.") from error


def _hash_of(line: InputLine) -> str:
    """The hash is part of the file format, so a change here needs a new `_VERSION`."""
    asked = json.dumps(line.identity(), sort_keys=True)
    return hashlib.sha256(asked.encode()).hexdigest()[:16]


def _has_failed(record: Record) -> bool:
    match record:
        case {"response": {"status_code": status}}:  # OpenAI's format
            return bool(status != 200)
    return "error" in record


def _is_torn(data: bytes) -> bool:
    """Whether `data` is a record that the end of the file cut short. After a power cut it may end in zeros."""
    return not data.endswith(b"\n") and _RECORD_PREFIX.startswith(data.rstrip(b"\0")[: len(_RECORD_PREFIX)])


def _write(file: IO[bytes], records: Iterable[Record]) -> None:
    file.writelines(f"{json.dumps(record)}\n".encode() for record in records)
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
