"""A master process, from its settings to its event loop."""

import asyncio
import logging
import random
import secrets
import signal
import socket

import prometheus_client
import uvloop

from baton_common.checkpoint import Checkpoint
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import Endpoint
from baton_common.net.listeners import is_loopback
from baton_common.net.race import race
from baton_common.protocol.messages import Address
from baton_common.settings import MasterSettings, TlsSettings
from baton_common.system import gc_tuning
from pd_master.api.app import create_app
from pd_master.api.fields.sampling import sampling_defaults
from pd_master.api.server import WebServer, stop_signals
from pd_master.chat.template import ChatTemplate
from pd_master.cluster.launcher_link import LauncherLink
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import shutting_down
from pd_master.media.loader import MediaLoader
from pd_master.observability.metrics import Metrics
from pd_master.observability.monitor import RequestMonitor
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.router import create_selector
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.capabilities import BackendOptions
from pd_master.serving.service import GenerationService
from pd_master.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def run_master(
    checkpoint: Checkpoint,
    settings: MasterSettings,
    tls: TlsSettings,
    token: ClusterToken,
    listener: socket.socket,
    config_server: Endpoint | None,
    expected_nodes: int,
    launcher_line: socket.socket | None = None,
) -> signal.Signals:
    """Returns the signal that ended it."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    secure = tls.tls_cert is not None
    announced = bound = Endpoint(Address(*listener.getsockname()[:2]), secure)
    if settings.announce_url is not None:
        announced = Endpoint.parse(settings.announce_url, "--announce-url")
    if settings.api_key and not token:
        log.warning("--api-key does not keep anyone from joining as a node; give --cluster-token too")
    service = create_service(checkpoint, settings)
    launcher = LauncherLink(launcher_line, service.cluster.registry) if launcher_line else None
    app = create_app(service, settings, token, expected_nodes, launcher, on_loopback=is_loopback(bound.address.host))
    server = WebServer(app, tls)

    async def serve() -> signal.Signals:
        duties = [ConfigServerClient(config_server, token).announce(announced)] if config_server else []
        duties += [launcher.converse()] if launcher else []
        async with server.running(listener):
            return await race(_until_stopped(service, settings.shutdown_timeout), service.cluster.keep_time(), *duties)

    gc_tuning.settle()
    log.info("listening at %s; waiting for nodes", bound)
    return uvloop.run(serve())


async def _until_stopped(service: GenerationService, timeout_s: float) -> signal.Signals:
    """SIGTERM gives running requests time to finish. SIGINT does not, and nor does a second signal."""
    signals = stop_signals()
    first = await signals.get()
    if first is signal.SIGTERM and service.door.inside:
        log.info("shutting down once %d running requests have finished", service.door.inside)
    await race(service.door.close(), signals.get(), asyncio.sleep(timeout_s if first is signal.SIGTERM else 0))
    service.cluster.fail_all(shutting_down())
    return first


def create_service(checkpoint: Checkpoint, settings: MasterSettings) -> GenerationService:
    registry = NodeRegistry(checkpoint.config_digest, checkpoint.tokenizer_digest)
    dispatcher = Dispatcher(
        secrets.token_hex(4), settings, registry, create_selector(settings.selector, random.Random())
    )
    metrics = Metrics(dispatcher, settings.limits)
    cluster = AsyncDispatcher(dispatcher, settings, metrics)
    pretrained = checkpoint.load_tokenizer()
    tokenizer, template = Tokenizer(checkpoint, pretrained), ChatTemplate(pretrained, settings.chat_template)
    names = settings.served_model_name or [checkpoint.name]
    monitor, options = RequestMonitor(metrics, settings.limits), BackendOptions(settings.allowed_backend_options)
    defaults = sampling_defaults(checkpoint.generation_config)
    return GenerationService(
        names, tokenizer, template, MediaLoader(checkpoint, settings), cluster, monitor, options, defaults
    )
