"""`baton chat`: an interactive conversation in the terminal, or a scripted one from standard input."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from baton import LLM, BatonError, Options
from baton.terminal.files import NOT_UNICODE, decoding, has_bad_bytes, standard_input
from baton.terminal.text import truncation_warning, warn, write
from baton_common.errors import SetupError

_HELP = "End a line with \\ to go on. /new forgets the conversation, Ctrl-C stops an answer, /exit or Ctrl-D leaves."


def run_chat(llm: LLM, system: str | None, options: Options) -> None:
    preamble = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []
    notes = Console(stderr=True, style="dim", markup=False, highlight=False, quiet=not sys.stdin.isatty())
    notes.print(f"The live page is at {llm.url}\n{_HELP}")
    for message in _messages():
        match message.strip():
            case "/exit" | "/quit" | "/bye":
                return
            case "/new" | "/clear":
                turns = []
                notes.print("This is a new conversation.")
            case "/help" | "/?":
                notes.print(_HELP)
            case "":
                pass
            case _:
                asked = [*turns, {"role": "user", "content": message}]
                turns = _take_turn(llm, preamble, asked, options, notes) or turns


def _take_turn(
    llm: LLM, preamble: list[dict[str, str]], turns: list[dict[str, str]], options: Options, notes: Console
) -> list[dict[str, str]] | None:
    """Streams a reply, and returns `turns` with it, or None without one. Drops old turns that overflow the context."""
    stream, reply = llm.stream(preamble + turns, **options), ""
    try:
        for text in stream:
            reply += text
            write(text)
        write("\n")
        cut = ", cut off" if stream.result.finish_reason == "length" else ""
        notes.print(f"{stream.result.completion_tokens} tokens, {stream.result.tokens_per_second:.1f} a second{cut}\n")
        if cut and notes.quiet:
            warn(truncation_warning(stream.result.completion_tokens))
    except KeyboardInterrupt:
        write("\n")
        if not sys.stdin.isatty():
            raise
    except BatonError as error:
        if error.code == "context_length_exceeded" and len(turns) > 1:
            notes.print("The context is full, so the oldest turn is forgotten.")
            return _take_turn(llm, preamble, turns[2:], options, notes)
        write("\n" if reply else "")
        if not sys.stdin.isatty():  # a script's later messages would make no sense
            raise
        warn(str(error))
    return [*turns, {"role": "assistant", "content": reply}] if reply else None


def _messages() -> Iterator[str]:
    lines: list[str] = []
    for line in _typed(lines) if sys.stdin.isatty() else _piped():
        if has_bad_bytes(line):
            raise SetupError(f"Cannot read standard input: {NOT_UNICODE}.")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines.clear()
    yield "\n".join(lines)


def _typed(unfinished: list[str]) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    with suppress(EOFError):
        while True:
            try:
                yield input("... " if unfinished else ">>> ")
            except KeyboardInterrupt:  # Ctrl-C may have been meant for a reply that has just ended, so do not exit
                unfinished.clear()
                write("\nCtrl-D or /exit leaves.\n")
    write("\n")


def _piped() -> Iterator[str]:
    try:
        for line in decoding(standard_input()):
            yield line.removesuffix("\n")
    except UnicodeError as error:
        raise SetupError(f"Cannot read standard input: {NOT_UNICODE}.") from error
