import pytest

from baton_common.protocol.messages import Attempt
from baton_common.protocol.prefix_hash import prefix_hash
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, ReserveKvMessage
from tests.support.transfers import MANIFEST, End


@pytest.fixture
def source():
    return End(pages=500, page_size=7)


@pytest.fixture
def target():
    return End(pages=200, page_size=16)


@pytest.fixture
def request_for():
    def request(*lengths, log=0, common_tokens=0, salt=None):
        salt = str(log) if salt is None else salt
        prefixes = (
            KvPrefixInfo(choice, length, prefix_hash(range(length), salt)) for choice, length in enumerate(lengths)
        )
        return ReserveKvMessage(
            KvTransferContents(Attempt("m", log, 0), tuple(prefixes), common_tokens),
            MANIFEST,
            tuple(range(lengths[0])),
            salt,
        )

    return request
