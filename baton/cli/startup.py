"""What each process of a cluster does first: set up logging, and tune the GC."""

from baton_common.logs import configure_logging
from baton_common.settings import LogSettings
from baton_common.system import gc_tuning


def init_process(process_name: str, logs: LogSettings) -> None:
    configure_logging(process_name, logs)
    gc_tuning.collect_rarely()
