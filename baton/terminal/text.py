"""Text for a terminal. What a model or a server wrote must not move its cursor or change its state."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def one_line(text: str) -> str:
    return harmless(text).replace("\n", " ")


def write(text: str) -> None:
    """A pipe or a file gets it unchanged."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def warn(message: str) -> None:
    print(f"baton: {one_line(message)}", file=sys.stderr)


def cut_off(tokens: int) -> str:
    return f"The answer was cut off after {tokens} tokens; see --max-tokens."


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
    )
