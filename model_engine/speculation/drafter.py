"""What a source of guesses has to offer."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from model_engine.sequence import Sequence


class Guess(NamedTuple):
    token_id: int
    chance: float  # that it is right, and all the guesses before it


class Drafter(Protocol):
    def draft(self, sequences: list[Sequence]) -> list[Iterable[Guess]]:
        """How each log may go on. Only the first few guesses are read, so the rest need not be made."""
