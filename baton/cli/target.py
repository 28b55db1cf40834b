"""The cluster that a client command talks to: a running one at --url, or one that the command starts."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.client.api_client import ApiClient
from baton.client.local import LocalCluster
from baton.flags import option, variable_name
from baton.terminal.text import one_line, warn
from baton_common.errors import SetupError
from baton_common.settings import DEFAULT_MODEL, MAX_MODEL_LEN_HELP, ExternalEngineSettings, LogLevel, secret, setting

MODEL_HELP = f"A Hugging Face name, a folder or a GGUF file to start a cluster with. Default: {DEFAULT_MODEL}"
MasterUrl = Annotated[str | None, option("url", "URL", "A running master. Default: start a cluster.")]


def model_argument(description: str = MODEL_HELP) -> Any:
    return typer.Argument(metavar="MODEL", envvar=variable_name("model"), show_envvar=False, help=description)


@dataclass(frozen=True)
class ApiClientSettings:
    api_key: str | None = secret("The server's API key.")
    tls_ca: Path | None = setting(None, "Certificates to trust for https URLs, in PEM. Default: the system's.")

    def server_at(self, url: str) -> ApiClient:
        return ApiClient(url, self.api_key, self.tls_ca)


@dataclass(frozen=True)
class LocalClusterSettings(ExternalEngineSettings):
    """Flags for a cluster that a client command starts. Other flags of `baton serve` work as `BATON_*` variables."""

    prefill: int | None = setting(None, "Number of prefill nodes, without --url.", min=0)
    decode: int | None = setting(None, "Number of decode nodes, without --url.", min=0)
    unified: int | None = setting(None, "Number of unified nodes, without --url. Default: a single one.", min=0)
    revision: str | None = setting(None, "Branch, tag or commit of the model.")
    tokenizer: str | None = setting(None, "Name or folder of the tokenizer, if it is not the model's.")
    trust_remote_code: bool = setting(False, "Let the model's own Python code define its config and tokenizer.")
    max_model_len: int | None = setting(None, MAX_MODEL_LEN_HELP, min=2)
    gpu_memory_utilization: float | None = setting(None, "Share of a GPU's memory to use.", min=0, max=1)
    log_level: LogLevel = setting(LogLevel.WARNING, "How much the cluster logs.")


@contextmanager
def master_url(url: str | None, model: str | None, launch: LocalClusterSettings, api_key: str | None) -> Iterator[str]:
    if url is not None:
        if launch.backend_args:
            raise SetupError(f"What follows -- is for an engine that is started here, and not for {url}.")
        if launch != LocalClusterSettings(log_level=launch.log_level):
            warn(f"No cluster is started, so the flags for one are ignored; {url} is used as it is.")
        yield url
        return
    flags = {**asdict(launch), "api_key": api_key}
    if launch.prefill is launch.decode is launch.unified is None:
        flags["unified"] = 1  # one unified node is the fastest layout for a single user
    cluster = LocalCluster(model, flags)
    try:
        print(f"Starting {one_line(model or DEFAULT_MODEL)}; a first start downloads and compiles.", file=sys.stderr)
        yield cluster.url.result()
    finally:
        cluster.stop()
