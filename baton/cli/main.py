"""The `baton` command."""

import io
import sys
from typing import Annotated, cast

import typer
from typer.core import TyperGroup

from baton import BatonError, __version__
from baton.cli import bench, clients, cluster, plan
from baton.launcher import parent_watch
from baton.launcher.parent_watch import say_last_words
from baton.terminal.text import warn
from baton.unused_flags import unknown_variables
from baton_common.errors import SetupError

app = typer.Typer(
    help="Serve a language model from a cluster of prefill and decode nodes.",
    epilog="Every flag can also be set in the environment: --kv-tokens is BATON_KV_TOKENS.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)
for _group in (cluster, clients, bench, plan):
    app.add_typer(_group.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"baton {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    if parent_watch.hold() is None:  # or its launcher has said it
        commands = cast(TyperGroup, context.command).commands.values()
        known = {str(each.envvar) for command in commands for each in command.params if each.envvar}
        for complaint in unknown_variables(known):
            warn(complaint)


def main() -> None:
    launcher = parent_watch.hold()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        # A launcher is told of a wrong flag too.
        sys.exit(app(prog_name="baton", standalone_mode=launcher is None))
    except (SetupError, BatonError, typer.TyperException) as error:
        say_last_words(error.format_message() if isinstance(error, typer.TyperException) else str(error))
        sys.exit(1)
