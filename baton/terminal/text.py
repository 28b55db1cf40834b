"""Prints text safely: control characters from a model or a server must not reach the terminal."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sanitize(text: str) -> str:
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def one_line(text: str) -> str:
    return sanitize(text).replace("\n", " ")


def write(text: str) -> None:
    """Prints model output, which is sanitized for a terminal and unchanged for a pipe or a file."""
    print(sanitize(text) if sys.stdout.isatty() else text, end="", flush=True)


def warn(message: str) -> None:
    print(f"baton: {one_line(message)}", file=sys.stderr)


def truncation_warning(tokens: int) -> str:
    return f"The answer was cut off after {tokens} tokens; see --max-tokens."


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
