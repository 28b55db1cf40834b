"""The commands that use a cluster."""

import asyncio
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, cast

import typer

from baton import LLM, AsyncLLM, Options
from baton.cli.passthrough import PassthroughCommand
from baton.cli.target import MODEL_HELP, ConnectionSettings, LaunchSettings, master_url, model_argument
from baton.client.batches import RETRY_TIMEOUT_S
from baton.flags import option, with_settings
from baton.terminal.files import json_object, read_text
from baton_common.errors import SetupError
from baton_common.settings import DEFAULT_URL, setting

app = typer.Typer()

_PANEL = "Use a cluster"
_Url = Annotated[str | None, option("url", "URL", "A running master. Without it, a cluster is started.")]
_System = Annotated[str | None, option("system", "TEXT", "A system message to begin with.")]


@dataclass(frozen=True)
class SamplingSettings:
    max_tokens: int | None = setting(None, "Most tokens in an answer. Default: 256, and no limit in a chat.", min=1)
    temperature: float = setting(0.7, "0 always takes the likeliest token.", min=0)
    top_p: float | None = setting(None, "Sample from the likeliest tokens that have this share.", min=0, max=1)
    top_k: int | None = setting(None, "Sample from this many of the likeliest tokens.", min=0)
    min_p: float | None = setting(None, "Leave out tokens below this share of the likeliest.", min=0, max=1)
    repetition_penalty: float | None = setting(None, "Above 1, makes tokens that have occurred less likely.")
    seed: int | None = setting(None, "The same seed gives the same answer.")
    stop: list[str] | None = setting(None, "End an answer before this text; may be repeated.", metavar="TEXT")
    json_schema: str | None = setting(None, "A schema that each answer follows.", metavar="FILE|JSON")

    def options(self) -> Options:
        schema = None if self.json_schema is None else json_object(self.json_schema, "--json-schema")
        return cast(Options, {**asdict(self), "json_schema": schema})


@app.command(rich_help_panel=_PANEL, cls=PassthroughCommand)
@with_settings
def chat(
    sampling: SamplingSettings,
    connection: ConnectionSettings,
    launch: LaunchSettings,
    model: Annotated[str | None, model_argument()] = None,
    url: _Url = None,
    system: _System = None,
) -> None:
    """Talk with a model."""
    from baton.terminal.chat import converse

    options = sampling.options()
    with master_url(url, model, launch, connection.api_key) as master:
        converse(LLM(model if url else None, url=master, **asdict(connection)), system, options)


@app.command(rich_help_panel=_PANEL, cls=PassthroughCommand)
@with_settings
def generate(
    sampling: SamplingSettings,
    connection: ConnectionSettings,
    launch: LaunchSettings,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: all of standard input.")] = None,
    file: Annotated[
        Path | None,
        option("input", "FILE", "Text or JSON Lines, with a prompt on each line; - is standard input.", "-i"),
    ] = None,
    output: Annotated[
        Path | None,
        option("output", "FILE", "Keep each answer to --input here once it is done. The same command resumes.", "-o"),
    ] = None,
    retry_timeout: Annotated[
        float, option("retry_timeout", "SECONDS", "How long --input waits for a server that has gone away.", min=1)
    ] = RETRY_TIMEOUT_S,
    as_chat: Annotated[bool, option("chat", "", "Send each prompt as a user's message, to be answered.")] = False,
    system: _System = None,
    model: Annotated[str | None, option("model", "MODEL", MODEL_HELP)] = None,
    url: _Url = None,
) -> None:
    """Continue one prompt and print the text, or a file of them and print JSON Lines."""
    from baton.terminal.answer_file import AnswerFile
    from baton.terminal.batch import PrintedAnswers, answer_all
    from baton.terminal.generate import generate_one
    from baton.terminal.prompts import PromptFormat, read_prompts

    if prompt is not None and file is not None:
        raise SetupError("Give a PROMPT or --input, not both.")
    if prompt is None and file is None and sys.stdin.isatty():
        raise SetupError("Give a PROMPT, --input FILE, or a prompt on standard input.")
    if output is not None and file is None:
        raise SetupError("--output keeps the answers to --input; for one prompt, redirect standard output.")
    framing, options = PromptFormat(as_chat, system), sampling.options()
    if file is not None:
        lines = read_prompts(file, framing, options)
        answers = PrintedAnswers(lines) if output is None or str(output) == "-" else AnswerFile(output, lines)
        with master_url(url, model, launch, connection.api_key) as master:
            raise typer.Exit(answer_all(connection.server_at(master), model if url else None, answers, retry_timeout))
    if prompt is None or prompt == "-":
        prompt = read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise SetupError("There is no prompt in standard input.")
    with master_url(url, model, launch, connection.api_key) as master:
        llm = AsyncLLM(model if url else None, url=master, **asdict(connection))
        asyncio.run(generate_one(llm, framing.frame(prompt), options))


@app.command(rich_help_panel=_PANEL, cls=PassthroughCommand)
@with_settings
def status(
    connection: ConnectionSettings,
    launch: LaunchSettings,
    model: Annotated[str | None, model_argument("Start a cluster with this model, to see what it would have.")] = None,
    url: Annotated[str | None, option("url", "URL", f"A running master. Default without MODEL: {DEFAULT_URL}")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
) -> None:
    """Show a cluster's nodes, load and latencies. The exit status is 1 unless it can serve."""
    from baton.terminal.status import show_status

    with master_url(url or (None if model else DEFAULT_URL), model, launch, connection.api_key) as master:
        work = show_status(connection.server_at(master), model if url else None, as_json=as_json)
        raise typer.Exit(0 if asyncio.run(work) else 1)
