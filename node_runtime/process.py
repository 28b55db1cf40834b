"""A node's process, from its settings to its step loop."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from common import garbage
from common.checkpoint import Checkpoint
from common.cluster_token import ClusterToken
from common.discovery import ConfigServer
from common.endpoint import Endpoint
from common.errors import SetupError
from common.grammars import grammar_vocabulary
from common.messages import Address, NodeInfo, RankInfo, RoleName
from common.network import is_loopback, kv_addresses, listen
from common.settings import NodeSettings, SecuritySettings
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Sender
from kv_transfer.shipment import Dock
from kv_transfer.transports import Transports
from model_engine.backends import device_of
from model_engine.engine import Engine, load_engine
from model_engine.parallel.crew import RankLost
from model_engine.shard import Shard
from node_runtime.duty import Duty
from node_runtime.group.follower import Follower
from node_runtime.group.leader import Group
from node_runtime.group.meeting import Meeting, Seat
from node_runtime.group.protocol import End, Hello, Leaving
from node_runtime.inbox import Inbox
from node_runtime.masters import Masters
from node_runtime.memory import MemoryWatch
from node_runtime.node import Node
from node_runtime.outbox import Outbox
from node_runtime.probes import Probes
from node_runtime.role import Role
from node_runtime.workplace import Workplace

log = logging.getLogger(__name__)

_LAST_WORDS_S = 2.0


class Rank:
    """It goes on to `lead` or to `follow`."""

    def __init__(
        self, seat: Seat, checkpoint: Checkpoint, settings: NodeSettings, security: SecuritySettings, probes: Probes
    ) -> None:
        threading.excepthook = _end_process
        self._seat, self._settings, self._security, self._probes = seat, settings, security, probes
        self._checkpoint = checkpoint
        self._dock = Dock(seat.place.rank, ClusterToken(security.cluster_token), Transports(settings.kv_transport))
        self._device = device_of(settings, seat.place.rank)
        advertised, local = kv_addresses(settings)
        self._listener = listen(local, "--advertise or --kv-listen", security)
        kv_address = Address(advertised.host, advertised.port or self._listener.getsockname()[1])
        flags = {"--tp": settings.tp, "--pp": settings.pp, "--page-size": settings.page_size}
        context = {"--max-model-len": checkpoint.settings.max_model_len}
        self._hello = Hello(seat.place.rank, socket.gethostname(), os.getpid(), kv_address, {**flags, **context})

    def lead(
        self, role: RoleName, duties: Iterable[type[Duty]], masters: list[Endpoint], config_server: Endpoint | None
    ) -> NoReturn:
        kv_address, token, inbox = self._hello.kv_address, self._dock.token, Inbox()
        peers = filter(None, [*masters, config_server])
        if is_loopback(kv_address.host) and not all(is_loopback(peer.address.host) for peer in peers):
            log.warning("nodes on other hosts cannot send KV to %s; give this node --advertise", kv_address)
        meeting = Meeting(self._seat, self._security) if self._seat.place.ranks > 1 else None
        group = Group(self._seat, meeting.gather(self._hello) if meeting else {}, inbox)

        with self._ending(group.dismiss):
            log.info("loading %s", self._checkpoint.name)
            crew = meeting.crew(self._device) if meeting else None
            engine = load_engine(self._checkpoint, self._settings, crew, group)
            node = self._node(role, duties, engine, group, inbox)
            info, leases = self._info(role, engine, group), node.role.workplace.leases
            devices, capacity = (
                ", ".join(shard.device for shard in engine.shards),
                engine.scheduler.space.capacity_tokens,
            )
            log.info("%s is ready on %s, with KV for %s tokens", info.id, devices, f"{capacity:,}")
            garbage.settle()

            group.on_receipt, group.on_leaving = leases.note, node.draining.set
            links = Masters(masters, ConfigServer(config_server, token) if config_server else None, token, info, node)
            self._probes.is_ready = lambda: bool(links.serving) and not node.draining.is_set()
            signal.signal(signal.SIGTERM, lambda *_: inbox.post(node.draining.set))
            threading.Thread(target=self._limit_drain, args=(node, group), name="drain", daemon=True).start()
            Receiver(kv_address, self._dock, inbox, leases.inflows, leases).start(self._listener)
            links.start()
            node.run()
        log.info("drained")
        group.dismiss()
        self._seat.end(None)  # without waiting for a thread that still dials or compiles

    def follow(self) -> NoReturn:
        meeting = Meeting(self._seat, self._security)
        follower = Follower(self._seat, link := meeting.join(self._hello))
        with self._ending(lambda trouble: link.send(End(trouble))):
            shard = Shard(self._checkpoint, self._settings, meeting.crew(self._device))
            inflows = follower.set_up(shard, self._dock)
            garbage.settle()
            self._probes.is_ready = lambda: True
            signal.signal(signal.SIGTERM, lambda *_: follower.inbox.post(lambda: link.send(Leaving())))
            Receiver(self._hello.kv_address, self._dock, follower.inbox, inflows).start(self._listener)
            follower.run()

    @contextmanager
    def _ending(self, tell_others: Callable[[str], None]) -> Iterator[None]:
        try:
            yield
        except (SetupError, RankLost) as error:
            if isinstance(error, RankLost):
                time.sleep(_LAST_WORDS_S)  # a link may bring the cause
            tell_others(str(error))
            self._seat.end(str(error))

    def _node(self, role: RoleName, duties: Iterable[type[Duty]], engine: Engine, group: Group, inbox: Inbox) -> Node:
        workplace = Workplace(
            engine,
            inbox,
            Outbox(),
            lambda request, cargo, to, notify: Sender(request, cargo, to, notify, self._dock, group.shipments(cargo)),
            time.monotonic,
            group,
        )
        vocabulary = grammar_vocabulary(self._checkpoint, self._checkpoint.load_tokenizer())
        return Node(Role(role, workplace, duties), vocabulary, MemoryWatch(os.getpid()).peak)

    def _info(self, role: RoleName, engine: Engine, group: Group) -> NodeInfo:
        own, space, tp = self._hello, engine.scheduler.space, self._settings.tp
        hellos = (group.hellos.get(rank, own) for rank in range(len(engine.shards)))
        ranks = tuple(
            RankInfo(hello.host, hello.pid, shard.device, shard.layers, shard.weight_bytes, hello.kv_address)
            for hello, shard in zip(hellos, engine.shards, strict=True)
        )
        return NodeInfo(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            host=own.host,
            pid=own.pid,
            fingerprint=engine.fingerprint,
            numerics=engine.numerics,
            page_size=space.page_size,
            max_tokens=engine.max_tokens,
            max_sequences=space.slots.total,
            pipeline=tuple(ranks[first : first + tp] for first in range(0, len(ranks), tp)),
            kv_address=own.kv_address,
            chunk_tokens=engine.scheduler.pace.max_chunk_tokens,
            caching=space.caching,
            slotted=space.slotted,
        )

    def _limit_drain(self, node: Node, group: Group) -> NoReturn:
        node.draining.wait()
        log.info("draining")
        time.sleep(self._settings.drain_timeout)
        log.warning("leaving after --drain-timeout; the masters continue what is left on other nodes")
        group.dismiss()
        self._seat.end(None)


def _end_process(crash: threading.ExceptHookArgs) -> NoReturn:
    """A node that has lost a thread would look alive and serve nothing."""
    log.critical("a thread crashed", exc_info=crash.exc_value)
    os._exit(1)
