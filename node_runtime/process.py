"""A node's process, from its settings to its step loop."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.grammars import grammar_vocabulary
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import is_loopback, kv_addresses, listen
from baton_common.protocol.messages import NO_ADDRESS, AddedModel, Address, NodeInfo, RankProcessInfo, RoleName
from baton_common.settings import NodeSettings, SecuritySettings, TransportChoice
from baton_common.system import gc_tuning
from baton_common.system.peak_memory import PeakMemorySampler
from kv_transfer.protocol import ReserveKvMessage
from kv_transfer.receive.receiver import KvReceiver
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDestination, KvDialer
from kv_transfer.send.sender import KvSender, Notify
from kv_transfer.tiers.rank_tiers import RankKvTiers, open_tiers
from kv_transfer.transport.data_connection import KvTransports
from model_engine.backends import device_of
from model_engine.engine import Engine
from model_engine.execution.model_shard import ModelShard
from model_engine.loader import load_engine
from model_engine.parallel.communicator import RankLost
from model_engine.pooling.engine import PoolingEngine
from node_runtime.group.follower import FollowerRank
from node_runtime.group.leader import RankGroup
from node_runtime.group.protocol import FollowerWantsDrain, OpenTiersCommand, RankHello, RankShutdown
from node_runtime.group.rendezvous import RankLaunchInfo, Rendezvous
from node_runtime.health_server import HealthServer
from node_runtime.inbox import StepLoopInbox
from node_runtime.link.master_links import MasterLinks
from node_runtime.node import NodeStepLoop, RoleHooks
from node_runtime.pooling_node import PoolingStepLoop

logger = logging.getLogger(__name__)

_CAUSE_WAIT_S = 2.0


class RankRuntime:
    """One rank of a node. The leader rank goes on to `lead`, and every other to `follow`."""

    def __init__(
        self,
        launch: RankLaunchInfo,
        checkpoint: Checkpoint,
        settings: NodeSettings,
        security: SecuritySettings,
        health: HealthServer,
    ) -> None:
        threading.excepthook = _end_process
        self._launch, self._settings, self._security, self._health = launch, settings, security, health
        self._checkpoint = checkpoint
        rank, token = launch.layout.rank, ClusterToken(security.cluster_token)
        self._kv_endpoint = KvDialer(rank, token, KvTransports(settings.kv_transport), settings.no_kv_encryption)
        self._device = device_of(settings, rank)
        advertised, local = kv_addresses(settings)
        self._listener = listen(local, "--advertise or --kv-listen", security)
        kv_address = Address(advertised.host, advertised.port or self._listener.getsockname()[1])
        flags = {"--tp": settings.tp, "--pp": settings.pp, "--page-size": settings.page_size}
        flags["--kv-cache-dir or --kv-host-gb"] = settings.has_kv_tiers
        context = {"--max-model-len": checkpoint.settings.max_model_len}
        self._hello = RankHello(rank, socket.gethostname(), os.getpid(), kv_address, {**flags, **context})

    def lead(
        self,
        role: RoleName,
        role_hooks: RoleHooks,
        masters: list[HttpEndpoint],
        config_server: HttpEndpoint | None,
        added_model: AddedModel | None,
    ) -> NoReturn:
        if self._checkpoint.pooling:
            self._lead_pooling(role, masters, config_server, added_model)
        kv_address, inbox = self._hello.kv_address, StepLoopInbox()
        peers = filter(None, [*masters, config_server])
        if is_loopback(kv_address.host) and not all(is_loopback(peer.address.host) for peer in peers):
            logger.warning("nodes on other hosts cannot send KV to %s; give this node --advertise", kv_address)
        if self._settings.kv_transport is TransportChoice.NIXL and not self._settings.no_kv_encryption:
            logger.warning("NIXL sends KV in clear; give --kv-transport tcp, or --no-kv-encryption to accept that")
        rendezvous = Rendezvous(self._launch, self._security) if self._launch.layout.ranks > 1 else None
        group = RankGroup(self._launch, rendezvous.gather(self._hello) if rendezvous else {}, inbox)

        with self._ending(group.shut_down):
            logger.info("loading %s", self._checkpoint.name)
            comm = rendezvous.comm(self._device) if rendezvous else None
            engine = load_engine(self._checkpoint, self._settings, comm, group)
            node = self._node(role, role_hooks, engine, group, inbox)
            info, leases = self._info(role, added_model, engine, group), node.leases
            devices, blocks = ", ".join(shard.device for shard in engine.shards), engine.scheduler.blocks
            logger.info("%s is ready on %s, with KV for %s tokens", info.id, devices, f"{blocks.capacity_tokens:,}")
            if info.implementation == "transformers":
                logger.warning("%s runs the model's class in transformers, which is slower and not bit-exact", info.id)
            group.on_progress, group.on_drain_request = leases.record_progress, node.draining.set
            KvReceiver(kv_address, self._kv_endpoint, inbox, leases.rank_receiver, leases).start(self._listener)
            self._serve(node, info, masters, config_server, group.shut_down)
        group.shut_down()
        self._launch.end(None)  # without waiting for a thread that still dials or compiles

    def follow(self) -> NoReturn:
        rendezvous = Rendezvous(self._launch, self._security)
        follower = FollowerRank(self._launch, link := rendezvous.join(self._hello))
        with self._ending(lambda trouble: link.send(RankShutdown(trouble))):
            shard = ModelShard(self._checkpoint, self._settings, rendezvous.comm(self._device))
            rank_receiver = follower.set_up(shard, self._kv_endpoint, self._settings)
            gc_tuning.freeze_after_startup()
            self._health.is_ready = lambda: True
            signal.signal(signal.SIGTERM, lambda *_: follower.inbox.post(lambda: link.send(FollowerWantsDrain())))
            KvReceiver(self._hello.kv_address, self._kv_endpoint, follower.inbox, rank_receiver).start(self._listener)
            follower.run()

    def _lead_pooling(
        self,
        role: RoleName,
        masters: list[HttpEndpoint],
        config_server: HttpEndpoint | None,
        added_model: AddedModel | None,
    ) -> NoReturn:
        own, name, max_batches = self._hello, self._checkpoint.name, self._settings.max_num_seqs
        self._listener.close()
        with self._ending(lambda _: None):
            if role != "unified":
                raise SetupError(f"{name} is an embedding or reranking model, which moves no KV; run `baton unified`.")
            logger.info("loading %s", name)
            engine = PoolingEngine(self._checkpoint, self._settings)
            layers = 0, engine.layer_count
            info = NodeInfo(
                id=f"{role}-{secrets.token_hex(4)}",
                role=role,
                host=own.host,
                pid=own.pid,
                fingerprint=engine.fingerprint,
                numerics=engine.numerics,
                page_size=engine.page_size,
                max_tokens=engine.max_tokens,
                max_sequences=max_batches,
                pipeline=(
                    (RankProcessInfo(own.host, own.pid, engine.device, layers, engine.weight_bytes, NO_ADDRESS),),
                ),
                kv_address=NO_ADDRESS,
                chunk_tokens=engine.step_tokens,
                caching=False,
                capabilities=frozenset(),
                added_model=added_model,
                weights_version=self._settings.weights_version,
            )
            logger.info("%s is ready on %s, for texts of up to %d tokens", info.id, engine.device, engine.max_tokens)
            node = PoolingStepLoop(
                engine, StepLoopInbox(), max_batches, time.monotonic, PeakMemorySampler(own.pid).peak
            )
            self._serve(node, info, masters, config_server, lambda: None)
        self._launch.end(None)

    def _serve(
        self,
        node: NodeStepLoop | PoolingStepLoop,
        info: NodeInfo,
        masters: list[HttpEndpoint],
        config_server: HttpEndpoint | None,
        stop_ranks: Callable[[], None],
    ) -> None:
        """Joins the masters, and runs the step loop until the node has drained."""
        gc_tuning.freeze_after_startup()
        token = self._kv_endpoint.token
        discovery = ConfigServerClient(config_server, token) if config_server else None
        links = MasterLinks(masters, discovery, token, info, node)
        self._health.is_ready = lambda: bool(links.serving) and not node.draining.is_set()
        signal.signal(signal.SIGTERM, lambda *_: node.inbox.post(node.draining.set))
        threading.Thread(target=self._limit_drain, args=(node.draining, stop_ranks), name="drain", daemon=True).start()
        links.start()
        node.run()
        logger.info("drained")

    @contextmanager
    def _ending(self, tell_others: Callable[[str], None]) -> Iterator[None]:
        try:
            yield
        except (SetupError, RankLost) as error:
            if isinstance(error, RankLost):
                time.sleep(_CAUSE_WAIT_S)  # the lost rank's own, better reason may still arrive on its link
            tell_others(str(error))
            self._launch.end(str(error))

    def _node(
        self, role: RoleName, role_hooks: RoleHooks, engine: Engine, group: RankGroup, inbox: StepLoopInbox
    ) -> NodeStepLoop:
        def create_sender(
            request: ReserveKvMessage, outgoing: OutgoingKv, to: KvDestination, notify: Notify
        ) -> KvSender:
            return KvSender(request, outgoing, to, notify, self._kv_endpoint, group.rank_senders(outgoing))

        vocabulary = grammar_vocabulary(self._checkpoint, self._checkpoint.load_tokenizer())
        peak_memory = PeakMemorySampler(os.getpid()).peak
        tiers = (self._open_tiers(engine, group), group) if self._settings.has_kv_tiers else None
        return NodeStepLoop(
            role, engine, inbox, role_hooks, create_sender, time.monotonic, group, vocabulary, peak_memory, tiers
        )

    def _open_tiers(self, engine: Engine, group: RankGroup) -> RankKvTiers:
        key, pool_pages = f"{engine.fingerprint} {engine.numerics}", engine.scheduler.blocks.pages.total
        group.broadcast(OpenTiersCommand(key, pool_pages))
        tiers = RankKvTiers(engine.pool, open_tiers(self._settings, key, self._hello.rank, engine.pool))
        tiers.commit_memory(pool_pages)
        group.barrier()  # or the first load would wait for the other ranks, and be given up as too slow
        return tiers

    def _info(self, role: RoleName, added_model: AddedModel | None, engine: Engine, group: RankGroup) -> NodeInfo:
        own, blocks, tp = self._hello, engine.scheduler.blocks, self._settings.tp
        hellos = (group.hellos.get(rank, own) for rank in range(len(engine.shards)))
        ranks = tuple(
            RankProcessInfo(hello.host, hello.pid, shard.device, shard.layers, shard.weight_bytes, hello.kv_address)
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
            sliding_window=blocks.window.window if blocks.window else None,
            implementation=engine.shards[0].implementation,
            core_group=engine.core_group,
            added_model=added_model,
            weights_version=self._settings.weights_version,
        )

    def _limit_drain(self, draining: threading.Event, stop_ranks: Callable[[], None]) -> NoReturn:
        draining.wait()
        logger.info("draining")
        time.sleep(self._settings.drain_timeout)
        logger.warning("leaving after --drain-timeout; the masters continue what is left on other nodes")
        stop_ranks()
        self._launch.end(None)


def _end_process(crash: threading.ExceptHookArgs) -> NoReturn:
    """Exits when any thread crashes, since the node would otherwise look alive and serve nothing."""
    logger.critical("a thread crashed", exc_info=crash.exc_value)
    os._exit(1)
