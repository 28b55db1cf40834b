"""OpenAI's batch format: each line is a whole HTTP request with a `custom_id`, and each result is the whole reply."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from baton.client.api_client import ApiClient
from baton.client.errors import BatonError, TransientError
from baton.terminal.input_line import STREAM_FIELDS, InputLine, LineOutcome, Record

# A file may come from anyone, and its requests carry the user's key. So a line's `url` only selects one of these paths,
# and is never sent itself.
ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/generate",
    "/llm_generate",
    "/tokenize",
    "/detokenize",
    "/tokens",
)
_ROUTE_BY_URL = {url: route for route in ROUTES for url in (route, route.removeprefix("/v1"))}  # Azure omits the /v1
_FIELDS = "custom_id", "method", "url", "body"


@dataclass
class BatchFileLine(InputLine):
    line_number: int
    custom_id: str | int | None = None
    route: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @property
    def number(self) -> int:
        return self.line_number

    @property
    def model(self) -> Any:
        return self.body.get("model")

    def identity(self) -> list[Any]:
        return [self.custom_id, self.route, self.body]

    async def ask(self, server: ApiClient, model: str | None) -> LineOutcome:
        """The run's model is not filled in, since the server's first model need not be one for this route."""
        try:
            reply = await server.post(self.route, self.body)
        except BatonError as error:
            if isinstance(error, TransientError):
                raise
            return self.failure(str(error), "invalid_response")
        if reply.error is not None and reply.status == 401:
            raise reply.error
        # As at OpenAI, a refusal is a response like any other, and `error` is for a line that got none.
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        refusal = None if reply.error is None else str(reply.error)
        return LineOutcome(self._result(response, None), refusal, reply.ignored_fields)

    def failure(self, message: str, code: str) -> LineOutcome:
        return LineOutcome(self._result(None, {"code": code, "message": f"Line {self.number}: {message}"}), message)

    def _result(self, response: Record | None, error: Record | None) -> Record:
        result_id = f"batch_req_{uuid.uuid4().hex}"
        return {"id": result_id, "custom_id": self.custom_id, "response": response, "error": error}


def is_batch_request(fields: dict[str, Any]) -> bool:
    return bool(fields.keys() & {"url", "body"}) and not fields.keys() & {"prompt", "messages"}


def batch_lines(parsed: dict[int, dict[str, Any] | ValueError], model: str | None) -> list[BatchFileLine]:
    """`parsed` has each line's object, or why it has none, by its number. `model` is for bodies that name none."""
    lines, first_with_id = [], dict[str, int]()
    for number, fields in parsed.items():
        lines.append(line := BatchFileLine(number))
        try:
            if isinstance(fields, ValueError):
                raise fields
            custom_id = fields.get("custom_id")
            if type(custom_id) not in (str, int) or custom_id == "":
                raise ValueError('it needs a "custom_id", which is a text')
            # A duplicate's result gets no id, or a reader who looks results up by id would lose the first line's.
            if (first := first_with_id.setdefault(str(custom_id), number)) != number:
                raise ValueError(f'its "custom_id", {custom_id!r:.80}, is also that of line {first}')
            line.custom_id = custom_id
            line.route, line.body = _request(fields)
            if model is not None and line.model is None:
                line.body["model"] = model
        except ValueError as error:
            line.problem = str(error)
    return lines


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, body = fields.get("url"), fields.get("body")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError('its "method" must be POST')
    if not (isinstance(url, str) and url in _ROUTE_BY_URL):
        raise ValueError(f'its "url" must be one of {", ".join(ROUTES)}')
    if not isinstance(body, dict):
        raise ValueError('its "body" must be a JSON object')
    if stray := next((name for name in fields if name not in _FIELDS), None):
        raise ValueError(f'{stray!r:.80} is no field of a batch line; a request\'s fields go into "body"')
    return _ROUTE_BY_URL[url], {name: value for name, value in body.items() if name not in STREAM_FIELDS}
