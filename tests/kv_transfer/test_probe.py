"""Probes of real ports. No step loop runs at either end, as if both nodes were in the middle of a long step."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from baton_common.net.cluster_token import ClusterToken
from baton_common.net.tls import MessageLink
from baton_common.protocol.messages import COMMAND, REPORT, Address, KvPortProbeResult, ProbeKvPorts, RegistrationAck
from kv_transfer.probe import run_probe
from kv_transfer.receive.receiver import KvReceiver
from node_runtime.inbox import StepLoopInbox
from node_runtime.link.held_streams import HeldStreams
from node_runtime.link.master_link import MasterLink
from node_runtime.link.outbox import ReportOutbox
from tests.support.deployment import PATIENCE_S, free_port
from tests.support.relay import Relay
from tests.support.transfers import TOKEN, kv_endpoint


@pytest.fixture
def relay(target):
    """In front of a rank that follows, and so has no leases."""
    with socket.create_server(("127.0.0.1", 0)) as listener, Relay(listener.getsockname()[1]) as relay:
        relay.address = Address("127.0.0.1", relay.port)
        KvReceiver(relay.address, kv_endpoint(), StepLoopInbox(), target.leases.rank_receiver).start(listener)
        yield relay


async def test_a_busy_node_probes_a_busy_node_for_its_master(relay):
    results = asyncio.Queue()

    async def master(link):
        await link.send(COMMAND.encode(ProbeKvPorts("other", (relay.address,), PATIENCE_S)))
        results.put_nowait(REPORT.decode(await link.recv()))
        await link.wait_closed()

    node, port = SimpleNamespace(inbox=StepLoopInbox(), outbox=ReportOutbox(), forget=print), free_port()
    async with serve(master, "127.0.0.1", port), connect(f"ws://127.0.0.1:{port}", proxy=None) as link:
        own_end = MasterLink(link, MessageLink(link.send, link.recv), "m", TOKEN, node)
        serving = asyncio.create_task(own_end.serve(RegistrationAck(PATIENCE_S, PATIENCE_S), HeldStreams(lambda: 0)))
        assert await asyncio.wait_for(results.get(), PATIENCE_S) == KvPortProbeResult("other")
        serving.cancel()


@pytest.mark.parametrize("passing_bytes", [0, 9000], ids=["from the start", "at a large packet"])
def test_a_port_that_accepts_and_then_falls_silent_fails_the_probe(relay, passing_bytes):
    with relay.holding(passing_bytes):
        assert run_probe(ProbeKvPorts("n", (relay.address,), 0.2), TOKEN).error == f"{relay.address}: timed out"


def test_a_probe_fails_if_any_rank_refuses_or_the_token_differs(relay):
    closed = Address("127.0.0.1", free_port())
    assert run_probe(ProbeKvPorts("n", (relay.address, closed), PATIENCE_S), TOKEN).error.startswith(str(closed))
    assert run_probe(ProbeKvPorts("n", (relay.address,), PATIENCE_S), ClusterToken("other")).error
