import sqlite3
from contextlib import closing

import pytest

from baton_common.errors import SetupError
from pd_master.api.response_store import ResponseStore, StoredResponse


async def test_a_tenant_past_its_limit_loses_its_own_oldest_responses():
    store = ResponseStore(None, 1000)
    await store.put("other", StoredResponse({"id": "0"}, []))
    for number in range(10):
        await store.put("busy", StoredResponse({"id": str(number)}, [{"content": "x" * 280}]))
    assert [number for number in range(10) if await store.get("busy", str(number))] == [7, 8, 9]
    assert await store.get("other", "0")


async def test_a_file_of_version_1_opens_whole_and_a_later_one_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "responses.sqlite")) as database:
        database.executescript("""
            CREATE TABLE responses (tenant, id, start, size, response, input, PRIMARY KEY (tenant, id));
            INSERT INTO responses VALUES ('', 'r', 0, 30, '{"id": "r"}', '[{"content": "é"}]');
            PRAGMA user_version = 1;
        """)
        assert await ResponseStore(tmp_path, 1000).get("", "r") == ({"id": "r"}, [{"content": "é"}], 30)
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SetupError, match="later version"):
        ResponseStore(tmp_path, 1000)
