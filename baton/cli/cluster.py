"""The commands that run or change a cluster."""

import json
import logging
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from baton import unused_flags
from baton.cli.node import ROLE_HELP, add_node_commands
from baton.cli.peers import call_master, config_server_endpoint
from baton.cli.startup import init_process
from baton.cli.vllm_command_line import NOTES, ServeCliCommand
from baton.flags import checked_secret, one_value_a_line, option, with_settings
from baton.launcher import parent_watch
from baton.launcher.settings import RaySettings, RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.logs import configure_logging
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import listen, local_address
from baton_common.protocol.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH, Address
from baton_common.protocol.scaling import RoleCounts, describe_counts
from baton_common.settings import (
    DEFAULT_URL,
    ConfigServerSettings,
    DiscoverySettings,
    ExternalEngineSettings,
    LogSettings,
    MasterSettings,
    ModelSettings,
    NodeSettings,
    SecuritySettings,
    TlsSettings,
)

app = typer.Typer()
logger = logging.getLogger(__name__)

_PANEL = "Run a cluster"
_VLLM_HELP = "The flags of `vllm serve` are taken too, such as --tensor-parallel-size, and its --config FILE."
_ADD_MODEL = option(
    "add_model",
    "'[NAME=]MODEL [FLAGS]'",
    "Serve a further model, on one node with these flags of `baton unified`. Repeat for several.",
    callback=one_value_a_line,
)
_NODE_ID = typer.Argument(metavar="NODE", help="The node's id, as in /cluster.")
_AnyMaster = Annotated[str, option("url", "URL", "Any of the node's masters.", "--master")]
_ServeMaster = Annotated[str, option("url", "URL", "The master of a `baton serve`.", "--master")]
_ApiKey = Annotated[str | None, option("api_key", "SECRET", "The API key, for a master with no cluster token.")]


def _count(role: str) -> Any:
    return option(role, "N", f"Number of {role} nodes.", min=0)


@app.command(rich_help_panel=_PANEL, cls=ServeCliCommand, epilog=_VLLM_HELP)
@with_settings
def serve(
    context: typer.Context,
    model: ModelSettings,
    master: MasterSettings,
    node: NodeSettings,
    backend: ExternalEngineSettings,
    layout: RoleParallelSettings,
    ray: RaySettings,
    tls: TlsSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
    prefill: Annotated[int | None, _count("prefill")] = None,
    decode: Annotated[int | None, _count("decode")] = None,
    unified: Annotated[int | None, _count("unified")] = None,
    add_model: Annotated[list[str] | None, _ADD_MODEL] = None,
) -> None:
    """Run a master and its nodes, here or on Ray. Default: one prefill and one decode node, if both fit."""
    init_process("serve", logs)
    for note in context.meta[NOTES]:
        logger.warning("%s", note)
    from baton.launcher.serve import run_cluster

    counts = _role_counts(prefill, decode, unified)
    run_cluster(counts, add_model or [], model, master, node, backend, layout, ray, tls, discovery, security, logs)


