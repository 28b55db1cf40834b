"""What a question needs of an engine, against what the nodes declare and the operator allows."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from baton_common.protocol.messages import Ability, NodeInfo
from pd_master.errors import invalid
from pd_master.serving.request import GenerationRequest

_MAX_OPTIONS_CHARACTERS = 1 << 16


def require_abilities(question: GenerationRequest, nodes: Sequence[NodeInfo]) -> None:
    """Of every node, since any may have to continue the answer."""
    for ability, field, what in _needs(question):
        if lacking := next((node for node in nodes if ability not in node.abilities), None):
            raise invalid(field, f"the {lacking.fingerprint.backend} back end has no {what}", "unsupported_parameter")


def _needs(question: GenerationRequest) -> Iterator[tuple[Ability, str, str]]:
    """Each with the field that asks for it, and its name in an error."""
    sampling = question.sampling
    if sampling.top_logprobs is not None:
        yield "logprobs", "logprobs", "logprobs"
        if any(prompt.echo for prompt in question.prompts):
            yield "prompt_logprobs", "echo", "logprobs for a prompt"
    if question.candidates > question.choices:
        yield "logprobs", "best_of", "logprobs to rank answers by"
    if sampling.grammar is not None:
        yield "grammars", question.names.grammar, "structured output"
    for field, neutral in (("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)):
        if getattr(sampling, field) != neutral:
            yield "penalties", field, "penalties"
    if question.seeded and not sampling.greedy:
        yield "seeds", "seed", "seeds, as it was started"
    if any(prompt.media_items for prompt in question.prompts):
        yield "media", question.names.prompt, "pictures, video or sound"
    if sampling.backend_options is not None:
        yield "backend_options", "backend_options", "options of its own"


class BackendOptions:
    """Fields that go to the engine unread. Some reach files or other hosts, so the operator names each."""

    def __init__(self, allowed: str | None) -> None:
        self._allowed = {name.strip() for name in (allowed or "").split(",")} - {""}

    @staticmethod
    def encode(options: dict[str, Any]) -> str | None:
        try:
            text = json.dumps(options, allow_nan=False)
        except ValueError:
            raise invalid("backend_options", "a number in it is too large") from None
        if len(text) > _MAX_OPTIONS_CHARACTERS:
            raise invalid("backend_options", f"it may have at most {_MAX_OPTIONS_CHARACTERS} characters")
        return text if options else None

    def check(self, encoded: str | None) -> None:
        if others := sorted(json.loads(encoded or "{}").keys() - self._allowed):
            problem = f"{others[0]!r:.100} is not among this server's --allowed-backend-options"
            raise invalid("backend_options", problem, "unsupported_parameter")
