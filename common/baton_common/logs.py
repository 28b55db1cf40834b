"""One log format for every process, on standard error."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

from baton_common.settings import LogFormat, LogSettings

_CHATTY_LIBRARIES = "asyncio", "filelock", "httpcore", "httpcore2", "httpx", "httpx2", "numba", "uvicorn", "websockets"


class LogFields:
    """A message of `name=value` pairs, which are fields of their own in JSON."""

    def __init__(self, values: Mapping[str, object]) -> None:
        present = {name: value for name, value in values.items() if value is not None}
        self.values = {name: round(value, 4) if isinstance(value, float) else value for name, value in present.items()}

    def __str__(self) -> str:
        """Values are JSON, so a client's header cannot forge a field or a line."""
        return " ".join(f"{name}={json.dumps(value)}" for name, value in self.values.items())


class _JsonLogFormatter(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process_name,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if isinstance(record.msg, LogFields):
            entry |= record.msg.values
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(process_name: str, settings: LogSettings) -> None:
    logging.basicConfig(
        level=settings.log_level.upper(),
        format=f"%(asctime)s %(levelname)-7s {process_name}: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    for library in _CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))
    if settings.log_format is LogFormat.JSON:
        logging.root.handlers[0].setFormatter(_JsonLogFormatter(process_name))
        logging.captureWarnings(True)
        sys.excepthook = lambda _, error, __: logging.getLogger("baton").critical("crashed", exc_info=error)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def adopt_logger(name: str) -> None:
    """Sends the log of a library that installs its own handlers through ours. Call it after importing the library."""
    logger = logging.getLogger(name)
    logger.handlers.clear()
    logger.propagate = True


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonLogFormatter) for handler in logging.root.handlers)
