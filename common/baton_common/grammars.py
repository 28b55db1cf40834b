"""Grammars, compiled by llguidance. The master compiles one to check it, and each node to follow it."""

import logging
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton_common.checkpoint import Checkpoint
from baton_common.errors import first_line

logger = logging.getLogger(__name__)

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error would quote the output so far
_MAX_REASON_CHARACTERS = 1000
_PLAIN_WORDS = {
    "NoExtension": "no text that the model can generate goes on to match it",
    "Failed to generate regex for": "a minimum or a maximum is too large",
}


class GrammarError(Exception):
    """The grammar is wrong, or too complex to follow."""


def grammar_vocabulary(checkpoint: Checkpoint, tokenizer: Any) -> LLTokenizer | None:
    """Building the vocabulary holds the GIL for up to a second, so a process does that before it serves anyone."""
    backend, eos_ids = tokenizer.backend_tokenizer, sorted(checkpoint.eos_ids(tokenizer))
    try:
        if not eos_ids:
            raise ValueError("the model has no EOS token")
        size = max(checkpoint.vocab_size, backend.get_vocab_size())
        return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=eos_ids)
    except ValueError as error:
        logger.warning("structured output will be refused: %s", first_line(error))
        return None


def compile_grammar(grammar: str, vocabulary: LLTokenizer | None) -> LLMatcher:
    """A matcher at the grammar's start. This is slow, and releases the GIL."""
    if vocabulary is None:
        raise GrammarError("this model's tokenizer cannot follow a grammar")
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    allowed_tokens(matcher)
    return matcher


def allowed_tokens(matcher: LLMatcher) -> bytes:
    """The mask of the tokens that may come next: one bit for each token id, lowest first."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        error = matcher.get_error()[:_MAX_REASON_CHARACTERS]
        plain = next((words for jargon, words in _PLAIN_WORDS.items() if jargon in error), None)
        raise GrammarError(plain or error.replace("<non-verbose/>", ""))
    return bits
