from dataclasses import dataclass, field

import numpy as np
import pytest

from common.messages import Attempt, Fingerprint
from common.prefix_hash import prefix_hash
from kv_transfer.leases import Leases
from kv_transfer.manifest import Manifest
from kv_transfer.protocol import Contents, Prefix, Reserve
from model_engine.backends.cpu.stores import KvStore, SlotStore
from model_engine.cache.block_table import CacheSpace
from model_engine.cache.pool import Pool
from model_engine.cache.state import StateSpec

# As a hybrid model would declare it: attention on both sides of a recurrent layer.
MANIFEST = Manifest(
    Fingerprint("config", "tokenizer", "weights", "bfloat16"),
    (StateSpec.attention("a", 2, 512), StateSpec("b", "slot", (3, 5), "float32"), StateSpec.attention("c", 1, 6)),
)


@dataclass
class End:
    """One end of a transfer."""

    pages: int
    page_size: int
    reports: list = field(default_factory=list)

    def __post_init__(self):
        self.space = CacheSpace(self.pages, self.page_size, slots=4)
        stores = {
            spec: KvStore(spec, self.pages, self.page_size) if spec.kind == "pages" else SlotStore(spec, 4)
            for spec in MANIFEST.state
        }
        self.pool = Pool(stores, self.page_size)
        self.space.copy = self.pool.copy
        self.leases = Leases(MANIFEST, self.pool, self.space.pages.index, self.space.allocate, self.reports.append)

    def filled(self, length):
        table, noise = self.space.allocate(length), np.random.default_rng(length).bytes
        self.pool.write_positions(table, 0, length, memoryview(noise(length * MANIFEST.position_bytes)))
        self.pool.write_slot(table, memoryview(noise(MANIFEST.slot_bytes)))
        return table

    def chunks(self, table, length):
        return [self.pool.read_positions(table, 0, length), self.pool.read_slot(table)]


@pytest.fixture
def source():
    return End(pages=500, page_size=7)


@pytest.fixture
def target():
    return End(pages=200, page_size=16)


@pytest.fixture
def request_for():
    def request(*lengths, log=0, stem_tokens=0, salt=None):
        salt = str(log) if salt is None else salt
        prefixes = (Prefix(choice, length, prefix_hash(range(length), salt)) for choice, length in enumerate(lengths))
        return Reserve(
            Contents(Attempt("m", log, 0), tuple(prefixes), stem_tokens), MANIFEST, tuple(range(lengths[0])), salt
        )

    return request
