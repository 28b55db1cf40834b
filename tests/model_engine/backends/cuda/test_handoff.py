"""KV between pools of the cuda backend, and to and from one of the CPU's, on real sockets."""

import threading
from importlib.util import find_spec
from queue import SimpleQueue

import pytest
import torch

from baton_common.protocol.messages import Attempt
from baton_common.protocol.prefix_hash import prefix_hash
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, ReserveKvMessage
from kv_transfer.send.rank_sender import KvDestination
from kv_transfer.send.sender import KvSender
from kv_transfer.transport import ring_buffer
from tests.support.deployment import PATIENCE_S, eventually
from tests.support.devices import CUDA_DEVICE
from tests.support.transfers import FORM, MANIFEST, STATE, End, kv_endpoint

pytest.importorskip("triton")
from model_engine.backends.cuda.kv_storage import GpuBuffer, GpuKvStorage
from model_engine.backends.reference.store import TorchLayerCacheStore, usable_device
from tests.support.gpu_work import DeviceWork

LENGTH = 100


class GpuEnd(End):
    def create_pool(self):
        device, cells = usable_device(CUDA_DEVICE), {"pages": self.pages * self.page_size, "slot": 4}
        stores = {spec: TorchLayerCacheStore(spec, cells[spec.kind], device, threading.Lock()) for spec in STATE}
        return GpuKvStorage(stores, self.page_size, device)


def start(source, table, address, transport="auto"):
    plan = KvTransferContents(Attempt("m", 0, 0), (KvPrefixInfo(0, LENGTH, prefix_hash(range(LENGTH), "")),))
    request, statuses = ReserveKvMessage(plan, MANIFEST, tuple(range(LENGTH)), ""), SimpleQueue()
    destination = KvDestination(address, PATIENCE_S)
    sender = KvSender(request, source.outgoing(request, [table]), destination, statuses.put, kv_endpoint(transport))
    sender.start()
    assert statuses.get(timeout=PATIENCE_S) == "granted"
    return sender, lambda: statuses.get(timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("kinds", "choice", "rings", "transport"),
    [
        ((GpuEnd, GpuEnd), "auto", 1, "cuda-ipc"),
        ((GpuEnd, GpuEnd), "auto", 0, "shm"),
        ((GpuEnd, GpuEnd), "tcp", 1, "tcp"),
        ((GpuEnd, End), "auto", 1, "shm"),
        ((End, GpuEnd), "auto", 1, "shm"),
    ],
    ids=["on one host", "with no ring to spare", "between hosts", "to a CPU", "from a CPU"],
)
def test_pages_and_slot_arrive_whole(kinds, choice, rings, transport, monkeypatch):
    monkeypatch.setattr(ring_buffer, "DEVICE_RINGS", rings)
    source, target = kinds[0](pages=20, page_size=7), kinds[1](pages=10, page_size=16)
    with target.receiving() as address:
        sender, next_status = start(source, table := source.filled(LENGTH), address, choice)
        sender.offer(LENGTH)
        assert next_status() == "committed"
    (lease,) = target.leases.by_attempt.values()
    plain = End(pages=10, page_size=32)
    assert (
        target.chunks(lease.tables[0], LENGTH)
        == source.chunks(table, LENGTH)
        == plain.chunks(plain.filled(LENGTH), LENGTH)
    )
    assert target.reports[-1].transport == transport


@pytest.mark.skipif(CUDA_DEVICE == "cpu" or not find_spec("nixl"), reason="it needs a GPU, and the nixl extra")
def test_nixl_reads_from_one_gpus_ring_into_the_others(monkeypatch):
    source, target, kinds = GpuEnd(pages=10, page_size=16), GpuEnd(pages=10, page_size=16), set()
    write = target.pool.write_positions
    monkeypatch.setattr(target.pool, "write_positions", lambda *given: kinds.add(type(given[-1])) or write(*given))
    with target.receiving("nixl") as address:
        sender, next_status = start(source, table := source.filled(LENGTH), address, "nixl")
        sender.offer(LENGTH)
        assert next_status() == "committed"
    (lease,) = target.leases.by_attempt.values()
    assert target.chunks(lease.tables[0], LENGTH) == source.chunks(table, LENGTH)
    assert (target.reports[-1].transport, kinds) == ("nixl", {GpuBuffer})


def test_kv_arrives_while_the_step_loop_is_busy():
    source, target, step_ends = GpuEnd(pages=10, page_size=16), GpuEnd(pages=10, page_size=16), threading.Event()
    with target.receiving() as address:
        sender, next_status = start(source, table := source.filled(LENGTH), address)
        target.inbox.post(step_ends.wait)
        sender.offer(LENGTH)
        (lease,) = target.leases.by_attempt.values()
        eventually(lambda: target.chunks(lease.tables[0], LENGTH) == source.chunks(table, LENGTH))
        step_ends.set()
        assert next_status() == "committed"


@pytest.mark.parametrize("is_on_device", [True, False])
def test_a_chunk_takes_one_kernel_however_many_pages_and_layers_it_has(is_on_device, monkeypatch):
    end, counts = GpuEnd(pages=130, page_size=1), []
    table, size_bytes = end.filled(128), 128 * FORM.position_bytes
    memory = (
        end.pool.device_buffers.create(size_bytes, is_shared=False)
        if is_on_device
        else memoryview(bytearray(size_bytes))
    )
    with DeviceWork(monkeypatch) as work:
        for positions in (range(1), range(128)):
            chunk = memory[: len(positions) * FORM.position_bytes]
            end.pool.read_positions(FORM.paged, table, positions, chunk)
            end.pool.write_positions(FORM.paged, table, positions, chunk)
            counts.append(work.counts.pop("launches"))
    assert counts[0] == counts[1] <= 2 * 3  # the cells, the kernel, and a copy to or from the host
    assert torch.device(CUDA_DEVICE).type == "cuda" or counts[0] == 2 + (not is_on_device)
