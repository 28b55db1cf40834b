"""One life of an engine: started or attached, found ready, and checked against Baton's view of the model."""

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
from typing import Any, NoReturn

from llguidance import LLTokenizer

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.grammars import grammar_vocabulary
from baton_common.net.endpoint import Endpoint
from baton_common.net.race import race
from baton_common.protocol.messages import Address, PeakMemory
from baton_common.settings import BackendSettings, NodeSettings
from baton_common.system.peak_memory import MemoryWatch
from external_node.adapters import ADAPTERS
from external_node.adapters.interface import EngineAdapter, EngineCapabilities
from external_node.adapters.launch import LaunchConfig
from external_node.engine_client import MISREADINGS, EngineClient, EngineError, EngineLost
from external_node.engine_process import EngineProcess
from external_node.selection import program_of

log = logging.getLogger(__name__)

_READY_POLL_S, _REMINDER_S = 0.1, 60.0
_PROBE_S, _SILENCE_S = 1.0, 3.0
_PLAIN_TEXT = "The quick brown fox jumps over the lazy dog"
_TRICKY_TEXT = "It's 12345 +  x_y(3.14);\n\n\tCafé, camelCase 你好 I'LL"


@dataclass(frozen=True)
class ExternalEngine:
    adapter: EngineAdapter
    traits: EngineCapabilities
    program: EngineProcess | None
    start_s: float
    peak_memory: Callable[[], PeakMemory]

    @property
    def is_silent(self) -> bool:
        return monotonic() - self.adapter.connection.heard_at > _SILENCE_S

    async def check_health(self) -> None:
        try:
            await self.adapter.connection.text(self.adapter.health_path)
        except EngineError as error:
            raise EngineLost(f"it is unwell: {error}") from error

    async def watch(self) -> None:
        """Raises once it is lost."""
        await race(self._probe(), *([self._outlive(self.program)] if self.program else []))

    async def _outlive(self, program: EngineProcess) -> NoReturn:
        raise EngineLost(f"it {await program.ended()}")

    async def _probe(self) -> NoReturn:
        """So that one that is alive is never silent for long."""
        while True:
            await asyncio.sleep(_PROBE_S)
            if monotonic() - self.adapter.connection.heard_at >= _PROBE_S:
                await self.check_health()


class EngineFactory:
    """It gives a node one engine after another."""

    def __init__(
        self, checkpoint: Checkpoint, node: NodeSettings, backend: BackendSettings, tls_ca: Path | None
    ) -> None:
        self.kind = ADAPTERS[backend.backend]
        self._checkpoint, self._node, self._backend = checkpoint, node, backend
        self._endpoint = (
            None if backend.backend_url is None else Endpoint.parse(backend.backend_url, "--backend-url", tls_ca)
        )
        self._tokenizer: Any = checkpoint.load_tokenizer()
        self._vocabulary: LLTokenizer | None = grammar_vocabulary(checkpoint, self._tokenizer)
        self._is_first = True

    @asynccontextmanager
    async def engine(self) -> AsyncIterator[ExternalEngine]:
        began_at = monotonic()
        async with AsyncExitStack() as stack:
            launch, program, endpoint, api_key = None, None, self._endpoint, self._backend.backend_api_key
            context_tokens, start = self._checkpoint.max_model_len, stack.enter_context(ExitStack())
            if endpoint is None:
                launch = self._launch(Path(start.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))))
                program = stack.enter_context(self._start(launch))
                endpoint, api_key = Endpoint(Address("127.0.0.1", launch.port)), launch.api_key
                context_tokens = launch.context_tokens
            adapter = self.kind(await stack.enter_async_context(EngineClient(endpoint, api_key)), self._vocabulary)
            failure = [self._failure_of(program)] if program else []
            traits = await race(self._meet(adapter, launch), self._tell_of_the_wait(), *failure)
            start.close()
            self._is_first = False
            abilities = traits.abilities if self._vocabulary else traits.abilities - {"grammars"}
            traits = replace(traits, abilities=abilities, max_tokens=min(traits.max_tokens, context_tokens))
            if program is None:
                yield ExternalEngine(adapter, traits, None, 0.0, PeakMemory)
            else:
                program.forget_output()  # whatever it complained of did not stop it
                yield ExternalEngine(adapter, traits, program, monotonic() - began_at, MemoryWatch(program.pid).peak)

    def _launch(self, folder: Path) -> LaunchConfig:
        program = program_of(self._backend)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # The key keeps out other users and web pages, and shows if a stranger has taken the port meanwhile.
        return LaunchConfig(program, self._checkpoint, self._node, self._backend, port, secrets.token_hex(32), folder)

    def _start(self, launch: LaunchConfig) -> EngineProcess:
        command = self.kind.command(launch)
        log.info(
            "starting %s%s", shlex.join(command.words), " and your arguments" if self._backend.backend_args else ""
        )
        return EngineProcess([*command.words, *(self._backend.backend_args or ())], command.environment, launch.api_key)

    async def _failure_of(self, program: EngineProcess) -> NoReturn:
        how = await program.ended()
        reason = (program.complaint() or program.last_line).rstrip(".")
        raise SetupError(f"{self.kind.program} {how}: {reason}. --log-level debug shows all its output.")

    async def _tell_of_the_wait(self) -> NoReturn:
        """There is no limit, since a large model may take any time to arrive and to load."""
        while True:
            await asyncio.sleep(_REMINDER_S)
            log.warning("still waiting for %s to be ready", self.kind.backend)

    async def _meet(self, adapter: EngineAdapter, launch: LaunchConfig | None) -> EngineCapabilities:
        where = f"{self.kind.backend} at {adapter.connection.endpoint}"
        while True:
            try:
                await adapter.connection.text("/health")
                traits = await adapter.traits(launch)
                await self._compare_tokenizers(adapter)
                return traits
            except EngineLost as error:
                if self._endpoint and self._is_first:
                    raise SetupError(f"Cannot reach {where}: {error}.") from error
            except EngineError as error:
                if error.status != 503:  # it is loading
                    advice = "; give its key with --backend-api-key" if error.status == 401 and self._endpoint else ""
                    raise SetupError(f"Cannot use {where}: {error}{advice}.") from error
            except MISREADINGS as error:
                raise SetupError(f"Cannot use {where}: it answers unlike the versions that Baton knows.") from error
            await asyncio.sleep(_READY_POLL_S)

    async def _compare_tokenizers(self, adapter: EngineAdapter) -> None:
        """Only ids pass between the two, so nothing else would show that they mean different things by them."""
        ours, name = self._tokenizer.backend_tokenizer, self._checkpoint.name
        if ours.decode(await adapter.tokenize(_PLAIN_TEXT)).strip().lower() != _PLAIN_TEXT.lower():
            raise SetupError(f"The engine's vocabulary is not that of {name}; give Baton the MODEL that it runs.")
        if ours.encode(_TRICKY_TEXT, add_special_tokens=False).ids != await adapter.tokenize(_TRICKY_TEXT):
            log.warning("the engine splits some texts unlike Baton; --tokenizer can name the model's original one")
