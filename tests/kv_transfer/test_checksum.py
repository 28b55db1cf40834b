from types import SimpleNamespace

import numpy as np
import pytest

from kv_transfer.checksum import ChannelChecksum
from model_engine.backends.cpu.stores import CpuPagedKvStore
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import LayerCacheSpec

STATE = LayerCacheSpec.attention("a", 3, 40), LayerCacheSpec.attention("b", 1, 6)
SIZE_BYTES = 64 * sum(spec.size_bytes for spec in STATE)


def checksum_of(transport, chunk, sums=None):
    (checksum := ChannelChecksum()).add(transport, memoryview(chunk), sums)
    return checksum.hexdigest()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_notices_a_changed_bit_anywhere_and_swapped_blocks(transport):
    chunk = np.random.default_rng(0).bytes(3 * 4096 + 6)
    changed = [chunk[:at] + bytes([chunk[at] ^ 1 << at % 8]) + chunk[at + 1 :] for at in range(5, len(chunk), 3)]
    swapped = chunk[4096:8192] + chunk[:4096] + chunk[8192:]
    assert checksum_of(transport, chunk) not in {checksum_of(transport, each) for each in (*changed, swapped)}


def test_a_pool_that_copies_whole_pages_adds_them_up_as_any_other_end_does():
    pool = KvStorage({spec: CpuPagedKvStore(spec, 4, 32) for spec in STATE}, 32)
    chunk, table = np.random.default_rng(0).bytes(SIZE_BYTES), SimpleNamespace(pages=[3, 1])
    written = pool.write_positions(STATE, table, range(64), memoryview(chunk))
    read = pool.read_positions(STATE, table, range(64), memoryview(copy := bytearray(SIZE_BYTES)))
    assert copy == chunk
    assert checksum_of("shm", b"", written) == checksum_of("shm", b"", read) == checksum_of("shm", chunk)
