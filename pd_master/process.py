"""Builds a master from its settings, and runs its event loop."""

import asyncio
import logging
import random
import secrets
import signal
import socket
from dataclasses import replace
from functools import partial

import prometheus_client
import uvloop

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.adapters import adapter_paths
from baton_common.errors import SetupError
from baton_common.extras import import_extra
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import is_loopback
from baton_common.net.race import race
from baton_common.protocol.messages import AddedModel, Address, MasterHello
from baton_common.protocol.scaling import ListedNode
from baton_common.settings import MasterSettings, TlsSettings
from baton_common.system import gc_tuning
from pd_master.api.api_keys import ApiKeys
from pd_master.api.app import create_app
from pd_master.api.fields.sampling import sampling_defaults
from pd_master.api.handler import Serving
from pd_master.api.handover import Handover
from pd_master.api.response_store import ResponseStore
from pd_master.api.routes.cluster import control_routes, status_routes
from pd_master.api.routes.generation import generation_routes
from pd_master.api.routes.models import model_routes
from pd_master.api.routes.node_link import node_routes, registration_ack
from pd_master.api.routes.pooling import pooling_routes
from pd_master.api.routes.responses import responses_routes
from pd_master.api.routes.tokenize import tokenize_routes
from pd_master.api.server import WebServer, stop_signals
from pd_master.cluster.launcher_link import LauncherLink
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import shutting_down
from pd_master.observability.cluster_gauges import ClusterGauges
from pd_master.observability.metrics import Metrics
from pd_master.observability.monitor import RequestStatsRecorder
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.selectors import create_selector
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.held_streams import StreamFinder
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.models import ServedModel, ServedModels
from pd_master.serving.pooling import PoolingService
from pd_master.serving.service import GenerationService, InFlightRequests
from pd_master.text.pooling_tokenizer import PoolingTokenizer

logger = logging.getLogger(__name__)


def run_master(
    checkpoint: Checkpoint,
    settings: MasterSettings,
    tls: TlsSettings,
    token: ClusterToken,
    listener: socket.socket,
    config_server: HttpEndpoint | None,
    expected_nodes: int,
    launcher_line: socket.socket | None = None,
    handover: Handover | None = None,
) -> signal.Signals:
    """Serves until a signal stops the master, and returns that signal."""
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    secure = tls.tls_cert is not None
    announced = bound = HttpEndpoint(Address(*listener.getsockname()[:2]), secure)
    if settings.announce_url is not None:
        announced = HttpEndpoint.parse(settings.announce_url, "--announce-url")
    if settings.needs_key and not token:
        logger.warning("--api-key does not keep anyone from joining as a node; give --cluster-token too")
    keys, in_flight = ApiKeys(settings.api_key or [], settings.api_key_file), InFlightRequests()
    store = ResponseStore(settings.response_store, settings.response_store_mb << 20)

    hello, ack = MasterHello(secrets.token_hex(4)), registration_ack(settings.node_timeout)
    spans = None
    if settings.otlp_traces_endpoint:
        module = import_extra("pd_master.observability.spans", "otel", "--otlp-traces-endpoint")
        spans = module.RequestSpanExporter(settings.otlp_traces_endpoint)
    monitor = RequestStatsRecorder(Metrics(settings.limits), settings.limits, spans)
    models = ServedModels(partial(_load_model, checkpoint, settings, hello.master, monitor))
    monitor.metrics.registry.register(ClusterGauges(models))
    serving = Serving(models, monitor, in_flight, StreamFinder(models), handover)
    launcher = LauncherLink(launcher_line, partial(_listed_nodes, models)) if launcher_line else None
    routers = [
        generation_routes(serving, settings),
        responses_routes(serving, store, settings),
        pooling_routes(serving),
        model_routes(models),
        tokenize_routes(models),
        status_routes(serving, expected_nodes),
        control_routes(serving, launcher, token, settings.shutdown_timeout),
        node_routes(models, serving.finder, token, hello, ack),
    ]
    app = create_app(routers, settings, keys, token, on_loopback=is_loopback(bound.address.host))
    server = WebServer(app, tls)

    async def serve() -> signal.Signals:
        tasks = [ConfigServerClient(config_server, token).announce(announced)] if config_server else []
        tasks += [launcher.run()] if launcher else []
        async with server.running(listener):
            if handover:
                handover.receive(partial(server.inherit, models.started))
            stopped = _until_stopped(in_flight, models, settings.shutdown_timeout)
            return await race(stopped, models.run_ticks(ack.heartbeat_s), *tasks)

    gc_tuning.freeze_after_startup()
    logger.info("listening at %s; waiting for nodes", bound)
    stopped_by = uvloop.run(serve())
    if spans:
        spans.close()
    return stopped_by


def _listed_nodes(models: ServedModels) -> tuple[ListedNode, ...]:
    return tuple(
        ListedNode(node.id, node.role, node.info.host, node.info.pid, node.load.draining, model.cluster.is_needed(node))
        for model, node in models.nodes()
    )


def _load_model(
    checkpoint: Checkpoint,
    settings: MasterSettings,
    boot_id: str,
    monitor: RequestStatsRecorder,
    added: AddedModel | None,
) -> ServedModel:
    """Whether an added model's own code may run here is decided by the master's flag, and never by a node."""
    if added is not None:
        model = replace(checkpoint.settings, max_model_len=added.max_model_len, lora_modules=list(added.lora_modules))
        checkpoint = Checkpoint(replace(model, model=added.model, revision=added.revision, tokenizer=added.tokenizer))
        settings = replace(settings, served_model_name=[added.name], chat_template=None)
    adapters = tuple(adapter_paths(checkpoint.settings))
    if (config := checkpoint.pooling) and settings.chat_template is not None:
        raise SetupError(f"{checkpoint.name} is an embedding or reranking model, which does not take --chat-template.")
    registry = NodeRegistry(checkpoint.config_digest, checkpoint.tokenizer_digest, adapters, transfers_kv=not config)
    dispatcher = Dispatcher(boot_id, settings, registry, create_selector(settings.selector, random.Random()))
    cluster = AsyncDispatcher(dispatcher, monitor.metrics)
    processor = InputProcessor(checkpoint, settings, registry, sampling_defaults(checkpoint.generation_config))
    service = GenerationService(processor, cluster, monitor, settings.allowed_backend_options)
    if config is None:
        return ServedModel(added, processor, service, cluster)
    tokenizer, hidden_size = (
        PoolingTokenizer(processor.tokenizer, config),
        checkpoint.config.get_text_config().hidden_size,
    )
    return ServedModel(added, processor, service, cluster, PoolingService(config, hidden_size, tokenizer, cluster))


async def _until_stopped(in_flight: InFlightRequests, models: ServedModels, timeout_s: float) -> signal.Signals:
    """SIGTERM gives running requests time to finish. SIGINT does not, and nor does a second signal."""
    signals = stop_signals()
    first = await signals.get()
    if first is signal.SIGTERM and in_flight.count:
        logger.info("shutting down once %d running requests have finished", in_flight.count)
    await race(in_flight.close(), signals.get(), asyncio.sleep(timeout_s if first is signal.SIGTERM else 0))
    models.fail_all(shutting_down())
    return first
