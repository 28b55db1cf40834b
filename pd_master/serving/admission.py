"""Opens a token log for each of a question's prompts, or says which limit the question passes."""

import secrets
from dataclasses import replace

from pd_master.errors import invalid
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.prompt import Prompt
from pd_master.serving.request import GenerationRequest
from pd_master.text.tokenizer import Tokenizer

MAX_ANSWERS = 2048
_MAX_ECHOED_ENTRIES = 4_000_000  # enough for a context of 128k with 20 alternatives
_MAX_RULES_BYTES = 16 << 20
_BYTES_PER_BIAS = 16


def open_logs(
    question: GenerationRequest, tokenizer: Tokenizer, context_tokens: int, session_id: str | None
) -> list[TokenLog]:
    _check_size(question)
    tokenizer.check_ids(list(question.stop_ids), "stop_token_ids")
    tokenizer.check_ids([token_id for token_id, _ in question.sampling.logit_bias], "logit_bias")
    stop_ids = question.stop_ids if question.ignore_eos else question.stop_ids | tokenizer.eos_ids
    logs = []
    for prompt in question.prompts:
        tokenizer.check_ids(prompt.token_ids, question.names.prompt)
        scored = prompt.echo is not None and question.sampling.top_logprobs is not None
        sampling = question.sampling if question.seeded else replace(question.sampling, seed=secrets.randbits(64))
        if question.candidates > question.choices:  # they are ranked by their scores
            sampling = replace(sampling, top_logprobs=sampling.top_logprobs or 0)
        log = TokenLog(
            prompt.token_ids,
            _max_length(question, prompt, context_tokens),
            sampling,
            stop_ids,
            question.cache_salt,
            open_ended=question.max_tokens is None,
            pending_logprobs=range(1, len(prompt.token_ids)) if scored else range(0),
            priority=question.priority,
            session_id=session_id,
            media_items=prompt.media_items,
            media=prompt.media,
            choices=question.candidates,
        )
        logs.append(log)
    return logs


def check_length(length: int, context: int, field: str, *, answered: bool = False) -> None:
    if length + answered > context:
        problem = f"{length} tokens leave no room for an answer in the maximum context length of {context}"
        raise invalid(field, problem, "context_length_exceeded")


def _check_size(question: GenerationRequest) -> None:
    """Each of these is a product of things that are within their own limits."""
    prompts, sampling = question.prompts, question.sampling
    if len(prompts) * question.candidates > MAX_ANSWERS:
        raise invalid("n", f"a request may have at most {MAX_ANSWERS} answers over all its prompts")
    echoed = sum(len(prompt.token_ids) for prompt in prompts if prompt.echo) * question.candidates
    if echoed * (1 + (sampling.top_logprobs or 0)) > _MAX_ECHOED_ENTRIES:
        raise invalid("echo", f"a reply may repeat at most {_MAX_ECHOED_ENTRIES} tokens and alternatives")
    texts = sampling.grammar or "", sampling.backend_options or ""
    if len(prompts) * (sum(map(len, texts)) + _BYTES_PER_BIAS * len(sampling.logit_bias)) > _MAX_RULES_BYTES:
        problem = "too many prompts for a grammar, a logit_bias or backend_options of this size"
        raise invalid(question.names.prompt, problem)


def _max_length(question: GenerationRequest, prompt: Prompt, context: int) -> int:
    length, names = len(prompt.token_ids), question.names
    if length == 0:
        raise invalid(names.prompt, "there is no token to continue from")
    check_length(length, context, names.prompt, answered=question.max_tokens != 0)
    max_tokens = context - length if question.max_tokens is None else question.max_tokens
    if length + max_tokens > context:
        problem = f"the maximum context length is {context}, so at most {context - length} can follow this prompt"
        raise invalid(names.max_tokens, problem, "context_length_exceeded")
    if question.sampling.min_tokens > max_tokens:
        raise invalid("min_tokens", f"it is more than the {max_tokens} tokens that the answer may have")
    return length + max_tokens
