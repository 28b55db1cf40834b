"""Incremental detokenization: token ids to text, in whole characters."""

from collections.abc import Sequence, Set

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4  # a character spans at most four tokens
_MAX_HELD_TOKENS = 48


class Detokenizer:
    """`prefix` holds the tokens that the output continues, since some tokenizers drop the space at a text's start."""

    def __init__(self, tokenizer: Tokenizer, prefix: Sequence[int], hidden_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        context = [token_id for token_id in prefix[-_CONTEXT_TOKENS:] if token_id not in hidden_ids]
        while context and _REPLACEMENT in self._decode(context):
            del context[0]
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._emitted = context  # the tokens behind the text that was returned last
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        self._held.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # One bad byte makes a byte-fallback decoder void its whole run, even text that was returned already.
            self._stream = DecodeStream(skip_special_tokens=False)
            text = self._stream.step(self._tokenizer, self._held)
        if text is not None:
            self._emitted, self._held = self._held, []
        elif len(self._held) % _MAX_HELD_TOKENS == 0 and not (held := self._held_text()).strip(_REPLACEMENT):
            # Only bad bytes or unknown ids are held. Let them go, or every further step would decode them again.
            self._stream, self._held, text = DecodeStream(self._emitted, skip_special_tokens=False), [], held
        return text or ""

    def flush(self) -> str:
        """Returns the text that is still held, without an unfinished character at its end."""
        return self._held_text().rstrip(_REPLACEMENT)

    def _held_text(self) -> str:
        return self._decode(self._emitted + self._held)[len(self._decode(self._emitted)) :]

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text
