"""The node's process. When its engine dies it leaves the cluster, gets another, and joins as a new node."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from dataclasses import dataclass, field
from typing import NoReturn

import uvloop
import xxhash

from baton_common.checkpoint import Checkpoint
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import raise_open_files_limit
from baton_common.net.race import race
from baton_common.protocol.messages import NO_ADDRESS, AddedModel, ModelFingerprint, NodeInfo
from baton_common.settings import ExternalEngineSettings, NodeSettings, SecuritySettings
from baton_common.system import gc_tuning
from baton_common.system.disk_cache import file_digest
from external_node.engine import ExternalEngine, ExternalEngineFactory
from external_node.engine_client import ExternalEngineLost
from external_node.node import ExternalNode
from node_runtime.health_server import HealthServer
from node_runtime.link.master_links import MasterLinks

logger = logging.getLogger(__name__)

_RESTART_DELAY_S = 0.5
_DRAIN_POLL_S = 0.1
_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt"


@dataclass
class ExternalNodeProcess:
    checkpoint: Checkpoint
    settings: NodeSettings
    backend: ExternalEngineSettings
    security: SecuritySettings
    masters: list[HttpEndpoint]
    config_server: HttpEndpoint | None
    probes: HealthServer
    added_model: AddedModel | None
    _draining: asyncio.Event = field(default_factory=asyncio.Event)
    _links: MasterLinks | None = None

    def run(self) -> None:
        raise_open_files_limit()  # each request has a connection to the engine
        factory = ExternalEngineFactory(self.checkpoint, self.settings, self.backend, self.security.tls_ca)
        fingerprint = self._fingerprint()
        self.probes.is_ready = lambda: self._is_serving and not self._draining.is_set()
        gc_tuning.freeze_after_startup()

        async def main() -> None:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._draining.set)
            await race(self._keep_serving(factory, fingerprint), self._drain())

        uvloop.run(main())

    @property
    def _is_serving(self) -> bool:
        return bool(self._links and self._links.serving)

    async def _keep_serving(self, factory: ExternalEngineFactory, fingerprint: ModelFingerprint) -> NoReturn:
        """Replaces each engine that is lost. If an engine cannot start, its `SetupError` ends the node."""
        while True:
            async with factory.open() as engine:
                try:
                    await self._serve(engine, fingerprint)
                except ExternalEngineLost as error:
                    then = "restarting it" if engine.process else "waiting for it to come back"
                    logger.error("%s is lost (%s); %s", self.backend.backend, error, then)
            if engine.process and (line := engine.process.first_error()):
                logger.error("%s had reported: %s", self.backend.backend, line)
            await asyncio.sleep(_RESTART_DELAY_S)

    async def _serve(self, engine: ExternalEngine, fingerprint: ModelFingerprint) -> None:
        node = ExternalNode(engine, self.settings, self.checkpoint.vocab_size, self._draining)
        info, token = self._info(node, engine, fingerprint), ClusterToken(self.security.cluster_token)
        version, capacity = f"{fingerprint.backend} {engine.capabilities.version}", f"{engine.capabilities.kv_tokens:,}"
        logger.info("%s is ready on %s, with KV for %s tokens", info.id, version, capacity)
        config_server = ConfigServerClient(self.config_server, token) if self.config_server else None
        self._links = links = MasterLinks(self.masters, config_server, token, info, node)

        async def keep_linked() -> None:
            await links.run()
            await asyncio.Future()  # the links have drained, and `_drain` ends the process

        await race(node.run(), engine.watch(), keep_linked())

    async def _drain(self) -> None:
        await self._draining.wait()
        logger.info("draining")
        try:
            async with asyncio.timeout(self.settings.drain_timeout):
                while self._is_serving:  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_POLL_S)
            logger.info("drained")
        except TimeoutError:
            logger.warning("leaving after --drain-timeout; the masters continue what is left on other nodes")

    def _info(self, node: ExternalNode, engine: ExternalEngine, fingerprint: ModelFingerprint) -> NodeInfo:
        node_id = f"unified-{secrets.token_hex(4)}"
        return NodeInfo(
            id=node_id,
            role="unified",
            host=socket.gethostname(),
            pid=os.getpid(),
            fingerprint=fingerprint,
            numerics=f"{fingerprint.backend}/{node_id}",  # a class of its own: these engines are not bit-exact
            page_size=self.settings.page_size,
            max_tokens=engine.capabilities.max_tokens,
            max_sequences=node.max_sequences,
            pipeline=(),
            kv_address=NO_ADDRESS,
            caching=not self.settings.no_prefix_cache,
            capabilities=engine.capabilities.capabilities,
            backend_version=engine.capabilities.version,
            start_s=engine.start_s,
            added_model=self.added_model,
            weights_version=self.settings.weights_version,
        )

    def _fingerprint(self) -> ModelFingerprint:
        checkpoint, cache_folder = self.checkpoint, self.checkpoint.settings.cache_folder
        if not (weights := checkpoint.commit):  # the engine downloads a hub model, so its files are not hashed
            own = (file for file in sorted(checkpoint.folder.iterdir()) if file.suffix in _WEIGHT_SUFFIXES)
            files = [checkpoint.gguf_file] if checkpoint.gguf_file else own
            weights = xxhash.xxh3_128_hexdigest("".join(file_digest(file, cache_folder) for file in files).encode())
        digests = checkpoint.config_digest, checkpoint.tokenizer_digest
        return ModelFingerprint(*digests, weights, self.settings.dtype, self.backend.backend)
