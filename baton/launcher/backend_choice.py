"""Resolves --backend: whether Baton's own engine, llama.cpp, vLLM or SGLang runs the model."""

import logging
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from baton.flags import flag_name
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError, UnsupportedModel
from baton_common.settings import EngineKind, ExternalEngineSettings, NodeSettings
from model_engine.models import describe_gap, model_family

logger = logging.getLogger(__name__)

_SPELLINGS = {each.replace("-", ""): each for each in EngineKind} | {"llamaserver": EngineKind.LLAMA_CPP}


def choose_backend(
    checkpoint: Checkpoint,
    node: NodeSettings,
    given: ExternalEngineSettings,
    tls_ca: Path | None,
    *,
    is_here: bool = True,
) -> ExternalEngineSettings:
    """Resolves `auto`, and checks that the other flags suit the engine. `is_here` is false if it runs on Ray."""
    if (backend := _SPELLINGS.get(re.sub(r"[\W_]", "", given.backend.lower()))) is None:
        raise SetupError(f"--backend is one of {', '.join(EngineKind)}, not {given.backend!r}.")
    if checkpoint.pooling:
        from model_engine.pooling.engine import check_pooling_flags

        if backend not in (EngineKind.AUTO, EngineKind.BATON):
            raise SetupError(
                f"{checkpoint.name} is an embedding or reranking model, which only --backend baton serves."
            )
        model_family(checkpoint)
        check_pooling_flags(checkpoint, node)
        backend = EngineKind.BATON
    elif backend is EngineKind.AUTO:
        backend, reason = _auto_backend(checkpoint, given, tls_ca)
        # Another engine gives fewer of Baton's guarantees, so choosing one is a warning, which quiet commands show.
        level = logging.INFO if backend is EngineKind.BATON else logging.WARNING
        logger.log(level, "the backend is %s, since %s", backend, reason)
    chosen = replace(given, backend=backend.value)
    if backend is not EngineKind.BATON:
        from external_node.selection import check_backend_flags  # imported late, since it loads an HTTP client

        check_backend_flags(checkpoint, node, chosen, is_here=is_here)
    elif name := next((name for name, value in asdict(given).items() if value and name != "backend"), None):
        what = "What follows --" if name == "backend_args" else flag_name(name)
        raise SetupError(f"{what} is not for Baton's own engine; name another with --backend.")
    return chosen


def _auto_backend(checkpoint: Checkpoint, given: ExternalEngineSettings, tls_ca: Path | None) -> tuple[EngineKind, str]:
    if given.backend_url is not None:
        from external_node.selection import running_backend

        return running_backend(given, tls_ca), "that is what answers at --backend-url"
    if given.n_gpu_layers is not None:
        return EngineKind.LLAMA_CPP, "no other engine has --n-gpu-layers"
    try:
        family = model_family(checkpoint)
    except UnsupportedModel as error:
        from external_node.selection import installed_backend

        return installed_backend(checkpoint, given, str(error).rstrip("."))
    if family is None and not checkpoint.settings.lora_modules:
        from external_node.selection import installed_backend

        with suppress(SetupError):  # an engine with its own code for the model is the faster
            return installed_backend(checkpoint, given, f"{describe_gap(checkpoint)}; --backend baton runs it slowly")
    return EngineKind.BATON, "Baton's own engine runs this model"
