"""Both ends of a probe of a KV port. Neither involves a step loop, so a busy node answers as fast as an idle one."""

import socket

from baton_common.errors import first_line
from baton_common.net import sockets
from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import KvPortProbeResult, ProbeKvPorts
from kv_transfer.protocol import PROBE

_PAYLOAD_BYTES = 16 << 10  # more than a jumbo frame, since a link with a wrong MTU passes the handshake
_ANSWER_TIMEOUT_S = 10.0  # on such a link the prober's close is lost too, behind the payload


def run_probe(probe: ProbeKvPorts, token: ClusterToken) -> KvPortProbeResult:
    for address in probe.addresses:
        try:
            with sockets.dial(address, PROBE, token, probe.timeout_s) as connection:
                sockets.send(connection, memoryview(bytes(_PAYLOAD_BYTES)))
                sockets.receive(connection, len(PROBE))
        except (OSError, EOFError, ProtocolError, UnicodeError) as error:  # the last is for a malformed host name
            return KvPortProbeResult(probe.node, f"{address}: {first_line(error)}")
    return KvPortProbeResult(probe.node)


def answer_probe(connection: socket.socket) -> None:
    connection.settimeout(_ANSWER_TIMEOUT_S)
    sockets.receive(connection, _PAYLOAD_BYTES)
    connection.sendall(PROBE)
