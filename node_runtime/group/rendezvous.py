"""How the ranks of a node find each other.

Rank 0 keeps a `torch.distributed` store at the address that all were given. The leader writes there where it listens,
and the followers dial that. Each rank uses the interface through which it reaches the store.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import NoReturn

from baton_common.errors import SetupError, first_line
from baton_common.net import sockets
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.listeners import listen, parse_address
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.shard_layout import ShardLayout
from node_runtime.group.protocol import KIND, RankHello, RankLink, RankShutdown

_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class RankLaunchInfo:
    """What a launcher tells one rank."""

    layout: ShardLayout
    address: Address  # of the store
    listener: socket.socket | None  # for the store, if this is rank 0
    end: Callable[[str | None], NoReturn]  # ends the process from any thread, with the reason if it is a failure


class Rendezvous:
    def __init__(self, launch: RankLaunchInfo, security: SecuritySettings) -> None:
        from model_engine.parallel.torch_communicator import distributed  # only now, since torch is slow to import

        self._layout = launch.layout
        self._security = security
        self._token = ClusterToken(security.cluster_token)
        self._host = _own_host(launch.address)
        server = {"is_master": True, "master_listen_fd": launch.listener.detach()} if launch.listener else {}
        try:
            timeout = timedelta(seconds=_TIMEOUT_S)
            self._store = distributed.TCPStore(*launch.address, timeout=timeout, wait_for_workers=False, **server)
        except RuntimeError as error:
            raise SetupError(f"Cannot meet the other ranks at {launch.address}: {first_line(error)}.") from error

    def gather(self, own: RankHello) -> dict[int, tuple[RankHello, RankLink]]:
        """On the leader: waits for every follower, and returns each one's hello and link."""
        joined, arrivals = dict[int, tuple[RankHello, RankLink]](), SimpleQueue[tuple[RankHello, RankLink]]()

        def greet(connection: socket.socket) -> None:
            with suppress(EOFError, OSError, ProtocolError):
                _, connection = sockets.accept_handshake(connection, address, (KIND,), self._token)
                if isinstance(hello := next(iter(link := RankLink(connection)), None), RankHello):
                    arrivals.put((hello, link))
                else:
                    connection.close()

        with listen(Address(self._host, 0), "--tp-master-addr", self._security) as listener:
            address = Address(*listener.getsockname()[:2])
            threading.Thread(target=sockets.serve, args=(listener, greet), name="rendezvous", daemon=True).start()
            self._store.set("leader", str(address))
            while missing := sorted({*range(self._layout.ranks)} - {own.rank, *joined}):
                try:
                    hello, link = arrivals.get(timeout=_TIMEOUT_S)
                except Empty:
                    raise SetupError(f"Rank {missing[0]} has not joined within {_TIMEOUT_S:.0f} s.") from None
                if trouble := _mismatch(hello, own, missing):
                    link.send(RankShutdown(trouble))
                    raise SetupError(trouble)
                joined[hello.rank] = hello, link
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        return joined

    def join(self, own: RankHello) -> RankLink:
        """On a follower: connects to the leader."""
        try:
            address = parse_address(self._store.get("leader").decode(), "The leader")
            link = RankLink(sockets.dial(address, KIND, self._token, _TIMEOUT_S))
        except EOFError as error:
            raise SetupError("The node's leader hung up; give every rank the same --cluster-token.") from error
        except (RuntimeError, OSError, ProtocolError) as error:
            raise SetupError(f"Cannot reach rank {self._layout.leader}, the leader: {first_line(error)}.") from error
        link.send(own)
        return link

    def comm(self, device: str) -> Communicator:
        from model_engine.parallel.torch_communicator import create_communicator

        return create_communicator(self._layout, self._store, self._host, device)


def _own_host(store: Address) -> str:
    """Returns our address towards the store. It waits until that listens, or torch would log each failed try."""
    deadline = time.monotonic() + _TIMEOUT_S
    while True:
        try:
            with socket.create_connection(store, timeout=10) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"Cannot reach rank 0 at {store}: {first_line(error)}.") from error
            time.sleep(0.2)


def _mismatch(hello: RankHello, own: RankHello, missing: list[int]) -> str | None:
    for flag, value in own.flags.items():
        if hello.flags.get(flag) != value:
            return f"Ranks {own.rank} and {hello.rank} differ in {flag}; give all ranks of a node the same."
    return None if hello.rank in missing else f"Two processes were started with --rank {hello.rank}."
