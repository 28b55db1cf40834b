"""What each process of a cluster does first: set up logging, tune the GC, and avoid a needless import of torch."""

import os
import sys

from baton_common.logs import adopt_logger, configure_logging
from baton_common.settings import LogSettings, ModelSettings
from baton_common.system import gc_tuning


def import_transformers_without_torch() -> None:
    """Baton takes only configs, tokenizers and chat templates from `transformers`.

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


def init_process(process_name: str, settings: ModelSettings, logs: LogSettings) -> None:
    configure_logging(process_name, logs)
    gc_tuning.collect_rarely()
    if not settings.trust_remote_code:  # a model's own code may well need torch
        import_transformers_without_torch()
    import transformers

    adopt_logger(transformers.__name__)
