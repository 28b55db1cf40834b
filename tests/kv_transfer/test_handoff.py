"""A real sender and a real receiver, on real sockets."""

import gc
import os
import socket
import stat
import threading
from contextlib import nullcontext, suppress
from dataclasses import replace
from queue import SimpleQueue

import pytest

from baton_common.net import sockets
from baton_common.protocol.messages import Address, KvTransferStatus
from baton_common.settings import TransportChoice
from baton_common.system.memfd import open_shared_memory
from kv_transfer import protocol
from kv_transfer.send.rank_sender import KvDestination
from kv_transfer.send.sender import KvSender
from kv_transfer.transport import rpc
from kv_transfer.transport.ring_buffer import KvRingBuffer
from tests.support.deployment import PATIENCE_S, eventually
from tests.support.relay import Relay
from tests.support.transfers import FORM, TOKEN, kv_endpoint, ring_descriptors

LENGTH = 2500  # more than a ring holds


@pytest.fixture
def address(target):
    with target.receiving() as address:
        yield address


@pytest.fixture
def start_sender(source, address, request_for):
    def start(transport=TransportChoice.AUTO, length=LENGTH, address=address, timeout_s=PATIENCE_S):
        table, milestones = source.filled(length), SimpleQueue()
        outgoing = source.outgoing(request := request_for(length), [table])
        sender = KvSender(request, outgoing, KvDestination(address, timeout_s), milestones.put, kv_endpoint(transport))
        sender.start()
        return sender, table, lambda: milestones.get(timeout=PATIENCE_S)

    return start


@pytest.mark.parametrize(("choice", "transport"), [("auto", "shm"), ("shm", "shm"), ("tcp", "tcp")])
def test_pages_and_slot_arrive_whole_and_begin_to_before_all_is_computed(
    choice, transport, source, target, start_sender
):
    sender, table, next_status = start_sender(TransportChoice(choice))
    assert next_status() == "granted"
    (lease,) = target.leases.by_attempt.values()
    sender.offer(100)
    eventually(lambda: lease.received_bytes == 100 * FORM.position_bytes)

    sender.offer(LENGTH)
    assert next_status() == "committed"
    assert target.chunks(lease.tables[0], LENGTH) == source.chunks(table, LENGTH)
    size_bytes = LENGTH * FORM.position_bytes + FORM.slot_bytes
    assert target.reports[-1] == KvTransferStatus(lease.plan.attempt, "ready", size_bytes, transport)


@pytest.mark.parametrize(("choice", "outcome"), [("auto", "committed"), ("shm", "broken")])
def test_between_hosts_auto_takes_tcp_and_shm_fails(choice, outcome, target, start_sender, monkeypatch):
    monkeypatch.setattr("kv_transfer.transport.data_connection.open_shared_memory", lambda *_: None)
    sender, _, next_status = start_sender(TransportChoice(choice))
    sender.offer(LENGTH)
    assert [next_status(), next_status()] == ["granted", outcome]
    assert target.reports[-1].transport == ("tcp" if outcome == "committed" else None)


def test_a_full_receiver_says_busy(start_sender):
    assert start_sender(length=3300)[2]() == "busy"


def test_a_receiver_that_never_answers_breaks_the_handoff(start_sender):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert start_sender(address=Address(*silent.getsockname()), timeout_s=0.2)[2]() == "broken"


def test_cancelling_frees_the_lease(target, start_sender):
    sender, _, next_status = start_sender()
    assert next_status() == "granted"
    assert target.blocks.pages.held > 0
    sender.release()
    eventually(lambda: target.blocks.pages.held == 0)


@pytest.mark.parametrize("transport", [TransportChoice.SHM, TransportChoice.TCP])
@pytest.mark.parametrize("ending", ["cancelled", "cut"])
def test_the_rings_of_a_broken_transfer_go_without_the_collector_which_an_idle_node_never_runs(
    ending, transport, target, address, start_sender, monkeypatch, request
):
    monkeypatch.setattr(
        "kv_transfer.transport.data_connection.KvRingBufferPool.borrow",
        lambda _, size_bytes: nullcontext(KvRingBuffer(size_bytes)),
    )
    dialled, dial = [], sockets.dial
    monkeypatch.setattr(sockets, "dial", lambda *given, **named: dialled.append(dial(*given, **named)) or dialled[-1])
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    at_first = ring_descriptors(os.getpid())
    sender, _, next_status = start_sender(transport)
    assert next_status() == "granted"
    (lease,) = target.leases.by_attempt.values()
    sender.offer(100)
    eventually(lambda: lease.received_bytes)
    assert ring_descriptors(os.getpid()) > at_first

    if ending == "cancelled":
        sender.release()
    else:
        for connection in dialled:
            connection.shutdown(socket.SHUT_RDWR)
        sender.offer(LENGTH)
        assert next_status() == "broken"
    eventually(lambda: ring_descriptors(os.getpid()) == at_first)


