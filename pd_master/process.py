"""A master process, from its settings to its event loop."""

import gc
import logging
import random
import secrets
import socket

import prometheus_client
import uvicorn
import uvloop

from common.checkpoint import Checkpoint
from common.messages import MAX_MESSAGE_BYTES
from common.network import url_of
from common.settings import MasterSettings
from pd_master.api.app import create_app
from pd_master.chat.template import ChatTemplate
from pd_master.cluster import Cluster
from pd_master.dispatcher import Dispatcher
from pd_master.metrics import Metrics
from pd_master.race import race
from pd_master.registry import Registry
from pd_master.selectors import create_selector
from pd_master.service import Service
from pd_master.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 2
_KEEP_ALIVE_S = 75  # longer than clients and proxies keep an idle connection, so they never reuse a closing one


def run_master(checkpoint: Checkpoint, settings: MasterSettings, listener: socket.socket, expected_nodes: int) -> None:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    service = create_service(checkpoint, settings)
    config = uvicorn.Config(
        create_app(service, expected_nodes, settings.allowed_origins),
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # the nodes' heartbeats say more
    )
    gc.freeze()  # or each full collection would walk all that was imported, while every stream waits
    log.info("listening at %s; waiting for nodes", url_of(listener))
    uvloop.run(race(uvicorn.Server(config).serve([listener]), service.cluster.keep_time()))


def create_service(checkpoint: Checkpoint, settings: MasterSettings) -> Service:
    registry = Registry(checkpoint.config_digest, checkpoint.tokenizer_digest)
    dispatcher = Dispatcher(
        secrets.token_hex(4), settings, registry, create_selector(settings.selector, random.Random())
    )
    metrics = Metrics(dispatcher)
    cluster = Cluster(dispatcher, settings, metrics)
    pretrained = checkpoint.load_tokenizer()
    tokenizer, template = Tokenizer(checkpoint, pretrained), ChatTemplate(pretrained, settings.chat_template)
    return Service(settings.served_model_name or checkpoint.name, tokenizer, template, cluster, metrics)
