"""Refuses flags that an engine could not keep, before anything is started."""

import re
from dataclasses import asdict
from pathlib import Path

from common.checkpoint import Checkpoint
from common.errors import SetupError
from common.settings import BackendSettings, NodeSettings
from external_node.adapters import ADAPTERS
from external_node.program import find_program

# Each would mislead if it were ignored, so it is refused unless the adapter maps it.
_OPTIONAL = "tp", "pp", "dtype", "kv_tokens", "kernels", "cpu_isa", "quantization", "speculative", "n_gpu_layers"
_OWN_ARGUMENTS = {"--host", "--port", "--api-key"}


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
