"""`baton generate`. Each function says whether all went well."""

import json
import sys
from contextlib import aclosing
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton import AsyncLLM, BatonError, Options, Result
from baton.client.batches import in_order
from baton.client.options import Messages
from baton.terminal.prompts import Line
from baton.terminal.text import cut_off, warn, write

_FIELDS = "text", "finish_reason", "prompt_tokens", "completion_tokens"


async def generate_one(llm: AsyncLLM, prompt: str | Messages, options: Options) -> bool:
    stream = llm.stream(prompt, **options)
    async for text in stream:
        write(text)
    write("\n")
    if stream.result.finish_reason == "length":
        warn(cut_off(stream.result.completion_tokens))
    elif not stream.result.text and isinstance(prompt, str):
        warn("The model added nothing to the prompt; with --chat it answers it.")
    return True


async def generate_all(llm: AsyncLLM, lines: list[Line]) -> bool:
    """There is one record for each line, in their order, so that the two files can be laid side by side."""
    failed, console = 0, Console(stderr=True)
    hidden = sys.stdout.isatty() or not console.is_terminal  # the records show the progress themselves
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, redirect_stdout=False, transient=True, disable=hidden) as progress:
        task, remaining = progress.add_task("Generating", total=len(lines)), iter(lines)
        async with llm, aclosing(in_order(partial(_answer, llm, line) for line in lines)) as outcomes:
            async for outcome in outcomes:
                record = dict(next(remaining).labels)
                if isinstance(outcome, BatonError):
                    failed += 1
                    record["error"] = str(outcome)
                    warn(f"line {record['line']}: {outcome}")
                else:
                    record |= {name: getattr(outcome, name) for name in _FIELDS}
                print(json.dumps(record), flush=True)
                progress.advance(task)
    if failed:
        warn(f"{failed} of {len(lines)} lines failed.")
    return not failed


async def _answer(llm: AsyncLLM, line: Line) -> Result:
    if line.problem is not None:
        raise BatonError(line.problem)
    stream = llm.stream(line.prompt, **line.options)
    async for _ in stream:
        pass
    return stream.result
