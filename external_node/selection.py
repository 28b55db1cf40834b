"""Finds the engine for `--backend auto`: one that is installed and fits the model, or the one at a URL.

Refuses flags that an engine could not keep, before anything is started.
"""

import asyncio
import re
from dataclasses import asdict
from pathlib import Path

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.net.endpoint import Endpoint
from baton_common.settings import BackendName, BackendSettings, NodeSettings
from baton_common.system import nvidia
from external_node.adapters import ADAPTERS
from external_node.engine_client import MISREADINGS, EngineClient, EngineError, EngineLost
from external_node.engine_process import find_program

_ANSWER_TIMEOUT_S = 30.0
# Each would mislead if it were ignored, so it is refused unless the adapter maps it.
_OPTIONAL = "tp", "pp", "dtype", "kv_tokens", "kernels", "cpu_isa", "quantization", "speculative", "n_gpu_layers"
_OWN_ARGUMENTS = {"--host", "--port", "--api-key"}


def installed_backend(checkpoint: Checkpoint, given: BackendSettings, obstacle: str) -> tuple[BackendName, str]:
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


def running_backend(given: BackendSettings, tls_ca: Path | None) -> BackendName:
    endpoint = Endpoint.parse(given.backend_url or "", "--backend-url", tls_ca)

    async def ask() -> BackendName:
        async with EngineClient(endpoint, given.backend_api_key) as connection, asyncio.timeout(_ANSWER_TIMEOUT_S):
            owner = (await connection.json("/v1/models"))["data"][0]["owned_by"]
        return {kind.owner: kind.backend for kind in ADAPTERS.values()}[owner]

    try:
        return asyncio.run(ask())
    except (EngineLost, EngineError, TimeoutError) as error:
        raise SetupError(f"Cannot ask {endpoint} which engine it is: {str(error) or 'it does not answer'}.") from error
    except MISREADINGS as error:
        raise SetupError(f"The server at {endpoint} is none of {', '.join(ADAPTERS)}.") from error


def check_fitness(checkpoint: Checkpoint, node: NodeSettings, backend: BackendSettings, *, is_here: bool) -> None:
    kind, is_attached = ADAPTERS[backend.backend], backend.backend_url is not None
    values, defaults = asdict(node) | asdict(backend), asdict(NodeSettings()) | asdict(BackendSettings())

    def refuse(names: tuple[str, ...], problem: str) -> None:
        if name := next((name for name in names if values[name] != defaults[name]), None):
            flag = "What follows --" if name == "backend_args" else f"--{name.replace('_', '-')}"
            raise SetupError(f"{flag} {problem}.")

    if is_attached:
        refuse((*_OPTIONAL, "backend_program", "backend_args"), "cannot change the engine at --backend-url")
        return
    refuse(("backend_api_key",), "is for an engine at --backend-url")
    others = tuple(name for name in _OPTIONAL if name not in kind.settings)
    refuse(others, f"does not apply to {kind.backend}; give the engine's own flags after --")
    if not re.fullmatch(r"auto|all|-1|[0-9]{1,6}", backend.n_gpu_layers or "auto"):
        raise SetupError(f"--n-gpu-layers is a number, auto or all, not {backend.n_gpu_layers!r}.")
    if own := _OWN_ARGUMENTS & {each.partition("=")[0].replace("_", "-") for each in backend.backend_args or ()}:
        raise SetupError(f"Baton sets the engine's {min(own)} itself; its own goes before --.")
    if kind.reads_gguf and checkpoint.gguf_file is None:
        raise SetupError(f"{kind.backend} needs a GGUF file, by its path or as OWNER/REPOSITORY/FILE.gguf on the hub.")
    if checkpoint.gguf_file is not None and not kind.reads_gguf:
        raise SetupError(f"{kind.backend} needs a model's folder or hub name; a GGUF file is for --backend llama-cpp.")
    if is_here:
        program_of(backend)


def program_of(backend: BackendSettings) -> Path:
    kind = ADAPTERS[backend.backend]
    if program := find_program(backend.backend_program or kind.program):
        return program
    if backend.backend_program:
        raise SetupError(f"--backend-program is {backend.backend_program!r}, which is no program.")
    raise SetupError(f"{kind.program} is not on the PATH. Install it with {kind.advice}, or give --backend-program.")
