"""The `baton` command."""

import io
import sys
from typing import Annotated, Any, cast

import typer
from typer.core import TyperGroup

from baton import BatonError, __version__
from baton.cli import bench, clients, cluster, plan
from baton.launcher import parent_watch
from baton.terminal.text import warn
from baton.unused_flags import unknown_variables
from baton_common.errors import SetupError


class _CommandGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for command in (self, *self.commands.values()):
            if help_option := command.get_help_option(ctx):
                help_option.metavar = ""  # typer would show `--help <bool>`, as if it took a value
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_CommandGroup,
    help="Baton: an LLM server with prefill/decode disaggregation.",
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


_VERSION = typer.Option("--version", callback=_show_version, metavar="", help="Show the version.")


@app.callback()
def _options(context: typer.Context, version: Annotated[bool, _VERSION] = False) -> None:
    if parent_watch.launcher_socket() is None:  # a launcher has already warned for its children
        commands = cast(TyperGroup, context.command).commands.values()
        known = {str(each.envvar) for command in commands for each in command.params if each.envvar}
        for warning in unknown_variables(known):
            warn(warning)


def main() -> None:
    launcher = parent_watch.launcher_socket()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        # Under a launcher, typer raises its usage errors, so that they too become the exit reason.
        sys.exit(app(prog_name="baton", standalone_mode=launcher is None))
    except (SetupError, BatonError, typer.TyperException) as error:
        reason = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        parent_watch.report_exit_reason(reason)
        sys.exit(1)
