"""Token ids to text, a whole character at a time."""

from collections.abc import Sequence, Set

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4  # a character spans at most four tokens
_PATIENCE_TOKENS = 48


class Detokenizer:
    """`before` is the text that the tokens continue; some tokenizers drop the space at the start of a text."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], hidden_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        context = [token_id for token_id in before[-_CONTEXT_TOKENS:] if token_id not in hidden_ids]
        while context and _REPLACEMENT in self._decode(context):
            del context[0]
        self._stream = DecodeStream(context, skip_special_tokens=False)
        self._shown = context  # the tokens of the last text
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        self._held.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # Byte-fallback decoders void a whole run of bytes for one bad one, text already shown included.
            self._stream = DecodeStream(skip_special_tokens=False)
            text = self._stream.step(self._tokenizer, self._held)
        if text is not None:
            self._shown, self._held = self._held, []
        elif len(self._held) % _PATIENCE_TOKENS == 0 and not (held := self._held_text()).strip(_REPLACEMENT):
            # Nothing but bad bytes or unknown ids, which each further step would decode all over again.
            self._stream, self._held, text = DecodeStream(self._shown, skip_special_tokens=False), [], held
        return text or ""

    def flush(self) -> str:
        """What is still held, less the character that was cut short."""
        return self._held_text().rstrip(_REPLACEMENT)

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text
