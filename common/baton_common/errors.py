"""Errors that are meant for a person to read."""


class SetupError(Exception):
    """A process cannot run as configured. The message is one sentence, shown without a traceback."""


class UnsupportedModel(SetupError):
    """Baton's own engine does not run the model. An external engine may."""


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
