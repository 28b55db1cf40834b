"""Starts an external engine or attaches to a running one, waits until it is ready, and watches its health."""

import asyncio
import logging
import secrets
import shlex
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import NoReturn

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.grammars import grammar_vocabulary
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.race import race
from baton_common.protocol.messages import Address, PeakMemory
from baton_common.settings import ExternalEngineSettings, NodeSettings
from baton_common.system.peak_memory import PeakMemorySampler
from external_node.adapters import ADAPTERS
from external_node.adapters.interface import ExternalEngineAdapter, ExternalEngineInfo, ExternalLaunchConfig
from external_node.engine_client import (
    MALFORMED_REPLY_ERRORS,
    ExternalEngineClient,
    ExternalEngineError,
    ExternalEngineLost,
)
from external_node.engine_process import ExternalEngineProcess
from external_node.selection import engine_program

logger = logging.getLogger(__name__)

_READY_POLL_S, _REMINDER_S = 0.1, 60.0
_PROBE_INTERVAL_S, _MAX_SILENCE_S = 1.0, 3.0
_PLAIN_TEXT = "The quick brown fox jumps over the lazy dog"
_TRICKY_TEXT = "It's 12345 +  x_y(3.14);\n\n\tCafé, camelCase 你好 I'LL"


@dataclass(frozen=True)
class ExternalEngine:
    adapter: ExternalEngineAdapter
    capabilities: ExternalEngineInfo
    process: ExternalEngineProcess | None  # None for an engine at --backend-url
    start_s: float
    peak_memory: Callable[[], PeakMemory]

    @property
    def is_silent(self) -> bool:
        return monotonic() - self.adapter.client.last_heard_at > _MAX_SILENCE_S

    async def check_health(self) -> None:
        try:
            await self.adapter.client.text(self.adapter.health_path)
        except ExternalEngineError as error:
            raise ExternalEngineLost(f"its health check failed: {error}") from error

    async def watch(self) -> None:
        """Raises `ExternalEngineLost` once the engine exits or fails a health check."""
        await race(self._probe(), *([self._watch_exit(self.process)] if self.process else []))

    async def _watch_exit(self, process: ExternalEngineProcess) -> NoReturn:
        raise ExternalEngineLost(f"it {await process.wait()}")

    async def _probe(self) -> NoReturn:
        """Checks on an idle engine, so that only a frozen one is ever silent for long."""
        while True:
            await asyncio.sleep(_PROBE_INTERVAL_S)
            if monotonic() - self.adapter.client.last_heard_at >= _PROBE_INTERVAL_S:
                await self.check_health()


