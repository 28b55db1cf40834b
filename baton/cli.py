"""The `baton` command. Each subcommand imports what it runs only when it is run, so `--help` is quick."""

import socket
import sys
import threading
from typing import Annotated, Any

import typer

from baton import __version__, lifeline
from baton.flags import variable_name, with_settings
from baton.light_imports import import_transformers_without_torch
from common.errors import SetupError
from common.logs import configure_logging
from common.settings import MasterSettings, ModelSettings, NodeSettings

app = typer.Typer(
    help="Serve a language model from a cluster of prefill and decode nodes.",
    epilog="Every flag can also be set in the environment: --kv-tokens is BATON_KV_TOKENS.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _count(role: str) -> Any:
    return typer.Option(min=0, envvar=variable_name(role), show_envvar=False, help=f"Number of {role} nodes.")


MasterUrl = Annotated[
    str, typer.Option("--master", envvar=variable_name("master"), show_envvar=False, metavar="URL", help="The master.")
]
_DEFAULT_MASTER = f"http://{MasterSettings.host}:{MasterSettings.port}"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"baton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
@with_settings
def serve(
    common: ModelSettings,
    master: MasterSettings,
    node: NodeSettings,
    prefill: Annotated[int | None, _count("prefill")] = None,
    decode: Annotated[int | None, _count("decode")] = None,
    unified: Annotated[int | None, _count("unified")] = None,
) -> None:
    """Run a master and its nodes on this machine: one prefill and one decode node, or only the counts given."""
    _prepare("serve", common)
    from baton.serve import serve_locally

    counts = {"prefill": prefill, "decode": decode, "unified": unified}
    given = {role: count for role, count in counts.items() if count is not None}
    serve_locally(given or {"prefill": 1, "decode": 1}, common, master, node)


@app.command()
@with_settings
def master(
    common: ModelSettings,
    settings: MasterSettings,
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    expected_nodes: Annotated[int, typer.Option(hidden=True)] = 0,
) -> None:
    """Run a master, which takes requests and which nodes join."""
    _prepare("master", common)
    from baton.welcome import welcome_when_ready
    from common.checkpoint import Checkpoint
    from common.messages import Address
    from common.network import listen, url_of
    from pd_master.process import run_master

    address = Address(settings.host, settings.port)
    listener = listen(address, "--port") if listen_fd is None else socket.socket(fileno=listen_fd)
    checkpoint = Checkpoint(common)
    if listen_fd is None:  # under `serve`, that says it
        can_chat = bool(settings.chat_template) or checkpoint.has_chat_template
        words = url_of(listener), settings.served_model_name or common.model, can_chat
        threading.Thread(target=welcome_when_ready, args=words, daemon=True).start()
    run_master(checkpoint, settings, listener, expected_nodes)


@app.command()
@with_settings
def prefill(common: ModelSettings, settings: NodeSettings, master_url: MasterUrl = _DEFAULT_MASTER) -> None:
    """Run a node that reads prompts."""
    _prepare("prefill", common)
    from node_runtime.process import run_node
    from prefill_node.role import PrefillRole

    run_node(PrefillRole, master_url, common, settings)


@app.command()
@with_settings
def decode(common: ModelSettings, settings: NodeSettings, master_url: MasterUrl = _DEFAULT_MASTER) -> None:
    """Run a node that writes answers."""
    _prepare("decode", common)
    from decode_node.role import DecodeRole
    from node_runtime.process import run_node

    run_node(DecodeRole, master_url, common, settings)


@app.command()
@with_settings
def unified(common: ModelSettings, settings: NodeSettings, master_url: MasterUrl = _DEFAULT_MASTER) -> None:
    """Run a node that does both."""
    _prepare("unified", common)
    from node_runtime.process import run_node
    from node_runtime.role import Role

    run_node(Role, master_url, common, settings)


def _prepare(process_name: str, settings: ModelSettings) -> None:
    configure_logging(process_name, settings.log_level)
    if not settings.trust_remote_code:  # a model's own code may well need torch
        import_transformers_without_torch()


def main() -> None:
    parent = lifeline.hold()
    try:
        app(prog_name="baton")
    except SetupError as error:
        if parent is None:
            print(f"baton: {error}", file=sys.stderr)
        else:
            parent.sendall(str(error).encode())
        sys.exit(1)
