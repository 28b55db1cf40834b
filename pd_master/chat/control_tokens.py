"""Keeps a message from forging a turn: a control token that its text spells stays text.

A template turns a conversation into one string, in which its own `<|im_end|>` and a message's look the same. So before
rendering, a random mark goes after each character of a message at which a control token could begin. That hides such
tokens from the template too, and survives whatever it does to the text, such as trimming it or cutting words out. After
rendering, a mark that stands inside a control token tells the tokenizer so, and every other mark is dropped. A
conversation that spells no control token therefore renders, and is tokenized, as if nothing had been marked.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from pd_master.errors import invalid
from pd_master.text.tokenizer import AS_TEXT, random_mark

_MAX_MARKS = 1 << 20


class ControlTokens:
    """A model's control tokens. `delimiters` are those among them that open and close turns."""

    def __init__(self, tokens: Iterable[str], delimiters: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)  # by a token's first two characters
        for token in self._tokens:
            self._lengths[token[:2]].add(len(token))
        # Usually a token's first character is marked. A letter or a space is too common, so the whole token is sought.
        starts = {token[0] if is_markup(token) else token for token in self._tokens}
        self.starts = sorted(starts, key=len, reverse=True)
        self.delimiters = sorted(self._tokens.intersection(delimiters), key=len, reverse=True)

    def begins_at(self, text: str, at: int) -> bool:
        return any(text[at : at + length] in self._tokens for length in self._lengths.get(text[at : at + 2], ()))


class ControlTokenEscaper:
    """Escapes one rendering. Its mark is used only once, so no harm is done if an error shows it to the client."""

    def __init__(self, control: ControlTokens, field: str) -> None:
        self._control = control
        self._field = field
        self._mark = random_mark()
        self._marks = 0

    def escape(self, value: Any) -> Any:
        """Marks every string in a JSON value, including the keys."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return self._marked(value, self._control.starts) if isinstance(value, str) else value

    def escape_delimiters(self, text: str) -> str:
        """Marks an assistant's message, which keeps its reasoning and tool call tokens but cannot end its turn."""
        return self._marked(text, self._control.delimiters)

    def finish(self, rendered: str) -> str:
        """Turns each mark that stands inside a control token into `AS_TEXT`, and removes the other marks."""
        first, *rest = rendered.split(self._mark)
        plain, fragments, at = "".join([first, *rest]), [first], len(first)
        for fragment in rest:
            fragments.append(AS_TEXT + fragment if self._control.begins_at(plain, at - 1) else fragment)
            at += len(fragment)
        return "".join(fragments)

    def _marked(self, text: str, starts: Collection[str]) -> str:
        for start in starts:
            self._marks += text.count(start)
            if self._marks > _MAX_MARKS:
                problem = f"more than {_MAX_MARKS} characters such as {start[0]!r} could begin a control token"
                raise invalid(self._field, problem)
            text = text.replace(start, start[0] + self._mark + start[1:])
        return text


def is_markup(token: str) -> bool:
    """Tells markup such as `<think>` from the words and runs of spaces that a vocabulary may also add."""
    return not (token[0].isalnum() or token[0].isspace())
