"""KV transfer between two processes, beside a plain copy and socket: `python -m benchmarks.throughput.transfer`.

A transfer is timed whole, from its first connection to its commit, with a checksum at each end. The KV has the default
model's shape, and is many times the size of the CPU's caches.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from queue import SimpleQueue
from statistics import median
from typing import NoReturn

import numpy as np

from baton_common.net import sockets
from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.messages import Address, Attempt, KvTransferStatus, ModelFingerprint
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.settings import NodeSettings, TransportChoice
from kv_transfer.manifest import KvChunkLayout, KvHeadManifest
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, ReserveKvMessage
from kv_transfer.receive.leases import FollowerReceivers, LeaseTable
from kv_transfer.receive.receiver import KvReceiver
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDestination, KvDialer
from kv_transfer.send.sender import KvSender, SendStatus
from kv_transfer.transport.data_connection import KvTransports
from model_engine.backends.cpu.stores import CpuPagedKvStore
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import LayerCacheSpec
from node_runtime.inbox import StepLoopInbox

ROUNDS, TOKENS = 41, 8192
STATE = [LayerCacheSpec.attention(f"layer {number}", 5, 64) for number in range(32)]
SIZE_BYTES = TOKENS * KvChunkLayout(STATE).position_bytes
MANIFEST = KvHeadManifest.of(ModelFingerprint("", "", "", ""), [STATE])
_PLAIN, _ENCRYPTED = "plain", "tcp with TLS"


class BenchTransferPeer:
    def __init__(self, way: str) -> None:
        self._transport = transport = way.split()[0]
        page_size = NodeSettings.page_size
        pages = TOKENS // page_size + 1
        self.blocks = BlockManager(pages, page_size, slots=2)
        self.pool = KvStorage({spec: CpuPagedKvStore(spec, pages, page_size) for spec in STATE}, page_size)
        self.kv_endpoint = KvDialer(
            0, ClusterToken(os.environ["BATON_CLUSTER_TOKEN"]), KvTransports(TransportChoice(transport))
        )

    def sending(self, address: Address, data: memoryview) -> Callable[[], None]:
        table, token_ids = self.blocks.allocate(TOKENS), tuple(range(TOKENS))
        assert table is not None
        self.pool.write_positions(STATE, table, range(TOKENS), data)

        def send() -> None:
            salt, milestones = secrets.token_hex(8), SimpleQueue[SendStatus]()
            plan = KvTransferContents(Attempt(salt, 0, 0), (KvPrefixInfo(0, TOKENS, prefix_hash(token_ids, salt)),))
            request = ReserveKvMessage(plan, MANIFEST, token_ids, salt)
            outgoing = OutgoingKv(plan, self.pool, [table], lambda: None)
            sender = KvSender(request, outgoing, KvDestination(address, 60), milestones.put, self.kv_endpoint)
            sender.offer(TOKENS)
            sender.start()
            assert (milestones.get(), milestones.get()) == ("granted", "committed")

        return send

    def receive(self, listener: socket.socket) -> NoReturn:
        def report(status: KvTransferStatus) -> None:
            if status.state == "ready":
                assert (status.size_bytes, status.transport) == (SIZE_BYTES, self._transport)
                leases.release(status.attempt)

        blocks, inbox = self.blocks, StepLoopInbox()
        leases = LeaseTable(MANIFEST, self.pool, blocks, blocks.allocate, report, FollowerReceivers())
        KvReceiver(Address(*listener.getsockname()), self.kv_endpoint, inbox, leases.rank_receiver, leases).start(
            listener
        )
        while True:
            inbox.run_pending()


def send_plainly(address: Address, data: memoryview) -> None:
    with socket.create_connection(address) as connection:
        connection.sendall(data)
        sockets.receive(connection, 1)


def receive_plainly(listener: socket.socket) -> NoReturn:
    memory = memoryview(bytearray(SIZE_BYTES))
    while True:
        with listener.accept()[0] as connection:
            sockets.receive_into(connection, memory)
            connection.sendall(b"+")


def start_receiver(way: str, stack: ExitStack) -> Address:
    host = "127.0.0.2" if way == _ENCRYPTED else "127.0.0.1"  # the first passes for another host
    with socket.create_server((host, 0)) as listener:
        command = [sys.executable, "-m", "benchmarks.throughput.transfer", way, str(listener.fileno())]
        stack.callback(stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()])).kill)
        return Address(*listener.getsockname())


def gigabytes_per_s(move: Callable[[], None]) -> float:
    began_at = time.perf_counter()
    move()
    return SIZE_BYTES / (time.perf_counter() - began_at) / 1e9


def main() -> None:
    os.environ["BATON_CLUSTER_TOKEN"] = secrets.token_hex(16)
    source = np.random.default_rng(0).integers(0, 256, SIZE_BYTES, np.uint8)
    baselines = {"shm": "A plain memory copy", "tcp": "A plain socket", _ENCRYPTED: "tcp"}
    if find_spec("nixl"):
        baselines["nixl"] = "A plain socket"
    with ExitStack() as stack:
        ways: dict[str, Callable[[], None]] = {
            "A plain memory copy": partial(np.copyto, np.empty_like(source), source),
            "A plain socket": partial(send_plainly, start_receiver(_PLAIN, stack), source.data),
            **{name: BenchTransferPeer(name).sending(start_receiver(name, stack), source.data) for name in baselines},
        }
        # The first rounds commit the memory.
        _, _, *rounds = ({name: gigabytes_per_s(move) for name, move in ways.items()} for _ in range(2 + ROUNDS))
    print("| | Gigabytes a second | Against | Ratio |\n|---|---|---|---|")
    for name in ways:
        ratios = [rates[name] / rates[baselines[name]] for rates in rounds] if name in baselines else []
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""
        print(f"| {name} | {median(rates[name] for rates in rounds):.1f} | {baselines.get(name, '')} | {ratio} |")


def serve(way: str, descriptor: str) -> NoReturn:
    listener = socket.socket(fileno=int(descriptor))
    if way == _PLAIN:
        receive_plainly(listener)
    BenchTransferPeer(way).receive(listener)


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
