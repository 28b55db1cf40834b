"""Keeps each prompt's likeliest answers. Nothing can be said until all of them have ended."""

from collections.abc import AsyncIterator
from dataclasses import replace
from statistics import fmean

from pd_master.question import Delta, Question, by_choice


async def best_of(deltas: AsyncIterator[Delta], question: Question) -> AsyncIterator[Delta]:
    candidates = by_choice([delta async for delta in deltas])
    for prompt in range(len(question.prompts)):
        own = candidates[prompt * question.candidates : (prompt + 1) * question.candidates]
        ranked = sorted(own, key=_mean_logprob, reverse=True)[: question.choices]
        for index, answer in enumerate(ranked, prompt * question.choices):
            for delta in answer:
                yield replace(delta, index=index)


def _mean_logprob(answer: list[Delta]) -> float:
    sampled = [token.score.logprob for delta in answer if delta.token_ids for token in delta.scored if token.score]
    return fmean(sampled or [0])
