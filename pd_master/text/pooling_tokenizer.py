"""Tokenizes the texts of an embedding or rerank request, and cuts them as sentence-transformers does.

The library's own truncation is a setting of the tokenizer, which all requests share. So texts are tokenized without
special tokens, cut here, and then put between the special tokens that a probe has shown.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton_common.checkpoint.pooling import PoolingConfig
from baton_common.protocol.messages import PoolingText
from pd_master.errors import RequestError, invalid
from pd_master.text.tokenizer import Tokenizer

_MAX_REQUEST_TOKENS = 1 << 21  # a body does not bound them, since every pair repeats the query
_FOREIGN_IDS = (
    "They may be another tokenizer's: LangChain's OpenAIEmbeddings sends OpenAI's unless it is given "
    "check_embedding_ctx_length=False"
)


class LengthLimit(NamedTuple):
    tokens: int  # special tokens included
    truncates: bool  # or else a longer text is an error


class PoolingTokenizer:
    """The methods may be slow, and are safe on any thread. `field` names a text in errors, with `{}` for its index."""

    def __init__(self, tokenizer: Tokenizer, config: PoolingConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        probe = tokenizer.backend.encode("a", "a" if config.task == "rerank" else None)
        places = [[at for at, number in enumerate(probe.sequence_ids) if number == text] for text in (0, 1)]
        first, last = places[0], places[1] or places[0]
        # The special tokens before the first text, between the two of a pair, and after the last.
        self._before, self._after = tuple(probe.ids[: first[0]]), tuple(probe.ids[last[-1] + 1 :])
        self._between = tuple(probe.ids[first[-1] + 1 : last[0]])
        self._specials = len(self._before + self._between + self._after)
        # How far after the first text's end the second token type begins, if there is one.
        self._second_type_after = probe.type_ids.index(1) - first[-1] - 1 if 1 in probe.type_ids else None

    def encode(
        self, texts: Sequence[str], field: str, prompt_name: str | None, limit: LengthLimit, *, add_special_tokens: bool
    ) -> list[PoolingText]:
        prompt, pooled_from = self._prompt(prompt_name), 0
        if prompt and not self._config.include_prompt:
            pooled_from = len(self._before) * add_special_tokens + len(self._ids([prompt], limit)[0])
        encoded = self._ids([prompt + text for text in texts], limit)
        _check_total(sum(min(len(token_ids), limit.tokens) for token_ids in encoded), "input")
        return [
            self._text(token_ids, field.format(index), limit, add_special_tokens, pooled_from)
            for index, token_ids in enumerate(encoded)
        ]

    def take_ids(
        self, token_ids: Sequence[int], field: str, limit: LengthLimit, *, add_special_tokens: bool | None
    ) -> PoolingText:
        """Unless the client says whether to add special tokens, it must have: that tells our ids from others'."""
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._tokenizer.vocab_size:
            raise invalid(field, f"token ids must be from 0 to {self._tokenizer.vocab_size - 1}. {_FOREIGN_IDS}")
        if add_special_tokens is not None:
            return self._text(token_ids, field, limit, add_special_tokens)
        inner = token_ids[len(self._before) : len(token_ids) - len(self._after)]
        if (*self._before, *inner, *self._after) != tuple(token_ids):
            problem = "these token ids lack the special tokens that /tokenize adds, and add_special_tokens is not set"
            raise invalid(field, f"{problem}. {_FOREIGN_IDS}")
        return self._text(inner, field, limit, True)

    def encode_pairs(
        self, query: str, documents: Sequence[str], limit: LengthLimit, document_tokens: int | None
    ) -> list[PoolingText]:
        """Where a pair is too long, its longer text is cut first."""
        first, *seconds = self._ids([self._config.default_prompt + query, *documents], limit)
        room, pairs = self._room(limit, self._specials), []
        _check_total(sum(min(len(first) + len(each[:document_tokens]), room) for each in seconds), "documents")
        for index, whole in enumerate(seconds):
            second = whole[:document_tokens]
            if len(first) + len(second) > room and not limit.truncates:
                raise _too_long("query" if len(first) > room else f"documents[{index}]", "with the other text ", limit)
            kept_of_shorter = min(len(first), len(second), room // 2)
            kept = kept_of_shorter if len(first) <= len(second) else min(len(first), room - kept_of_shorter)
            token_ids = (*self._before, *first[:kept], *self._between, *second[: room - kept], *self._after)
            if not token_ids:
                raise invalid(f"documents[{index}]", "it is empty, and so is the query")
            gap = self._second_type_after
            pairs.append(PoolingText(token_ids, 0 if gap is None else len(self._before) + kept + gap))
        return pairs

    def _prompt(self, name: str | None) -> str:
        prompts = self._config.prompts
        if name is not None and name not in prompts:
            known = f"the prompts {', '.join(prompts)}" if prompts else "no prompts; put any prefix in the text itself"
            raise invalid("prompt_name", f"this model has {known}")
        return self._config.default_prompt if name is None else prompts[name]

    def _ids(self, texts: Sequence[str], limit: LengthLimit) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._config.lowercase else texts
        return self._tokenizer.encode_beginnings(texts, limit.tokens)

    def _text(
        self, token_ids: Sequence[int], field: str, limit: LengthLimit, add_special_tokens: bool, pooled_from: int = 0
    ) -> PoolingText:
        before, after = (self._before, self._after) if add_special_tokens else ((), ())
        room = self._room(limit, len(before) + len(after))
        if len(token_ids) > room and not limit.truncates:
            raise _too_long(field, "", limit)
        if len(framed := (*before, *token_ids[:room], *after)) <= pooled_from:
            raise invalid(field, "it leaves the model no token to embed")
        return PoolingText(framed, pooled_from=pooled_from)

    @staticmethod
    def _room(limit: LengthLimit, specials: int) -> int:
        if limit.tokens <= specials:
            field = "truncate_prompt_tokens" if limit.truncates else None
            raise invalid(field, f"{limit.tokens} tokens leave no room beside the model's {specials} special ones")
        return limit.tokens - specials


def _check_total(tokens: int, field: str) -> None:
    if tokens > _MAX_REQUEST_TOKENS:
        raise invalid(field, f"they come to {tokens:,} tokens, and a request may have {_MAX_REQUEST_TOKENS:,}")


def _too_long(field: str, qualifier: str, limit: LengthLimit) -> RequestError:
    problem = f"{qualifier}it exceeds the maximum context length of {limit.tokens} tokens"
    return invalid(field, f"{problem}; shorten it, or set truncate_prompt_tokens to -1", "context_length_exceeded")