def test_a_lease_ends_with_its_senders_connection(target, address, request_for):
    with sockets.dial(address, protocol.CONTROL, TOKEN, PATIENCE_S) as connection, rpc.client(connection) as call:
        call("reserve", protocol.RESERVE.encode(request_for(20)))
        assert target.blocks.pages.held == 2
    eventually(lambda: target.blocks.pages.held == 0)


@pytest.mark.parametrize(
    ("name", "argument", "complaint"),
    [("__class__", b"", "no procedure"), ("reserve", [1], "must be bytes"), ("commit", b"{}", "not a Baton message")],
)
def test_rpyc_offers_three_calls_on_bytes_and_nothing_else(name, argument, complaint, address):
    with (
        sockets.dial(address, protocol.CONTROL, TOKEN, PATIENCE_S) as connection,
        rpc.client(connection) as call,
        pytest.raises(Exception, match=complaint),
    ):
        call(name, argument)


def test_a_receiver_is_not_fooled_by_whoever_passes_on_a_call_to_another_address(address, start_sender):
    with Relay(address.port) as impostor:
        assert start_sender(address=address._replace(port=impostor.port))[2]() == "broken"


@pytest.mark.parametrize(
    ("kind", "junk"),
    [
        (None, b"GET / HTTP/1.1\r\n\r\n"),
        (protocol.CONTROL, b"\xff\xff\xff\xff\0"),
        (protocol.DATA, b"\xff\xff\xff\xff"),
        (protocol.DATA, b"\1\0\0\0{"),
    ],
)
def test_junk_costs_only_its_own_connection(kind, junk, address, start_sender):
    dialled = sockets.dial(address, kind, TOKEN, PATIENCE_S) if kind else socket.create_connection(address, PATIENCE_S)
    with dialled as connection, suppress(ConnectionResetError):
        connection.sendall(junk)
        assert connection.recv(1) == b""
    sender, _, next_status = start_sender()
    sender.offer(LENGTH)
    assert [next_status(), next_status()] == ["granted", "committed"]


def test_a_ring_is_private_nameless_cannot_shrink_and_is_opened_only_by_its_label(tmp_path):
    ring = KvRingBuffer(100)
    ring.memory[:2], address = b"hi", ring.address
    assert open_shared_memory(address, 100)[:2] == b"hi"
    assert (stat.S_IMODE(os.fstat(address.descriptor).st_mode), os.fstat(address.descriptor).st_nlink) == (0o600, 0)
    with pytest.raises(PermissionError):
        os.ftruncate(address.descriptor, 0)
    with (tmp_path / "other").open("w") as other:
        assert open_shared_memory(replace(address, descriptor=other.fileno()), 100) is None
    assert open_shared_memory(replace(address, label="0" * 32), 100) is None
    assert open_shared_memory(address, 1 << 20) is None


def test_a_lease_ends_only_after_the_chunk_that_is_being_written(target, start_sender, monkeypatch):
    """Or that chunk could land in pages that have gone to another sequence."""
    write, is_writing, may_write, held = target.pool.write_positions, threading.Event(), threading.Event(), []

    def write_late(*arguments):
        is_writing.set()
        may_write.wait()
        write(*arguments)
        held.append(target.blocks.pages.held)

    monkeypatch.setattr(target.pool, "write_positions", write_late)
    sender, _, next_status = start_sender()
    sender.offer(LENGTH)
    is_writing.wait()
    target.inbox.post(target.leases.revoke_youngest)
    eventually(lambda: not target.leases.by_attempt)
    may_write.set()
    assert [next_status(), next_status()] == ["granted", "busy"]
    assert held[0] > 0 == target.blocks.pages.held
