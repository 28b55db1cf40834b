"""The commands that use a cluster: `baton chat`, `baton generate` and `baton status`."""

import asyncio
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, cast

import typer

from baton import LLM, AsyncLLM, Options
from baton.cli.passthrough import PassthroughCliCommand
from baton.cli.target import MODEL_HELP, ApiClientSettings, LocalClusterSettings, MasterUrl, master_url, model_argument
from baton.client.batches import RETRY_TIMEOUT_S
from baton.client.options import Messages
from baton.flags import flag_name, option, with_settings
from baton.terminal.files import json_object, read_text
from baton.terminal.text import truncation_warning, warn, write
from baton_common.errors import SetupError
from baton_common.settings import DEFAULT_URL, setting

app = typer.Typer()

_PANEL = "Use a cluster"
_System = Annotated[str | None, option("system", "TEXT", "A system message to begin with.")]


@dataclass(frozen=True)
class CliSamplingSettings:
    max_tokens: int | None = setting(None, "Most output tokens. Default: 256, and no limit in a chat.", min=1)
    temperature: float = setting(0.7, "Sampling temperature; 0 is greedy decoding.", min=0)
    top_p: float | None = setting(None, "Nucleus sampling: the probability mass to sample from.", min=0, max=1)
    top_k: int | None = setting(None, "Sample from this many of the likeliest tokens.", min=0)
    min_p: float | None = setting(None, "Least probability of a token, relative to the likeliest.", min=0, max=1)
    repetition_penalty: float | None = setting(None, "Above 1, makes tokens that have occurred less likely.")
    seed: int | None = setting(None, "Sampling seed. The same seed gives the same output.")
    stop: list[str] | None = setting(None, "Stop before this text. Repeat for several.", metavar="TEXT")
    json_schema: str | None = setting(None, "A JSON schema that each output must follow.", metavar="FILE|JSON")

    def options(self) -> Options:
        schema = None if self.json_schema is None else json_object(self.json_schema, "--json-schema")
        return cast(Options, {**asdict(self), "json_schema": schema})


@app.command(rich_help_panel=_PANEL, cls=PassthroughCliCommand)
@with_settings
def chat(
    sampling: CliSamplingSettings,
    connection: ApiClientSettings,
    launch: LocalClusterSettings,
    model: Annotated[str | None, model_argument()] = None,
    url: MasterUrl = None,
    system: _System = None,
) -> None:
    """Chat with a model in the terminal."""
    from baton.terminal.chat import run_chat

    options = sampling.options()
    with master_url(url, model, launch, connection.api_key) as master:
        run_chat(LLM(model if url else None, url=master, **asdict(connection)), system, options)


@app.command(rich_help_panel=_PANEL, cls=PassthroughCliCommand)
@with_settings
def generate(
    sampling: CliSamplingSettings,
    connection: ApiClientSettings,
    launch: LocalClusterSettings,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: all of standard input.")] = None,
    file: Annotated[
        Path | None, option("input", "FILE", "A prompt on each line, or an OpenAI batch file; - is stdin.", "-i")
    ] = None,
    output: Annotated[
        Path | None, option("output", "FILE", "Save the results of --input here. Run again to resume.", "-o")
    ] = None,
    retry_timeout: Annotated[
        float, option("retry_timeout", "SECONDS", "How long --input waits for a server that has gone away.", min=1)
    ] = RETRY_TIMEOUT_S,
    as_chat: Annotated[bool, option("chat", "", "Send each prompt as a chat message from the user.")] = False,
    system: _System = None,
    model: Annotated[str | None, option("model", "MODEL", MODEL_HELP)] = None,
    url: MasterUrl = None,
) -> None:
    """Complete one prompt and print the text, or a file of prompts and print JSON Lines."""
    from baton.terminal.batch import StdoutResultWriter, run_batch
    from baton.terminal.openai_batch import BatchFileLine
    from baton.terminal.output_file import ResultFileWriter
    from baton.terminal.prompts import CliChatMessageBuilder, read_prompts

    if prompt is not None and file is not None:
        raise SetupError("Give a PROMPT or --input, not both.")
    if prompt is None and file is None and sys.stdin.isatty():
        raise SetupError("Give a PROMPT, --input FILE, or a prompt on standard input.")
    if output is not None and file is None:
        raise SetupError("--output keeps the answers to --input; for one prompt, redirect standard output.")
    prompt_format, options = CliChatMessageBuilder(as_chat, system), sampling.options()
    if file is not None:
        lines = read_prompts(file, prompt_format, options, model if url else None)
        if isinstance(lines[0], BatchFileLine):
            _refuse_request_flags(sampling, as_chat=as_chat, system=system)
        results = StdoutResultWriter(lines) if output is None or str(output) == "-" else ResultFileWriter(output, lines)
        with master_url(url, model, launch, connection.api_key) as master:
            raise typer.Exit(run_batch(connection.server_at(master), model if url else None, results, retry_timeout))
    if prompt is None or prompt == "-":
        prompt = read_text(Path("-")).removesuffix("\n")
        if not prompt:
            raise SetupError("There is no prompt in standard input.")
    with master_url(url, model, launch, connection.api_key) as master:
        llm = AsyncLLM(model if url else None, url=master, **asdict(connection))
        asyncio.run(_generate_one(llm, prompt_format.apply(prompt), options))


def _refuse_request_flags(sampling: CliSamplingSettings, *, as_chat: bool, system: str | None) -> None:
    given = {name: value != getattr(CliSamplingSettings, name) for name, value in asdict(sampling).items()}
    for name, is_given in (given | {"chat": as_chat, "system": system is not None}).items():
        if is_given:
            raise SetupError(
                f"{flag_name(name)} would have no effect, since a batch file's bodies are sent as they are."
            )


async def _generate_one(llm: AsyncLLM, prompt: str | Messages, options: Options) -> None:
    stream = llm.stream(prompt, **options)
    async for text in stream:
        write(text)
    write("\n")
    if stream.result.finish_reason == "length":
        warn(truncation_warning(stream.result.completion_tokens))
    elif not stream.result.text and isinstance(prompt, str):
        warn("The model added nothing to the prompt; give --chat to have it answer the prompt.")


@app.command(rich_help_panel=_PANEL, cls=PassthroughCliCommand)
@with_settings
def status(
    connection: ApiClientSettings,
    launch: LocalClusterSettings,
    model: Annotated[str | None, model_argument("Start a cluster with this model, to see what it would have.")] = None,
    url: Annotated[str | None, option("url", "URL", f"A running master. Default without MODEL: {DEFAULT_URL}")] = None,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print JSON in place of a table.")] = False,
) -> None:
    """Show a cluster's nodes, load and latencies. The exit status is 1 unless it can serve."""
    from baton.terminal.status import show_status

    with master_url(url or (None if model else DEFAULT_URL), model, launch, connection.api_key) as master:
        work = show_status(connection.server_at(master), model if url else None, as_json=as_json)
        raise typer.Exit(0 if asyncio.run(work) else 1)
