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

from common import sockets
from common.cluster_token import ClusterToken
from common.errors import SetupError, first_line
from common.messages import Address
from common.network import listen, parse_address
from common.settings import SecuritySettings
from common.wire import ProtocolError
from model_engine.parallel.crew import Crew
from model_engine.parallel.place import Place
from node_runtime.group.protocol import KIND, End, Hello, Link

_PATIENCE_S = 600.0


@dataclass(frozen=True)
class Seat:
    """What a launcher tells one rank."""

    place: Place
    address: Address  # of the store
    listener: socket.socket | None  # for the store, if this is rank 0
    end: Callable[[str | None], NoReturn]  # ends the process from any thread, with the reason if it is a failure


class Meeting:
    def __init__(self, seat: Seat, security: SecuritySettings) -> None:
        from model_engine.parallel.torch_crew import distributed  # only now, since torch is slow to import

        self._place = seat.place
        self._security = security
        self._token = ClusterToken(security.cluster_token)
        self._host = _own_host(seat.address)
        server = {"is_master": True, "master_listen_fd": seat.listener.detach()} if seat.listener else {}
        try:
            timeout = timedelta(seconds=_PATIENCE_S)
            self._store = distributed.TCPStore(*seat.address, timeout=timeout, wait_for_workers=False, **server)
        except RuntimeError as error:
            raise SetupError(f"Cannot meet the other ranks at {seat.address}: {first_line(error)}.") from error

    def gather(self, own: Hello) -> dict[int, tuple[Hello, Link]]:
        """The leader's part."""
        joined, arrivals = dict[int, tuple[Hello, Link]](), SimpleQueue[tuple[Hello, Link]]()

        def greet(connection: socket.socket) -> None:
            with suppress(EOFError, OSError, ProtocolError):
                sockets.greet(connection, address, (KIND,), self._token)
                if isinstance(hello := next(iter(link := Link(connection.dup())), None), Hello):
                    arrivals.put((hello, link))

        with listen(Address(self._host, 0), "--tp-master-addr", self._security) as listener:
            address = Address(*listener.getsockname()[:2])
            threading.Thread(target=sockets.serve, args=(listener, greet), name="meeting", daemon=True).start()
            self._store.set("leader", str(address))
            while missing := sorted({*range(self._place.ranks)} - {own.rank, *joined}):
                try:
                    hello, link = arrivals.get(timeout=_PATIENCE_S)
                except Empty:
                    raise SetupError(f"Rank {missing[0]} has not come within {_PATIENCE_S:.0f} s.") from None
                if trouble := _objection(hello, own, missing):
                    link.send(End(trouble))
                    raise SetupError(trouble)
                joined[hello.rank] = hello, link
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        return joined

    def join(self, own: Hello) -> Link:
        """A follower's part."""
        try:
            address = parse_address(self._store.get("leader").decode(), "The leader")
            link = Link(sockets.dial(address, KIND, self._token, _PATIENCE_S))
        except EOFError as error:
            raise SetupError("The node's leader hung up; give every rank the same --cluster-token.") from error
        except (RuntimeError, OSError, ProtocolError) as error:
            raise SetupError(f"Cannot reach rank {self._place.leader}, the leader: {first_line(error)}.") from error
        link.send(own)
        return link

    def crew(self, device: str) -> Crew:
        from model_engine.parallel.torch_crew import create_crew

        return create_crew(self._place, self._store, self._host, device)


def _own_host(store: Address) -> str:
    """Waits until the store listens, since torch would fill the log with its tries."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            with socket.create_connection(store, timeout=10) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"Cannot reach rank 0 at {store}: {first_line(error)}.") from error
            time.sleep(0.2)


def _objection(hello: Hello, own: Hello, missing: list[int]) -> str | None:
    for flag, value in own.flags.items():
        if hello.flags.get(flag) != value:
            return f"Ranks {own.rank} and {hello.rank} differ in {flag}; give all ranks of a node the same."
    return None if hello.rank in missing else f"Two processes were started with --rank {hello.rank}."
