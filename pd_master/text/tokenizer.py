"""Text to token ids, and what each id stands for. The methods may be slow, and are safe on any thread."""

import logging
import secrets
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from baton_common.checkpoint import Checkpoint
from baton_common.grammars import grammar_vocabulary
from baton_common.protocol.messages import MediaItem
from pd_master.errors import invalid
from pd_master.media.attachment import ProcessedMedia
from pd_master.text.detokenizer import Detokenizer

logger = logging.getLogger(__name__)

_ALWAYS_ENCODED_CHARACTERS = 1 << 20  # `/tokenize` is also asked about texts that do not fit the context
_AMPLE_CHARACTERS_PER_TOKEN = 6
_CUT_WORD_TOKENS = 256  # a word that is cut short can take more tokens than the whole of it


def random_mark() -> str:
    """Returns a string that no client can guess. It is all digits, which no escaping or normalization changes."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


# Either mark, put inside the spelling of an added token, keeps it from being tokenized as that token. `AS_TEXT` is gone
# before the text is split into words, so the spelling gets the ids of ordinary text. `_CUT` ends a word.
AS_TEXT, _CUT = random_mark(), random_mark()


class PromptEcho(NamedTuple):
    """A prompt's text, as the `echo` option repeats it."""

    text: str
    offsets: list[int]  # where each token starts in the text


class TokenizedPrompt(NamedTuple):
    token_ids: tuple[int, ...]
    echo: PromptEcho | None = None  # if set, the text of each choice starts with it
    media_items: tuple[MediaItem, ...] = ()
    media: tuple[ProcessedMedia, ...] = ()  # the data of each media item


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, pretrained: Any) -> None:
        self.vocab_size = checkpoint.vocab_size
        self.max_model_len = checkpoint.max_model_len
        self.eos_ids = checkpoint.eos_ids(pretrained)
        self.vocabulary = None if checkpoint.pooling else grammar_vocabulary(checkpoint, pretrained)
        # The `transformers` wrapper changes this object's options at each call, so threads use the object directly.
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        _install_marks(self.backend)
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._added_in = cache(
            lambda text: [i for i, token in self.added_tokens.items() if token in text]
        )  # a few texts
        if (size := self.backend.get_vocab_size()) > self.vocab_size:
            logger.warning("the tokenizer has %d tokens and the model only %d; do they match?", size, self.vocab_size)

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        self.check_fits(text, field, _ALWAYS_ENCODED_CHARACTERS)
        token_ids = self._encode(text, add_special_tokens)
        if AS_TEXT in text:  # some vocabularies find their added tokens in ordinary text too
            cut = self._encode(text.replace(AS_TEXT, _CUT), add_special_tokens)
            if self._added_among(cut) != self._added_among(token_ids):
                return tuple(cut)
        return tuple(token_ids)

    def encode_beginnings(self, texts: Sequence[str], tokens: int) -> list[list[int]]:
        """Each text's ids, without special tokens. Of a text that has more than `tokens`, the last may be missing."""
        encoded: dict[int, list[int]] = {}
        enough = tokens + _CUT_WORD_TOKENS
        characters = _AMPLE_CHARACTERS_PER_TOKEN * enough
        while pending := [index for index in range(len(texts)) if index not in encoded]:
            beginnings = [texts[index][:characters] for index in pending]
            encodings = self.backend.encode_batch_fast(beginnings, add_special_tokens=False)
            for index, encoding in zip(pending, encodings, strict=True):
                if len(texts[index]) <= characters or len(encoding) > enough:
                    encoded[index] = encoding.ids
            characters *= 4
        return [encoded[index] for index in range(len(texts))]

    def check_fits(self, text: str, field: str, allowed_characters: int = 0) -> None:
        """Refuses a far too long text by encoding only a prefix, since encoding it all takes seconds and gigabytes."""
        characters = max(allowed_characters, _AMPLE_CHARACTERS_PER_TOKEN * self.max_model_len)
        while characters < len(text):
            if len(self._encode(text[:characters], False)) > self.max_model_len + _CUT_WORD_TOKENS:
                problem = f"{len(text)} characters cannot fit the maximum context length of {self.max_model_len} tokens"
                raise invalid(field, problem, "context_length_exceeded")
            characters *= 2

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self.backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return text

    def echo(self, prompt: str | Sequence[int], *, add_special_tokens: bool) -> PromptEcho:
        """A text prompt is echoed just as it was sent, without the special tokens that were added to it."""
        if isinstance(prompt, str):
            offsets = self.backend.encode_batch([prompt], add_special_tokens=add_special_tokens)[0].offsets
            # A token's offsets may leave out its leading space, so it is taken to start where those before it end.
            ends = [0, *accumulate((end for _, end in offsets), max)]
            return PromptEcho(prompt, ends[:-1])
        detokenizer = Detokenizer(self.backend, [], frozenset())
        fragments = list(map(detokenizer.add, prompt))
        return PromptEcho("".join(fragments) + detokenizer.flush(), [0, *accumulate(map(len, fragments))][:-1])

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

    def special_ids_in(self, markup: str) -> frozenset[int]:
        return self.special_ids.intersection(self._added_in(markup))

    def marker_ids(self, markup: str) -> dict[str, int]:
        """Returns the tokens in some markup, such as `<think>`, that a grammar does not match as text."""
        vocabulary = self.vocabulary
        return {
            self.added_tokens[i]: i for i in self._added_in(markup) if vocabulary and vocabulary.is_special_token(i)
        }

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """This uses a batch method since those release the GIL, and the backend's `encode` does not."""
        token_ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def _added_among(self, token_ids: list[int]) -> list[int]:
        return [token_id for token_id in token_ids if token_id in self.added_tokens]


def _install_marks(backend: tokenizers.Tokenizer) -> None:
    """Makes the backend drop `AS_TEXT` while it normalizes, and split words at `_CUT`."""
    backend.normalizer = normalizers.Sequence([normalizers.Replace(AS_TEXT, ""), *filter(None, [backend.normalizer])])
    cutting = pre_tokenizers.Split(_CUT, "removed")
    backend.pre_tokenizer = pre_tokenizers.Sequence([cutting, *filter(None, [backend.pre_tokenizer])])
