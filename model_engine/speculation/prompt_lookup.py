"""N-gram drafting: proposes that a sequence goes on as it did when it last ended in the same tokens.

The longer that match, the better the draft. How much better depends on the text, so each sequence keeps count of how
often a match of each length has been right. It counts the drafts that no step tried too, which is how it notices that
the model has begun to copy.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, cycle
from weakref import WeakKeyDictionary

from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.speculator import DraftToken, StepYield

# The prior chance of acceptance after a match of one token, of two, and so on; the last is for all longer ones.
_FIRST_CHANCES = (0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)
_LEARNING_RATE = 0.125
_LONGEST_MATCH = 32  # a longer one would hardly ever be a different one


class PromptLookup:
    def __init__(self) -> None:
        self._lookups = WeakKeyDictionary[Sequence, _NgramMatcher]()

    def draft(self, rooms: Mapping[Sequence, int], step: StepYield) -> Mapping[Sequence, Iterable[DraftToken]]:
        return {sequence: self._lookup_of(sequence).draft_tokens(sequence.token_ids) for sequence in rooms}

    def _lookup_of(self, sequence: Sequence) -> "_NgramMatcher":
        if sequence not in self._lookups:
            self._lookups[sequence] = _NgramMatcher()
        return self._lookups[sequence]


class _NgramMatcher:
    def __init__(self) -> None:
        self._log = ""  # a character for each token, since a string is quick to search
        self._match = 0  # how many of the last tokens have been seen before
        self._continuation = ""  # what came after them then
        self._chances = list(_FIRST_CHANCES)

    def draft_tokens(self, token_ids: list[int]) -> Iterator[DraftToken]:
        new_tokens = "".join(map(chr, token_ids[len(self._log) :]))
        self._learn(new_tokens)
        self._log += new_tokens
        self._search()
        return self._follow()

    def _learn(self, new_tokens: str) -> None:
        for kind, drafted, token in zip(self._kinds(), cycle(self._continuation), new_tokens, strict=False):
            self._chances[kind] += _LEARNING_RATE * ((drafted == token) - self._chances[kind])
            if drafted != token:
                return

    def _search(self) -> None:
        log, self._match, end = self._log, 0, len(self._log) - 1
        while self._match < _LONGEST_MATCH and (start := log.rfind(log[-self._match - 1 :], 0, end)) >= 0:
            self._match += 1
            end = start + self._match
        self._continuation = log[end : end + _LONGEST_MATCH] if self._match else ""

    def _follow(self) -> Iterator[DraftToken]:
        """Yields the continuation. One that runs into the end of the log is a loop, and so repeats."""
        chance = 1.0
        for kind, token in zip(self._kinds(), cycle(self._continuation), strict=False):
            chance *= self._chances[kind]
            yield DraftToken(ord(token), chance)

    def _kinds(self) -> Iterator[int]:
        """Yields the index into the chances for each draft token in turn: a right one makes the match one longer."""
        return (min(match, len(self._chances)) - 1 for match in count(self._match))
