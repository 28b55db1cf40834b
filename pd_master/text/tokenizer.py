"""Text to token ids, and what each id stands for. The methods may be slow, and are safe on any thread."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import tokenizers

from common.checkpoint import Checkpoint
from common.grammars import grammar_vocabulary
from pd_master.errors import invalid
from pd_master.text.detokenizer import Detokenizer

log = logging.getLogger(__name__)

_ALWAYS_ENCODED_CHARACTERS = 1 << 20  # `/tokenize` is also asked about texts that do not fit the context
_AMPLE_CHARACTERS_PER_TOKEN = 6
_CUT_WORD_TOKENS = 256  # a word that is cut short can take more tokens than the whole of it


class Quote(NamedTuple):
    """A prompt as `echo` repeats it."""

    text: str
    offsets: list[int]  # where each token starts in the text


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, pretrained: Any) -> None:
        self.vocab_size = checkpoint.vocab_size
        self.max_model_len = checkpoint.max_model_len
        self.eos_ids = checkpoint.eos_ids(pretrained)
        self.vocabulary = grammar_vocabulary(checkpoint, pretrained)
        # The wrapper changes this object's options at each call, which threads could not share.
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.special_ids = frozenset(i for i, token in self.backend.get_added_tokens_decoder().items() if token.special)
        if (size := self.backend.get_vocab_size()) > self.vocab_size:
            log.warning("the tokenizer has %d tokens and the model only %d; do they match?", size, self.vocab_size)

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        """A text that is far too long is refused from its beginning, since encoding it all could take gigabytes."""
        characters = max(_ALWAYS_ENCODED_CHARACTERS, _AMPLE_CHARACTERS_PER_TOKEN * self.max_model_len)
        while True:
            # Unlike `encode`, the batch forms release the GIL.
            (encoding,) = self.backend.encode_batch_fast([text[:characters]], add_special_tokens=add_special_tokens)
            if characters >= len(text):
                return tuple(encoding.ids)
            if len(encoding) > self.max_model_len + _CUT_WORD_TOKENS:
                problem = f"{len(text)} characters cannot fit the maximum context length of {self.max_model_len} tokens"
                raise invalid(field, problem, "context_length_exceeded")
            characters *= 2

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self.backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return text

    def quote(self, prompt: str | Sequence[int], *, add_special_tokens: bool) -> Quote:
        """A text comes back just as it was sent, without the special tokens that were added to it."""
        if isinstance(prompt, str):
            spans = self.backend.encode_batch([prompt], add_special_tokens=add_special_tokens)[0].offsets
            # A span may leave out its token's leading space, so each token starts where those before it end.
            ends = [0, *accumulate((end for _, end in spans), max)]
            return Quote(prompt, ends[:-1])
        detokenizer = Detokenizer(self.backend, [], frozenset())
        pieces = list(map(detokenizer.add, prompt))
        return Quote("".join(pieces) + detokenizer.flush(), [0, *accumulate(map(len, pieces))][:-1])

    def check_ids(self, token_ids: Sequence[int], field: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.vocab_size:
            raise invalid(field, f"token ids must be from 0 to {self.vocab_size - 1}")

    def token_bytes(self, token_id: int) -> bytes:
        return self.vocabulary.decode_bytes([token_id]) if self.vocabulary else self.decode([token_id]).encode()

    def token_text(self, token_id: int) -> str:
        """A token that is not whole characters is spelled as OpenAI does: `bytes:\\xe4\\xb8`."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def marker_id(self, marker: str) -> int | None:
        """The token for a marker such as `<think>`, if it is one that a grammar cannot spell as text."""
        token_id: int | None = self.backend.token_to_id(marker)
        return (
            token_id
            if token_id is not None and self.vocabulary and self.vocabulary.is_special_token(token_id)
            else None
        )
