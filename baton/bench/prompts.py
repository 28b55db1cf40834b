"""Random prompts of a given length, in a form that a server takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from baton.bench.workload import BenchRequest

# Each is one token in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country problem hand part "
    "place case week company system program question work number night point home water room mother area money story "
    "fact month book eye job word side kind head house friend hour game line end law car city name team idea body"
)


@dataclass(frozen=True)
class PromptForm:
    name: str
    pieces: Sequence[int] | Sequence[str]
    path: str = "/v1/completions"

    def prompt_for(self, request: BenchRequest, salt: str) -> dict[str, Any]:
        """Blocks are equal only under one salt, so no cache helps from one run to the next."""
        pieces: list[Any] = []
        for block in request.blocks[: -(-request.prompt_tokens // max(1, request.block_tokens))]:
            pieces += random.Random(f"{salt} {block}").choices(self.pieces, k=request.block_tokens)
        pieces += random.choices(self.pieces, k=max(0, request.prompt_tokens - len(pieces)))
        return self._fields(pieces[: request.prompt_tokens])

    def sample(self) -> dict[str, Any]:
        """With the highest id, which a small vocabulary refuses."""
        return self._fields([*random.choices(self.pieces, k=31), self.pieces[-1]])

    def _fields(self, pieces: list[Any]) -> dict[str, Any]:
        prompt = " ".join(pieces) if isinstance(pieces[0], str) else pieces
        return {"messages": [{"role": "user", "content": prompt}]} if "chat" in self.path else {"prompt": prompt}


# The most exact comes first.
FORMS = (
    PromptForm("token ids", range(1000, 32000)),
    PromptForm("low token ids", range(3, 256)),
    PromptForm("words", _WORDS.split()),
    PromptForm("chat words", _WORDS.split(), "/v1/chat/completions"),
)
