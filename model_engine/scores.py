"""Log-probabilities, as the model itself gives them: before any steering, temperature or cut-off."""

import numpy as np
from numpy.typing import NDArray

from common.messages import Score

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI says this instead


def score(logits: NDArray[np.float32], token_id: int, top_count: int) -> Score | None:
    """None if the logits describe no distribution. Among equals the lowest id comes first, as in a draw."""
    best = logits.max()
    if not np.isfinite(best):
        return None
    gaps = logits - best
    logprobs = np.maximum(gaps - np.log(np.exp(gaps).sum()), _LEAST_LOGPROB)
    top_ids = _likeliest(logits, min(top_count, len(logits))) if top_count else []
    return Score(float(logprobs[token_id]), tuple((top_id, float(logprobs[top_id])) for top_id in top_ids))


def _likeliest(logits: NDArray[np.float32], count: int) -> list[int]:
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    token_ids: list[int] = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return token_ids
