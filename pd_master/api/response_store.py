"""The stored responses of `/v1/responses`, in SQLite: in memory, or in a folder that the operator names.

Each response is kept with its whole conversation, so deleting or evicting one breaks no other. A tenant's rows lie end
to end on a line of bytes, and those that start more than the limit before its end are evicted.
"""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from baton_common.errors import SetupError, first_line
from pd_master.api.bodies import parse_json
from pd_master.api.responses import Json, encode_json_in_slices
from pd_master.errors import RequestError

VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS responses (
    tenant TEXT, id TEXT, start INTEGER, size INTEGER, response TEXT, input TEXT, PRIMARY KEY (tenant, id)
);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (tenant, start, size);
PRAGMA user_version = {VERSION};
PRAGMA secure_delete = ON;
"""

T = TypeVar("T")


class StoredResponse(NamedTuple):
    response: Json
    input: list[Json]  # the items of the whole conversation before it
    size: int = 0


class ResponseStore:
    def __init__(self, folder: Path | None, tenant_bytes: int) -> None:
        self.tenant_bytes = tenant_bytes
        self._thread = ThreadPoolExecutor(1, "response-store")
        try:
            self._database = sqlite3.connect(_private_file(folder) if folder else ":memory:", check_same_thread=False)
            if self._database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise SetupError(f"--response-store {folder} was written by a later version of Baton.")
            self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"Cannot use --response-store {folder}: {first_line(error)}.") from error

    async def put(self, tenant: str, stored: StoredResponse) -> None:
        """One that is larger than the limit is kept until the next."""

        def work() -> None:
            response, items = encode_json_in_slices(stored.response, 2), encode_json_in_slices(stored.input, 1)
            size = len(response) + len(items)
            self._database.execute("BEGIN IMMEDIATE")  # several masters may share the file
            latest = "SELECT start + size FROM responses WHERE tenant = ? ORDER BY start DESC LIMIT 1"
            (start,) = self._database.execute(latest, [tenant]).fetchone() or (0,)
            oldest = start + size - self.tenant_bytes
            self._database.execute("DELETE FROM responses WHERE tenant = ? AND start < ?", [tenant, oldest])
            row = tenant, stored.response["id"], start, size, response, items
            self._database.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)

        await self._run(work)

    async def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        def work() -> StoredResponse | None:
            query = "SELECT response, input, size FROM responses WHERE tenant = ? AND id = ?"
            row = self._database.execute(query, [tenant, response_id]).fetchone()
            return StoredResponse(parse_json(row[0]), parse_json(row[1]), row[2]) if row else None

        return await self._run(work)

    async def output(self, tenant: str, response_id: str) -> list[Json]:
        """A response's own items, without the cost of reading its conversation."""

        def work() -> list[Json]:
            query = "SELECT response FROM responses WHERE tenant = ? AND id = ?"
            row = self._database.execute(query, [tenant, response_id]).fetchone()
            return list(parse_json(row[0])["output"]) if row else []

        return await self._run(work)

    async def delete(self, tenant: str, response_id: str) -> bool:
        query = "DELETE FROM responses WHERE tenant = ? AND id = ?"
        return await self._run(lambda: self._database.execute(query, [tenant, response_id]).rowcount > 0)

    async def _run(self, work: Callable[[], T]) -> T:
        def transaction() -> T:
            with self._database:
                return work()

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)
        except sqlite3.Error as error:
            raise RequestError(500, "store_failed", f"The store of responses failed: {first_line(error)}.") from error


def _private_file(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / "responses.sqlite"
    os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    return path
