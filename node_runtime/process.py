"""A node process, from its settings to its step loop."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import NoReturn

from common import garbage
from common.checkpoint import Checkpoint
from common.cluster_token import ClusterToken
from common.discovery import ConfigServer
from common.endpoint import Endpoint
from common.grammars import grammar_vocabulary
from common.messages import Address, NodeInfo, RoleName
from common.network import is_loopback, kv_addresses, listen
from common.settings import ModelSettings, NodeSettings, SecuritySettings
from kv_transfer.receiver import Receiver
from kv_transfer.sender import Sender
from model_engine.engine import load_engine
from node_runtime.duty import Duty
from node_runtime.inbox import Inbox
from node_runtime.masters import Masters
from node_runtime.node import Node
from node_runtime.outbox import Outbox
from node_runtime.probes import Probes
from node_runtime.role import Role
from node_runtime.workplace import Workplace

log = logging.getLogger(__name__)


def run_node(
    role_name: RoleName,
    duties: Iterable[type[Duty]],
    masters: list[Endpoint],
    config_server: Endpoint | None,
    model: ModelSettings,
    settings: NodeSettings,
    security: SecuritySettings,
    probes: Probes,
) -> NoReturn:
    threading.excepthook = _end_process
    advertised, local = kv_addresses(settings)
    listener = listen(local, "--advertise or --kv-listen", security)
    kv_address = Address(advertised.host, advertised.port or listener.getsockname()[1])
    peers = filter(None, [*masters, config_server])
    if is_loopback(kv_address.host) and not all(is_loopback(peer.address.host) for peer in peers):
        log.warning("nodes on other hosts cannot send KV to %s; give this node --advertise", kv_address)

    log.info("loading %s", model.model)
    checkpoint, token = Checkpoint(model), ClusterToken(security.cluster_token)
    engine = load_engine(checkpoint, settings)
    create_sender = partial(Sender, transport=settings.kv_transport, token=token)
    workplace = Workplace(engine, Inbox(), Outbox(), create_sender, time.monotonic)
    role = Role(role_name, workplace, duties)
    node = Node(role, grammar_vocabulary(checkpoint, checkpoint.load_tokenizer()))
    info = NodeInfo(
        id=f"{role.name}-{secrets.token_hex(4)}",
        role=role.name,
        host=socket.gethostname(),
        pid=os.getpid(),
        fingerprint=engine.fingerprint,
        numerics=engine.numerics,
        page_size=settings.page_size,
        max_tokens=engine.max_tokens,
        max_sequences=engine.scheduler.space.slots.total,
        pipeline=((engine.device,),),
        kv_address=kv_address,
        chunk_tokens=engine.scheduler.pace.max_chunk_tokens,
        caching=engine.scheduler.space.caching,
        slotted=engine.scheduler.space.slotted,
    )
    capacity = f"{engine.scheduler.space.capacity_tokens:,}"
    log.info("%s is ready on %s, with KV for %s tokens", info.id, engine.device, capacity)
    garbage.settle()
    probes.is_ready = lambda: bool(node.outbox.masters) and not node.draining.is_set()

    signal.signal(signal.SIGTERM, lambda *_: node.inbox.post(node.draining.set))
    threading.Thread(target=_limit_drain, args=(node, settings.drain_timeout), name="drain", daemon=True).start()
    Receiver(listener, kv_address, workplace.leases, node.inbox, transport=settings.kv_transport, token=token).start()
    Masters(masters, ConfigServer(config_server, token) if config_server else None, token, info, node).start()
    node.run()
    log.info("drained")
    os._exit(0)  # without waiting for a thread that still dials or compiles


def _limit_drain(node: Node, timeout_s: float) -> NoReturn:
    node.draining.wait()
    log.info("draining")
    time.sleep(timeout_s)
    log.warning("leaving after --drain-timeout; the masters continue what is left on other nodes")
    os._exit(0)


def _end_process(crash: threading.ExceptHookArgs) -> NoReturn:
    """A node that has lost a thread would look alive and serve nothing."""
    log.critical("a thread crashed", exc_info=crash.exc_value)
    os._exit(1)