@app.command(rich_help_panel=_PANEL)
@with_settings
def master(
    model: ModelSettings,
    settings: MasterSettings,
    tls: TlsSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    expected_nodes: Annotated[int, typer.Option(hidden=True)] = 0,
    launcher_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    handover_fd: Annotated[list[int] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a master: the API server and request router that nodes join."""
    init_process("master", logs)
    from baton.launcher.welcome import welcome_when_ready
    from baton.transformers_import import import_transformers
    from baton_common.checkpoint import Checkpoint
    from pd_master.api.handover import Handover
    from pd_master.process import run_master

    if parent_watch.launcher_socket() is None:
        unused_flags.check_model(model)
        unused_flags.check_master(settings, discovery)
    address, config_server = Address(settings.host, settings.port), config_server_endpoint(discovery, security)
    listener = listen(address, "--port", security) if listen_fd is None else socket.socket(fileno=listen_fd)
    checkpoint, token = Checkpoint(model), ClusterToken(security.cluster_token)
    import_transformers(checkpoint, builds_model=False)
    if listen_fd is None:  # under `baton serve`, the launcher prints the ready message
        endpoint = HttpEndpoint(local_address(listener), tls.tls_cert is not None, tls.tls_cert)
        threading.Thread(target=welcome_when_ready, args=(endpoint, checkpoint, settings), daemon=True).start()
    launcher = None if launcher_fd is None else socket.socket(fileno=launcher_fd)
    handover = Handover(*handover_fd) if handover_fd else None
    _exit_after(
        run_master(checkpoint, settings, tls, token, listener, config_server, expected_nodes, launcher, handover)
    )


add_node_commands(app, _PANEL)


@app.command(rich_help_panel=_PANEL)
@with_settings
def config_server(
    settings: ConfigServerSettings, tls: TlsSettings, security: SecuritySettings, logs: LogSettings
) -> None:
    """Run the discovery service, where masters register and nodes find them."""
    configure_logging("config-server", logs)
    from pd_master.config_server import run_config_server

    listener = listen(Address(settings.host, settings.port), "--port", security)
    _exit_after(run_config_server(listener, tls, ClusterToken(security.cluster_token)))


@app.command(rich_help_panel=_PANEL)
@with_settings
def drain(
    security: SecuritySettings,
    node: Annotated[str | None, _NODE_ID] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Stop serving this model, and end its nodes.")
    ] = None,
    url: _AnyMaster = DEFAULT_URL,
    api_key: _ApiKey = None,
) -> None:
    """Migrate a node's running requests to other nodes, and wait for it to exit. Or drain a whole model."""
    if (node is None) == (model is None):
        raise SetupError("Give either a node's id or --model NAME.")
    call_master(url, DRAIN_PATH, {"node": node, "model": model}, security, checked_secret("api_key", api_key))
    print(f"{node or model} has left the cluster.")


@app.command(rich_help_panel=_PANEL)
@with_settings
def role(
    node: Annotated[str, _NODE_ID],
    name: Annotated[Literal["prefill", "decode", "unified"], typer.Argument(metavar="ROLE", help="Its new role.")],
    security: SecuritySettings,
    url: _AnyMaster = DEFAULT_URL,
    api_key: _ApiKey = None,
) -> None:
    """Switch a running node to another role. It keeps its weights, its KV cache and its id."""
    call_master(url, ROLE_PATH, {"node": node, "role": name}, security, checked_secret("api_key", api_key))
    print(f"{node} is a {name} node.")


@app.command(rich_help_panel=_PANEL)
@with_settings
def scale(
    security: SecuritySettings,
    prefill: Annotated[int | None, _count("prefill")] = None,
    decode: Annotated[int | None, _count("decode")] = None,
    unified: Annotated[int | None, _count("unified")] = None,
    url: _ServeMaster = DEFAULT_URL,
    api_key: _ApiKey = None,
) -> None:
    """Resize a running `baton serve`, and wait for it. A role that is not named keeps its count."""
    if not (counts := _role_counts(prefill, decode, unified)):
        raise SetupError("Give the new size with --prefill, --decode or --unified.")
    reply = call_master(url, SCALE_PATH, counts, security, checked_secret("api_key", api_key))
    print(f"The cluster has {describe_counts(json.loads(reply))}.")


@app.command(rich_help_panel=_PANEL)
@with_settings
def update(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="New weights for the same config and tokenizer.")],
    security: SecuritySettings,
    revision: Annotated[str | None, typer.Option(metavar="TEXT", help="Branch, tag or commit of the model.")] = None,
    url: _ServeMaster = DEFAULT_URL,
    api_key: _ApiKey = None,
) -> None:
    """Give a running `baton serve` new weights, one node at a time. Running requests finish on the old ones."""
    source = str(path.absolute()) if (path := Path(model).expanduser()).exists() else model
    call_master(url, UPDATE_PATH, {"model": source, "revision": revision}, security, checked_secret("api_key", api_key))
    print(f"Every node has the weights of {model}.")


def _role_counts(*counts: int | None) -> RoleCounts:
    return {role: count for role, count in zip(ROLE_HELP, counts, strict=True) if count is not None}


def _exit_after(stop_signal: signal.Signals) -> None:
    raise typer.Exit(128 + stop_signal if stop_signal is signal.SIGINT else 0)
