"""Refuses a request that needs more than the nodes declare or the operator allows."""

import json
from collections.abc import Iterator, Sequence, Set
from typing import Any

from baton_common.protocol.messages import Capability, NodeInfo
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import invalid, unavailable
from pd_master.serving.request import GenerationRequest

_MAX_OPTIONS_CHARACTERS = 1 << 16


def require_nodes(registry: NodeRegistry) -> None:
    if missing := registry.missing_roles:
        raise unavailable(f"The cluster has no {' node and no '.join(missing)} node.")


def require_capabilities(request: GenerationRequest, nodes: Sequence[NodeInfo]) -> None:
    """Every node must be able to serve the request, since a failover can send it to any of them."""
    for capability, field, what in _needed_abilities(request):
        if lacking := next((node for node in nodes if capability not in node.capabilities), None):
            raise invalid(field, f"the {lacking.fingerprint.backend} backend has no {what}", "unsupported_parameter")


def _needed_abilities(request: GenerationRequest) -> Iterator[tuple[Capability, str, str]]:
    """Yields each ability, the field that asks for it, and what an error calls it."""
    sampling = request.sampling
    if sampling.top_logprobs is not None:
        yield "logprobs", "logprobs", "logprobs"
        if any(prompt.echo for prompt in request.prompts):
            yield "prompt_logprobs", "echo", "logprobs for a prompt"
    if request.best_of > request.n:
        yield "logprobs", "best_of", "logprobs to rank answers by"
    if sampling.grammar is not None:
        yield "grammars", request.field_names.grammar, "structured output"
    for field, neutral in (("repetition_penalty", 1), ("presence_penalty", 0), ("frequency_penalty", 0)):
        if getattr(sampling, field) != neutral:
            yield "penalties", field, "penalties"
    if request.seeded and not sampling.greedy:
        yield "seeds", "seed", "support for seeds with the options that it was started with"
    if any(prompt.media_items for prompt in request.prompts):
        yield "media", request.field_names.prompt, "pictures, video or sound"
    if sampling.backend_options is not None:
        yield "backend_options", "backend_options", "options of its own"


def encode_backend_options(options: dict[str, Any]) -> str | None:
    try:
        text = json.dumps(options, allow_nan=False)
    except ValueError:
        raise invalid("backend_options", "a number in it is too large") from None
    if len(text) > _MAX_OPTIONS_CHARACTERS:
        raise invalid("backend_options", f"it may have at most {_MAX_OPTIONS_CHARACTERS} characters")
    return text if options else None


def check_backend_options(encoded: str | None, allowed: Set[str]) -> None:
    """These go to an external engine unread. Some reach files or other hosts, so the operator must allow each."""
    if others := sorted(json.loads(encoded or "{}").keys() - allowed):
        problem = f"{others[0]!r:.100} is not among this server's --allowed-backend-options"
        raise invalid("backend_options", problem, "unsupported_parameter")
