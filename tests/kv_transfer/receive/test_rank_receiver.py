import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from baton_common.protocol.messages import Attempt
from kv_transfer.manifest import HeadRange, KvChannel
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, TransferReply
from kv_transfer.receive.rank_receiver import RankKvReceiver
from model_engine.backends.cpu.stores import RecurrentStateStore
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import LayerCacheSpec


def test_two_ranks_that_send_their_heads_of_one_slot_at_once_do_not_undo_each_other(monkeypatch):
    spec, both_have_read = LayerCacheSpec("state", "slot", (2, 3), "float32", 0, (1,)), threading.Barrier(2)
    store = RecurrentStateStore(spec, 1)
    write = store.write

    def write_late(*arguments):
        with suppress(threading.BrokenBarrierError):
            both_have_read.wait(0.3)
        write(*arguments)

    monkeypatch.setattr(store, "write", write_late)
    receiver = RankKvReceiver(KvStorage({spec: store}, 4), 0, lambda progress: None)
    receiver.new_lock = threading.Lock
    channels = tuple(KvChannel(rank, 0, (HeadRange("state", rank, rank + 1),)) for rank in range(2))
    plan = KvTransferContents(Attempt("", 0, 0), (KvPrefixInfo(0, 1, ""),))
    receiver.expect(plan, TransferReply("granted", "lease", channels=channels), [SimpleNamespace(slot=0)])

    def send(rank):
        return receiver.write("lease", rank, np.full(3, 1 + rank, np.float32).view(np.uint8).data, "tcp")

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(send, range(2)))
    assert store.array[0].tolist() == [[1] * 3, [2] * 3]
