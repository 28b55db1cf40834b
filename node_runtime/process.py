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

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.grammars import grammar_vocabulary
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import Endpoint
from baton_common.net.listeners import is_loopback, kv_addresses, listen
from baton_common.protocol.messages import Address, NodeInfo, RankInfo, RoleName
from baton_common.settings import NodeSettings, SecuritySettings
from baton_common.system import gc_tuning
from baton_common.system.peak_memory import MemoryWatch
from kv_transfer.receive.receiver import KvReceiver
from kv_transfer.send.rank_sender import KvEndpoint
from kv_transfer.send.sender import KvSender
from kv_transfer.transport.data_connection import Transports
from model_engine.backends import device_of
from model_engine.engine import Engine
from model_engine.execution.model_shard import ModelShard
from model_engine.loader import load_engine
from model_engine.parallel.communicator import RankLost
from node_runtime.group.follower import FollowerRank
from node_runtime.group.leader import RankGroup
from node_runtime.group.protocol import DrainRequested, RankHello, Shutdown
from node_runtime.group.rendezvous import RankLaunch, Rendezvous
from node_runtime.health_server import HealthServer
from node_runtime.hooks.base import NodeHook
from node_runtime.inbox import Inbox
from node_runtime.link.master_links import MasterLinks
from node_runtime.link.outbox import Outbox
from node_runtime.node import Node
from node_runtime.role import Role
from node_runtime.workplace import Workplace

log = logging.getLogger(__name__)

_LAST_WORDS_S = 2.0


class RankProcess:
    """It goes on to `lead` or to `follow`."""

    def __init__(
        self,
        seat: RankLaunch,
        checkpoint: Checkpoint,
        settings: NodeSettings,
        security: SecuritySettings,
        probes: HealthServer,
    ) -> None:
        threading.excepthook = _end_process
        self._seat, self._settings, self._security, self._probes = seat, settings, security, probes
        self._checkpoint = checkpoint
        self._kv_endpoint = KvEndpoint(
            seat.layout.rank, ClusterToken(security.cluster_token), Transports(settings.kv_transport)
        )
        self._device = device_of(settings, seat.layout.rank)
        advertised, local = kv_addresses(settings)
        self._listener = listen(local, "--advertise or --kv-listen", security)
        kv_address = Address(advertised.host, advertised.port or self._listener.getsockname()[1])
        flags = {"--tp": settings.tp, "--pp": settings.pp, "--page-size": settings.page_size}
        context = {"--max-model-len": checkpoint.settings.max_model_len}
        self._hello = RankHello(seat.layout.rank, socket.gethostname(), os.getpid(), kv_address, {**flags, **context})

    def lead(
        self, role: RoleName, duties: Iterable[type[NodeHook]], masters: list[Endpoint], config_server: Endpoint | None
    ) -> NoReturn:
        kv_address, token, inbox = self._hello.kv_address, self._kv_endpoint.token, Inbox()
        peers = filter(None, [*masters, config_server])
        if is_loopback(kv_address.host) and not all(is_loopback(peer.address.host) for peer in peers):
            log.warning("nodes on other hosts cannot send KV to %s; give this node --advertise", kv_address)
        meeting = Rendezvous(self._seat, self._security) if self._seat.layout.ranks > 1 else None
        group = RankGroup(self._seat, meeting.gather(self._hello) if meeting else {}, inbox)

        with self._ending(group.dismiss):
            log.info("loading %s", self._checkpoint.name)
            comm = meeting.comm(self._device) if meeting else None
            engine = load_engine(self._checkpoint, self._settings, comm, group)
            node = self._node(role, duties, engine, group, inbox)
            info, leases = self._info(role, engine, group), node.role.workplace.leases
            devices, capacity = (
                ", ".join(shard.device for shard in engine.shards),
                engine.scheduler.blocks.capacity_tokens,
            )
            log.info("%s is ready on %s, with KV for %s tokens", info.id, devices, f"{capacity:,}")
            gc_tuning.settle()

            group.on_progress, group.on_leaving = leases.note, node.draining.set
            links = MasterLinks(
                masters, ConfigServerClient(config_server, token) if config_server else None, token, info, node
            )
            self._probes.is_ready = lambda: bool(links.serving) and not node.draining.is_set()
            signal.signal(signal.SIGTERM, lambda *_: inbox.post(node.draining.set))
            threading.Thread(target=self._limit_drain, args=(node, group), name="drain", daemon=True).start()
            KvReceiver(kv_address, self._kv_endpoint, inbox, leases.rank_receiver, leases).start(self._listener)
            links.start()
            node.run()
        log.info("drained")
        group.dismiss()
        self._seat.end(None)  # without waiting for a thread that still dials or compiles

    def follow(self) -> NoReturn:
        meeting = Rendezvous(self._seat, self._security)
        follower = FollowerRank(self._seat, link := meeting.join(self._hello))
        with self._ending(lambda trouble: link.send(Shutdown(trouble))):
            shard = ModelShard(self._checkpoint, self._settings, meeting.comm(self._device))
            rank_receiver = follower.set_up(shard, self._kv_endpoint)
            gc_tuning.settle()
            self._probes.is_ready = lambda: True
            signal.signal(signal.SIGTERM, lambda *_: follower.inbox.post(lambda: link.send(DrainRequested())))
            KvReceiver(self._hello.kv_address, self._kv_endpoint, follower.inbox, rank_receiver).start(self._listener)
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

    def _node(
        self, role: RoleName, duties: Iterable[type[NodeHook]], engine: Engine, group: RankGroup, inbox: Inbox
    ) -> Node:
        workplace = Workplace(
            engine,
            inbox,
            Outbox(),
            lambda request, outgoing, to, notify: KvSender(
                request, outgoing, to, notify, self._kv_endpoint, group.rank_senders(outgoing)
            ),
            time.monotonic,
            group,
        )
        vocabulary = grammar_vocabulary(self._checkpoint, self._checkpoint.load_tokenizer())
        return Node(Role(role, workplace, duties), vocabulary, MemoryWatch(os.getpid()).peak)

    def _info(self, role: RoleName, engine: Engine, group: RankGroup) -> NodeInfo:
        own, blocks, tp = self._hello, engine.scheduler.blocks, self._settings.tp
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
            page_size=blocks.page_size,
            max_tokens=engine.max_tokens,
            max_sequences=blocks.slots.total,
            pipeline=tuple(ranks[first : first + tp] for first in range(0, len(ranks), tp)),
            kv_address=own.kv_address,
            chunk_tokens=engine.scheduler.chunk_budget.max_chunk_tokens,
            caching=blocks.caching,
            recurrent=blocks.recurrent,
        )

    def _limit_drain(self, node: Node, group: RankGroup) -> NoReturn:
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
