"""A node process, from its settings to its step loop."""

import gc
import logging
import os
import secrets
import socket
import threading
from typing import NoReturn
from urllib.parse import urlsplit

from common.checkpoint import Checkpoint
from common.grammars import grammar_vocabulary
from common.messages import NodeInfo
from common.settings import ModelSettings, NodeSettings
from model_engine.engine import load_engine
from node_runtime.inbox import Inbox
from node_runtime.master_link import MasterLink, registration_url
from node_runtime.node import Node
from node_runtime.outbox import Outbox
from node_runtime.role import Role, Workplace

log = logging.getLogger(__name__)


def run_node(role_type: type[Role], master_url: str, model: ModelSettings, settings: NodeSettings) -> NoReturn:
    threading.excepthook = _end_process
    url = registration_url(master_url)
    log.info("loading %s", model.model)
    checkpoint = Checkpoint(model)
    engine = load_engine(checkpoint, settings)
    vocabulary = grammar_vocabulary(checkpoint, checkpoint.load_tokenizer())
    role = role_type(Workplace(engine, settings, Inbox(), Outbox()))
    info = NodeInfo(
        id=f"{role.name}-{secrets.token_hex(4)}",
        role=role.name,
        host=socket.gethostname(),
        pid=os.getpid(),
        fingerprint=engine.fingerprint,
        numerics=engine.numerics,
        page_size=settings.page_size,
        max_tokens=engine.max_tokens,
        max_sequences=settings.max_num_seqs,
        pipeline=((settings.device,),),
        kv_address=role.kv_address,
    )
    if role.kv_address and _is_loopback(role.kv_address.host) and not _is_loopback(urlsplit(url).hostname):
        log.warning("prefill nodes on other hosts cannot reach %s; give this node --advertise", role.kv_address)
    log.info("%s is ready, with KV for %s tokens", info.id, f"{engine.scheduler.space.capacity_tokens:,}")
    node = Node(role, vocabulary)
    gc.collect()  # the tokenizer, which only the grammars' vocabulary needed
    gc.freeze()  # or each full collection would walk all that was imported, while every stream waits
    MasterLink(url, info, node).start()
    node.run()


def _is_loopback(host: str | None) -> bool:
    return host in ("localhost", "::1") or str(host).startswith("127.")


def _end_process(crash: threading.ExceptHookArgs) -> NoReturn:
    """A node that has lost a thread would look alive and serve nothing."""
    log.critical("a thread crashed", exc_info=crash.exc_value)
    os._exit(1)
