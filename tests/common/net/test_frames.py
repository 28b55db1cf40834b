"""Every parser of the cluster's own frames, on arbitrary bytes and on real frames with a part changed."""

import json
import socket
import struct
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rpyc.core import brine

from baton_common.net import discovery, sockets
from baton_common.net.cluster_token import AuthChallenger, AuthResponder, ClusterToken
from baton_common.protocol import messages
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address, Attempt, ModelFingerprint, NodeInfo, NodeLoad, PageCounts
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import TransportChoice
from baton_common.system.memfd import SharedMemoryAddress
from kv_transfer import protocol
from kv_transfer.manifest import HeadRange, KvChannel, KvHeadManifest
from kv_transfer.transport import data_connection, rpc
from model_engine.cache.state import LayerCacheSpec
from pd_master.api.cluster_auth import ClusterTokenAuth

TOKEN, ATTEMPT, ADDRESS = ClusterToken("secret"), Attempt("m", 0, 0), Address("h", 1)
FINGERPRINT, LOAD = ModelFingerprint(*"ctwp"), NodeLoad(PageCounts(1, 1, 0, 0))
CONTENTS = protocol.KvTransferContents(ATTEMPT, (protocol.KvPrefixInfo(0, 1, "hash"),))
EVENTS = (
    messages.SampledToken(ATTEMPT, 1, 2, logprobs=messages.Logprobs(-1, ((2, -1),))),
    messages.KvTransferStatus(ATTEMPT, "busy"),
)
EXAMPLES = [
    (messages.MASTER_HELLO, messages.MasterHello("m")),
    (
        messages.REGISTRATION,
        messages.Registration(NodeInfo("n", "decode", "h", 1, FINGERPRINT, "", 1, 1, 1, (), ADDRESS), LOAD),
    ),
    (messages.REGISTRATION_ACK, messages.RegistrationAck(1, 5)),
    (messages.REPORT, messages.NodeReport(LOAD, EVENTS)),
    (
        messages.COMMAND,
        messages.GenerateCommand(ATTEMPT, (1,), 2, SamplingParams(logit_bias=((1, 1),)), stop_ids=frozenset({3})),
    ),
    (messages.COMMAND, messages.MigrateCommand(ATTEMPT, ATTEMPT, ADDRESS, 1)),
    (
        protocol.RESERVE,
        protocol.ReserveKvMessage(
            CONTENTS, KvHeadManifest.of(FINGERPRINT, [[LayerCacheSpec.attention("a", 1, 1)]]), (1,), ""
        ),
    ),
    (protocol.COMMIT, protocol.CommitKvMessage("lease", CONTENTS, ("sum",))),
    (protocol.CANCEL, protocol.CancelKvMessage("lease")),
    (
        protocol.REPLY,
        protocol.TransferReply("granted", "lease", channels=(KvChannel(0, 1, (HeadRange("a", 0, 1),), ADDRESS),)),
    ),
    (data_connection._HELLO, data_connection._KvChannelHello("lease", 0, 64, SharedMemoryAddress(1, 2, "label"))),
    (discovery.MASTER_LIST, discovery.MasterList(("http://h:1",))),
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner))


@st.composite
def changed(draw, value):
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 5))):
        return draw(JSON)
    copy, key = value.copy(), draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(changed(value[key]))
    return copy


def frames_like(frame):
    return st.binary() | changed(json.loads(frame)).map(lambda value: json.dumps(value).encode())


@contextmanager
def receiving(data):
    """A connection on which the peer has sent these bytes and no more."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as peer:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        with listener.accept()[0] as connection:
            yield connection


@pytest.mark.parametrize(("codec", "example"), EXAMPLES, ids=[type(example).__name__ for _, example in EXAMPLES])
@given(st.data())
def test_a_message_is_well_typed_or_a_protocol_error(codec, example, data):
    assert codec.decode(codec.encode(example)) == example
    with suppress(ProtocolError):
        assert type(codec.decode(data.draw(frames_like(codec.encode(example))))) is type(example)


@given(st.binary(max_size=70) | st.binary(min_size=32, max_size=32) | st.binary(min_size=64, max_size=64) | st.text())
def test_no_frame_passes_for_an_answer_or_a_proof(frame):
    with pytest.raises(ProtocolError):
        AuthChallenger(TOKEN, b"").check(frame)
    with pytest.raises(ProtocolError):
        AuthResponder(TOKEN, b"", frame).check(frame)


@given(st.binary().map(lambda data: data.decode("latin-1")) | st.from_regex(r"Baton [0-9a-f]{64}\.[0-9a-f]{128}"))
def test_no_header_passes_for_an_answer(authorization):
    with pytest.raises(ProtocolError):
        ClusterTokenAuth(TOKEN).check(authorization, b"")


@given(st.sampled_from([b"", protocol.CONTROL, protocol.DATA]), st.binary() | st.binary(min_size=64))
def test_no_bytes_open_a_kv_port(kind, data):
    with receiving(kind + data) as connection, pytest.raises((ProtocolError, EOFError)):
        sockets.accept_handshake(connection, ADDRESS, (protocol.CONTROL, protocol.DATA), TOKEN)


PLACED_CHUNKS = st.builds(
    lambda offset, chunk: struct.pack("<QQ", offset, len(chunk)) + chunk, st.integers(0, 70), st.binary(max_size=20)
)


def sized(frames):
    return st.lists(frames.map(lambda frame: struct.pack("<I", len(frame)) + frame), max_size=3).map(b"".join)


@given(st.data(), st.lists(PLACED_CHUNKS, max_size=3).map(b"".join), st.binary())
def test_a_data_connection_delivers_only_bounded_chunks(data, chunks, tail):
    def deliver(lease, channel, chunk, transport):
        assert 0 < len(chunk) <= 16

    hello = data_connection._HELLO.encode(EXAMPLES[-2][1])
    opening = data.draw(sized(st.just(hello) | frames_like(hello)))
    with receiving(opening + chunks + tail) as connection, suppress(ProtocolError, EOFError):
        data_connection.KvTransports(TransportChoice.AUTO).receive(connection, 16, deliver, None)


RPYC_VALUES = st.recursive(st.integers(0, 20) | st.binary(max_size=4), lambda inner: st.tuples(inner, inner))
RPYC_FRAMES = st.binary() | st.tuples(st.integers(0, 4), st.integers(0, 3), RPYC_VALUES).map(brine.dump)


@settings(max_examples=300)
@given(st.lists(RPYC_FRAMES.map(lambda frame: struct.pack("!LB", len(frame), 0) + frame + b"\n")), st.binary())
def test_a_control_connection_ends_and_is_closed(frames, tail):
    with receiving(b"".join(frames) + tail) as connection:
        with suppress(Exception):  # the receiver's thread catches as much
            rpc.serve(connection, {"reserve": lambda argument: argument})
        assert connection.fileno() == -1
