"""Both ends of a probe of a KV port. Neither involves a step loop, so a busy node answers as fast as an idle one."""

import socket

from common import sockets
from common.cluster_token import ClusterToken
from common.errors import first_line
from common.messages import Probe, ProbeResult
from common.wire import ProtocolError
from kv_transfer.protocol import PROBE

_PAYLOAD_BYTES = 16 << 10  # more than a jumbo frame, since a link with a wrong MTU passes the handshake
_ANSWER_TIMEOUT_S = 10.0  # on such a link the prober's close is lost too, behind the payload


def run_probe(probe: Probe, token: ClusterToken) -> ProbeResult:
    for address in probe.addresses:
        try:
            with sockets.dial(address, PROBE, token, probe.timeout_s) as connection:
                sockets.send(connection, memoryview(bytes(_PAYLOAD_BYTES)))
                sockets.receive(connection, len(PROBE))
        except (OSError, EOFError, ProtocolError, UnicodeError) as error:  # the last is for a malformed host name
            return ProbeResult(probe.node, f"{address}: {first_line(error)}")
    return ProbeResult(probe.node)


def answer_probe(connection: socket.socket) -> None:
    connection.settimeout(_ANSWER_TIMEOUT_S)
    sockets.receive(connection, _PAYLOAD_BYTES)
    connection.sendall(PROBE)
