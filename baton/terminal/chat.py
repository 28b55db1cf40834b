"""`baton chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from baton import LLM, BatonError, Options
from baton.terminal.files import NOT_UNICODE, decoding, is_damaged, standard_input
from baton.terminal.text import cut_off, warn, write
from baton_common.errors import SetupError

_HELP = "End a line with \\ to go on. /new forgets the conversation, Ctrl-C stops an answer, /exit or Ctrl-D leaves."


def converse(llm: LLM, system: str | None, options: Options) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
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
                turns = (
                    _take_turn(llm, opening, [*turns, {"role": "user", "content": message}], options, notes) or turns
                )


def _take_turn(
    llm: LLM, opening: list[dict[str, str]], turns: list[dict[str, str]], options: Options, notes: Console
) -> list[dict[str, str]] | None:
    """The turns with the answer, as far as it came. The oldest are dropped while the context is too short for them."""
    stream, said = llm.stream(opening + turns, **options), ""
    try:
        for text in stream:
            said += text
            write(text)
        write("\n")
        cut = ", cut off" if stream.result.finish_reason == "length" else ""
        notes.print(f"{stream.result.completion_tokens} tokens, {stream.result.tokens_per_second:.1f} a second{cut}\n")
        if cut and notes.quiet:
            warn(cut_off(stream.result.completion_tokens))
    except KeyboardInterrupt:
        write("\n")
        if not sys.stdin.isatty():
            raise
    except BatonError as error:
        if error.code == "context_length_exceeded" and len(turns) > 1:
            notes.print("The context is full, so the oldest turn is forgotten.")
            return _take_turn(llm, opening, turns[2:], options, notes)
        write("\n" if said else "")
        if not sys.stdin.isatty():  # a script's later messages would make no sense
            raise
        warn(str(error))
    return [*turns, {"role": "assistant", "content": said}] if said else None


def _messages() -> Iterator[str]:
    lines: list[str] = []
    for line in _typed(lines) if sys.stdin.isatty() else _piped():
        if is_damaged(line):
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
            except KeyboardInterrupt:  # it may have been meant for an answer that has just ended
                unfinished.clear()
                write("\nCtrl-D or /exit leaves.\n")
    write("\n")


def _piped() -> Iterator[str]:
    try:
        for line in decoding(standard_input()):
            yield line.removesuffix("\n")
    except UnicodeError as error:
        raise SetupError(f"Cannot read standard input: {NOT_UNICODE}.") from error
