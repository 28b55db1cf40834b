"""What each of a cluster's processes does first."""

from baton.light_imports import import_transformers_without_torch
from common import garbage
from common.logs import adopt_logger, configure_logging
from common.settings import LogSettings, ModelSettings


def prepare(process_name: str, settings: ModelSettings, logs: LogSettings) -> None:
    configure_logging(process_name, logs)
    garbage.collect_rarely()
    if not settings.trust_remote_code:  # a model's own code may well need torch
        import_transformers_without_torch()
    import transformers

    adopt_logger(transformers.__name__)
