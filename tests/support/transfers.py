"""The two ends of a transfer, with no model."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.messages import Address, ModelFingerprint
from baton_common.settings import TransportChoice
from kv_transfer.manifest import KvChunkLayout, KvHeadManifest
from kv_transfer.receive.leases import FollowerReceivers, LeaseTable
from kv_transfer.receive.receiver import KvReceiver
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDialer
from kv_transfer.transport.data_connection import KvTransports
from model_engine.backends.cpu.stores import CpuPagedKvStore, RecurrentStateStore
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import LayerCacheSpec
from node_runtime.inbox import StepLoopInbox

# As a hybrid model would declare it: attention on both sides of a recurrent layer.
STATE = (
    LayerCacheSpec.attention("a", 2, 1024),
    LayerCacheSpec("b", "slot", (3, 5), "float32"),
    LayerCacheSpec.attention("c", 1, 6),
)
FORM = KvChunkLayout(STATE)
MANIFEST = KvHeadManifest.of(ModelFingerprint("config", "tokenizer", "weights", "bfloat16"), [STATE])
TOKEN = ClusterToken("secret")


def kv_endpoint(transport="auto"):
    return KvDialer(0, TOKEN, KvTransports(TransportChoice(transport)))


def ring_descriptors(pid):
    """A mapping has a descriptor of its own."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += str(link.readlink()).startswith("/memfd:baton-")
    return count


@dataclass
class End:
    pages: int
    page_size: int
    reports: list = field(default_factory=list)

    def __post_init__(self):
        self.blocks = blocks = BlockManager(self.pages, self.page_size, slots=4)
        self.pool, self.inbox = self.create_pool(), StepLoopInbox()
        blocks.copy = self.pool.copy
        self.leases = LeaseTable(MANIFEST, self.pool, blocks, blocks.allocate, self.reports.append, FollowerReceivers())

    def create_pool(self):
        stores = {
            spec: CpuPagedKvStore(spec, self.pages, self.page_size)
            if spec.kind == "pages"
            else RecurrentStateStore(spec, 4)
            for spec in STATE
        }
        return KvStorage(stores, self.page_size)

    def filled(self, length):
        table, noise = self.blocks.allocate(length), np.random.default_rng(length).bytes
        self.pool.write_positions(FORM.paged, table, range(length), memoryview(noise(length * FORM.position_bytes)))
        self.pool.write_slot(FORM.recurrent, table, memoryview(noise(FORM.slot_bytes)))
        return table

    def chunks(self, table, length):
        pages, slot = (memoryview(bytearray(size)) for size in (length * FORM.position_bytes, FORM.slot_bytes))
        self.pool.read_positions(FORM.paged, table, range(length), pages)
        self.pool.read_slot(table).read(FORM.recurrent, slot)
        return [pages, slot]

    def outgoing(self, request, tables):
        return OutgoingKv(request.plan, self.pool, tables, lambda: None)

    @contextmanager
    def receiving(self, transport="auto"):
        inbox, done = self.inbox, threading.Event()

        def step_loop():
            while not done.is_set():
                inbox.run_pending()

        threading.Thread(target=step_loop, daemon=True).start()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = Address(*listener.getsockname())
            KvReceiver(address, kv_endpoint(transport), inbox, self.leases.rank_receiver, self.leases).start(listener)
            yield address
        inbox.post(done.set)
