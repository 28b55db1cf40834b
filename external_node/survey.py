"""Finds the engine for `--backend auto`: one that is installed and fits the model, or the one at a URL."""

import asyncio
from pathlib import Path

from common import nvidia
from common.checkpoint import Checkpoint
from common.endpoint import Endpoint
from common.errors import SetupError
from common.settings import Backend, BackendSettings
from external_node.adapters import ADAPTERS
from external_node.connection import Connection, EngineError, Lost
from external_node.engine import MISREADINGS
from external_node.program import find_program

_ANSWER_TIMEOUT_S = 30.0


def installed_backend(checkpoint: Checkpoint, given: BackendSettings, obstacle: str) -> tuple[Backend, str]:
    """With the reason. `obstacle` is why Baton's own engine will not do."""
    is_gguf, has_gpu = checkpoint.gguf_file is not None, bool(nvidia.cards())
    fitting = [kind for kind in ADAPTERS.values() if kind.reads_gguf == is_gguf and (has_gpu or kind.suits_cpus)]
    for kind in fitting:
        if Path(given.backend_program).name == kind.program if given.backend_program else find_program(kind.program):
            model = "reads GGUF files" if is_gguf else f"can use this host's {'GPU' if has_gpu else 'CPU'}"
            return kind.backend, f"it is installed and {model}, and Baton's own engine will not do: {obstacle}"
    advice = " or ".join(f"{kind.backend} with {kind.advice}" for kind in fitting)
    otherwise = "" if is_gguf or has_gpu else " Without a GPU, a GGUF file of it with llama.cpp is the faster way."
    raise SetupError(f"{obstacle}. For it, install {advice}, or name an installed one with --backend.{otherwise}")


def running_backend(given: BackendSettings, tls_ca: Path | None) -> Backend:
    endpoint = Endpoint.parse(given.backend_url or "", "--backend-url", tls_ca)

    async def ask() -> Backend:
        async with Connection(endpoint, given.backend_api_key) as connection, asyncio.timeout(_ANSWER_TIMEOUT_S):
            owner = (await connection.json("/v1/models"))["data"][0]["owned_by"]
        return {kind.owner: kind.backend for kind in ADAPTERS.values()}[owner]

    try:
        return asyncio.run(ask())
    except (Lost, EngineError, TimeoutError) as error:
        raise SetupError(f"Cannot ask {endpoint} which engine it is: {str(error) or 'it does not answer'}.") from error
    except MISREADINGS as error:
        raise SetupError(f"The server at {endpoint} is none of {', '.join(ADAPTERS)}.") from error
