"""Turns the arguments of a call to the Python API into an HTTP request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]

_DEFAULT_MAX_TOKENS = 256  # the HTTP API's 16 would surprise, and without a limit a completion might never end


class Options(TypedDict, total=False):
    """Sampling options. Except for `json_schema`, each is the HTTP field of the same name. None means the default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    cache_salt: str | None
    priority: int | None
    backend_options: Mapping[str, Any] | None
    json_schema: Mapping[str, Any] | None


class ClientApiCall(NamedTuple):
    path: str
    body: dict[str, Any]


def completion_request(prompt: Prompt, options: Options) -> ClientApiCall:
    if not isinstance(prompt, str) and not (_is_list(prompt) and all(isinstance(each, int) for each in prompt)):
        raise TypeError("a prompt is a text or a list of ints; chat takes messages, and generate_batch several prompts")
    return ClientApiCall("/v1/completions", {"prompt": prompt, "max_tokens": _DEFAULT_MAX_TOKENS, **_fields(options)})


def chat_request(messages: str | Messages, options: Options) -> ClientApiCall:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return ClientApiCall("/v1/chat/completions", {"messages": turns, **_fields(options)})


def request_for(prompt: Any, options: Options) -> ClientApiCall:
    is_chat = _is_list(prompt) and all(isinstance(each, Mapping) for each in prompt)
    return chat_request(prompt, options) if is_chat else completion_request(prompt, options)


def encode(body: Mapping[str, Any]) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if _is_list(value):
            return list(value)  # type: ignore[call-overload]
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")

    return json.dumps(body, default=plain).encode()


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _fields(options: Options) -> dict[str, Any]:
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(f"there is no option {unknown[0]!r}; there are: {', '.join(Options.__annotations__)}")
    fields = {name: value for name, value in options.items() if value is not None}
    if "json_schema" in fields:
        fields["structured_outputs"] = {"json": fields.pop("json_schema")}
    return fields
