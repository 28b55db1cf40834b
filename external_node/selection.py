"""Finds the engine for `--backend auto`: one that is installed and fits the model, or the one at a URL.

Also refuses flags that the chosen engine could not honour, before anything is started.
"""

import asyncio
import re
from dataclasses import asdict
from pathlib import Path

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.net.endpoint import HttpEndpoint
from baton_common.settings import EngineKind, ExternalEngineSettings, NodeSettings
from baton_common.system import nvidia
from external_node.adapters import ADAPTERS
from external_node.engine_client import (
    MALFORMED_REPLY_ERRORS,
    ExternalEngineClient,
    ExternalEngineError,
    ExternalEngineLost,
)
from external_node.engine_process import find_program

_ANSWER_TIMEOUT_S = 30.0
# Ignoring one of these would mislead the user, so each is refused unless the adapter's `settings` lists it.
_ENGINE_SETTINGS = (
    "tp",
    "pp",
    "dtype",
    "kv_tokens",
    "kernels",
    "cpu_isa",
    "quantization",
    "speculative_model",
    "n_gpu_layers",
    "kv_cache_dtype",
)
_RESERVED_ARGUMENTS = {"--host", "--port", "--api-key"}


def installed_backend(checkpoint: Checkpoint, backend: ExternalEngineSettings, reason: str) -> tuple[EngineKind, str]:
    """Returns the backend and why it was chosen. `reason` is why Baton's own engine cannot be used."""
    is_gguf, has_gpu, program = checkpoint.gguf_file is not None, bool(nvidia.list_gpus()), backend.backend_program
    fitting = [each for each in ADAPTERS.values() if each.reads_gguf == is_gguf and (has_gpu or each.supports_cpu)]
    for adapter in fitting:
        if Path(program).name == adapter.program if program else find_program(adapter.program):
            model = "reads GGUF files" if is_gguf else f"can use this host's {'GPU' if has_gpu else 'CPU'}"
            return adapter.backend, f"it is installed and {model}, and Baton's own engine will not do: {reason}"
    hints = " or ".join(f"{adapter.backend} with {adapter.install_hint}" for adapter in fitting)
    otherwise = "" if is_gguf or has_gpu else " Without a GPU, a GGUF file of it with llama.cpp is the faster way."
    raise SetupError(f"{reason}. For it, install {hints}, or name an installed one with --backend.{otherwise}")


def running_backend(backend: ExternalEngineSettings, tls_ca: Path | None) -> EngineKind:
    endpoint = HttpEndpoint.parse(backend.backend_url or "", "--backend-url", tls_ca)

    async def ask() -> EngineKind:
        async with (
            ExternalEngineClient(endpoint, backend.backend_api_key) as client,
            asyncio.timeout(_ANSWER_TIMEOUT_S),
        ):
            owned_by = (await client.json("/v1/models"))["data"][0]["owned_by"]
        return {adapter.owned_by: adapter.backend for adapter in ADAPTERS.values()}[owned_by]

    try:
        return asyncio.run(ask())
    except (ExternalEngineLost, ExternalEngineError, TimeoutError) as error:
        raise SetupError(f"Cannot ask {endpoint} which engine it is: {str(error) or 'it does not answer'}.") from error
    except MALFORMED_REPLY_ERRORS as error:
        raise SetupError(f"The server at {endpoint} is none of {', '.join(ADAPTERS)}.") from error


def check_backend_flags(
    checkpoint: Checkpoint, node: NodeSettings, backend: ExternalEngineSettings, *, is_here: bool
) -> None:
    """`is_here` says that the engine would start on this host, which must then have its program."""
    engine, adapter = backend.backend, ADAPTERS[backend.backend]
    values, defaults = asdict(node) | asdict(backend), asdict(NodeSettings()) | asdict(ExternalEngineSettings())

    def refuse(names: tuple[str, ...], problem: str) -> None:
        if name := next((name for name in names if values[name] != defaults[name]), None):
            flag = "What follows --" if name == "backend_args" else f"--{name.replace('_', '-')}"
            raise SetupError(f"{flag} {problem}.")

    if checkpoint.settings.lora_modules:
        raise SetupError(f"--lora-modules needs Baton's own engine, and the backend is {engine}.")
    if backend.backend_url is not None:
        refuse((*_ENGINE_SETTINGS, "backend_program", "backend_args"), "cannot change the engine at --backend-url")
        return
    refuse(("backend_api_key",), "is for an engine at --backend-url")
    others = tuple(name for name in _ENGINE_SETTINGS if name not in adapter.settings)
    refuse(others, f"does not apply to {engine}; give the engine's own flags after --")
    if not re.fullmatch(r"auto|all|-1|[0-9]{1,6}", backend.n_gpu_layers or "auto"):
        raise SetupError(f"--n-gpu-layers is a number, auto or all, not {backend.n_gpu_layers!r}.")
    if own := _RESERVED_ARGUMENTS & {each.partition("=")[0].replace("_", "-") for each in backend.backend_args or ()}:
        raise SetupError(f"Baton sets the engine's {min(own)} itself; to set Baton's, put the flag before --.")
    if adapter.reads_gguf and checkpoint.gguf_file is None:
        raise SetupError(f"{engine} needs a GGUF file, by its path, or on the hub as OWNER/REPOSITORY:TAG.")
    if checkpoint.gguf_file is not None and not adapter.reads_gguf:
        raise SetupError(f"{engine} needs a model's folder or hub name; a GGUF file is for --backend llama-cpp.")
    if is_here:
        engine_program(backend)


def engine_program(backend: ExternalEngineSettings) -> Path:
    adapter = ADAPTERS[backend.backend]
    if program := find_program(backend.backend_program or adapter.program):
        return program
    if backend.backend_program:
        raise SetupError(f"--backend-program is {backend.backend_program!r}, which is no program.")
    hint = adapter.install_hint
    raise SetupError(f"{adapter.program} is not on the PATH. Install it with {hint}, or give --backend-program.")
