"""Imports `transformers`, without torch unless a model needs it."""

import os
import sys

from baton_common.checkpoint import Checkpoint
from baton_common.logs import adopt_logger


def import_transformers(checkpoint: Checkpoint, *, builds_model: bool) -> None:
    """Comes before any other use of that library. A model's own code needs torch, and so does one of its classes."""
    needs_torch = checkpoint.settings.trust_remote_code
    if builds_model and not needs_torch:
        from model_engine.models import may_need_transformers

        needs_torch = may_need_transformers(checkpoint)
    if not needs_torch:
        import_transformers_without_torch()
    import transformers

    adopt_logger(transformers.__name__)


def import_transformers_without_torch() -> None:
    """For most models, Baton takes only configs, tokenizers and chat templates from `transformers`.

    That library imports torch whenever it can, which costs each process seconds and hundreds of
    megabytes. It looks once and remembers, so torch is hidden for that look and importable afterwards.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]
