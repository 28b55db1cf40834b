"""Keeps each prompt's likeliest answers. Nothing can be said until all of them have ended."""

from dataclasses import replace
from statistics import fmean

from pd_master.question import Bursts, Delta, Question, by_choice


async def best_of(bursts: Bursts, question: Question) -> Bursts:
    candidates = by_choice([delta async for burst in bursts for delta in burst])
    for prompt in range(len(question.prompts)):
        own = candidates[prompt * question.candidates : (prompt + 1) * question.candidates]
        ranked = sorted(own, key=_mean_logprob, reverse=True)[: question.choices]
        for index, answer in enumerate(ranked, prompt * question.choices):
            yield [replace(delta, index=index) for delta in answer]


def _mean_logprob(answer: list[Delta]) -> float:
    sampled = [token.score.logprob for delta in answer if delta.token_ids for token in delta.scored if token.score]
    return fmean(sampled or [0])