class ExternalEngineFactory:
    """Gives a node its engine, and a new one whenever the last was lost."""

    def __init__(
        self, checkpoint: Checkpoint, node: NodeSettings, backend: ExternalEngineSettings, tls_ca: Path | None
    ) -> None:
        self.adapter_class = ADAPTERS[backend.backend]
        self._checkpoint, self._node, self._backend = checkpoint, node, backend
        url = backend.backend_url
        self._endpoint = None if url is None else HttpEndpoint.parse(url, "--backend-url", tls_ca)
        self._tokenizer = checkpoint.load_tokenizer()
        self._vocabulary = grammar_vocabulary(checkpoint, self._tokenizer)
        self._is_first_engine = True

    @asynccontextmanager
    async def open(self) -> AsyncIterator[ExternalEngine]:
        started_at = monotonic()
        async with AsyncExitStack() as stack:
            launch, process, endpoint, api_key = None, None, self._endpoint, self._backend.backend_api_key
            context_tokens, until_ready = self._checkpoint.max_model_len, stack.enter_context(ExitStack())
            if endpoint is None:
                folder = until_ready.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))
                launch = self._launch_config(Path(folder))
                process = stack.enter_context(self._start(launch))
                endpoint, api_key = HttpEndpoint(Address("127.0.0.1", launch.port)), launch.api_key
                context_tokens = launch.context_tokens
            client = await stack.enter_async_context(ExternalEngineClient(endpoint, api_key))
            adapter = self.adapter_class(client, self._vocabulary)
            failure = [self._fail_on_exit(process)] if process else []
            found = await race(self._wait_until_ready(adapter, launch), self._log_waiting(), *failure)
            until_ready.close()
            self._is_first_engine = False
            capabilities = found.capabilities if self._vocabulary else found.capabilities - {"grammars"}
            usable = replace(found, capabilities=capabilities, max_tokens=min(found.max_tokens, context_tokens))
            if process is None:
                yield ExternalEngine(adapter, usable, None, 0.0, PeakMemory)
            else:
                process.clear_output()  # errors that it printed while starting will not explain a later crash
                yield ExternalEngine(
                    adapter, usable, process, monotonic() - started_at, PeakMemorySampler(process.pid).peak
                )

    def _launch_config(self, folder: Path) -> ExternalLaunchConfig:
        program, api_key = engine_program(self._backend), secrets.token_hex(32)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # The key keeps out other users and web pages, and shows if a stranger has taken the port meanwhile.
        return ExternalLaunchConfig(program, self._checkpoint, self._node, self._backend, port, api_key, folder)

    def _start(self, launch: ExternalLaunchConfig) -> ExternalEngineProcess:
        command, user_args = self.adapter_class.command(launch), self._backend.backend_args or ()
        logger.info("starting %s%s", shlex.join(command.argv), " and your arguments" if user_args else "")
        return ExternalEngineProcess([*command.argv, *user_args], command.environment, launch.api_key)

    async def _fail_on_exit(self, process: ExternalEngineProcess) -> NoReturn:
        how = await process.wait()
        reason = (process.first_error() or process.last_line).rstrip(".")
        raise SetupError(f"{self.adapter_class.program} {how}: {reason}. --log-level debug shows all its output.")

    async def _log_waiting(self) -> NoReturn:
        """A start has no timeout, since a large model may take any time to download and to load."""
        while True:
            await asyncio.sleep(_REMINDER_S)
            logger.warning("still waiting for %s to be ready", self.adapter_class.backend)

    async def _wait_until_ready(
        self, adapter: ExternalEngineAdapter, launch: ExternalLaunchConfig | None
    ) -> ExternalEngineInfo:
        where = f"{self.adapter_class.backend} at {adapter.client.endpoint}"
        while True:
            try:
                await adapter.client.text("/health")
                capabilities = await adapter.capabilities(launch)
                await self._compare_tokenizers(adapter)
                return capabilities
            except ExternalEngineLost as error:
                if self._endpoint and self._is_first_engine:
                    raise SetupError(f"Cannot reach {where}: {error}.") from error
            except ExternalEngineError as error:
                if error.status != 503:  # 503 means that it is still loading
                    advice = "; give its key with --backend-api-key" if error.status == 401 and self._endpoint else ""
                    raise SetupError(f"Cannot use {where}: {error}{advice}.") from error
            except MALFORMED_REPLY_ERRORS as error:
                raise SetupError(f"Cannot use {where}: its replies match no version that Baton knows.") from error
            await asyncio.sleep(_READY_POLL_S)

    async def _compare_tokenizers(self, adapter: ExternalEngineAdapter) -> None:
        """Baton and the engine exchange only token ids, so nothing else would reveal that their vocabularies differ."""
        ours, name = self._tokenizer.backend_tokenizer, self._checkpoint.name
        if ours.decode(await adapter.tokenize(_PLAIN_TEXT)).strip().lower() != _PLAIN_TEXT.lower():
            raise SetupError(f"The engine's vocabulary is not that of {name}; give Baton the MODEL that it runs.")
        if ours.encode(_TRICKY_TEXT, add_special_tokens=False).ids != await adapter.tokenize(_TRICKY_TEXT):
            logger.warning("the engine splits some texts unlike Baton; --tokenizer can name the model's original one")
