"""A request that a model serves, from its first byte to its log line."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from baton_common.checkpoint.pooling import Task
from baton_common.net.race import race
from pd_master.api.bodies import JsonBody, body_limit_bytes, in_thread, parse_body, read_body, wait_for_disconnect
from pd_master.api.fields.unsupported import ignored_fields_header
from pd_master.api.handover import Handover, KeptRequest
from pd_master.api.middleware import MAX_ID_CHARACTERS, tenant_of
from pd_master.api.responses import Json, error_body, error_response
from pd_master.errors import RequestError
from pd_master.observability.monitor import RequestStatsRecorder
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.held_streams import StreamFinder
from pd_master.serving.models import ServedModel, ServedModels
from pd_master.serving.service import InFlightRequests

Body = TypeVar("Body", bound=JsonBody)


@dataclass(frozen=True)
class Serving:
    models: ServedModels
    monitor: RequestStatsRecorder
    in_flight: InFlightRequests
    finder: StreamFinder
    handover: Handover | None = None


class RequestHandler(Response, ABC):
    """Does all of a request's work inside the response, where it can notice at once that the client has left."""

    def __init__(self, serving: Serving, request: Request) -> None:
        super().__init__()
        self.models, self.request, self.tenant = serving.models, request, tenant_of(request)
        self._monitor, self._in_flight = serving.monitor, serving.in_flight
        self._handover = serving.handover
        self.kept: KeptRequest | None = None
        self.outlives_client = False
        self._held = ExitStack()
        self._ignored_header: dict[str, str] = {}
        session_id = request.headers.get("x-session-id", "")[:MAX_ID_CHARACTERS] or None
        route, arrived_at = request.scope["path"], monotonic()
        self.trace = RequestTrace(request.state.request_id, session_id, route, arrived_at, tenant=self.tenant.name)
        self.trace.traceparent = request.headers.get("traceparent", "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._monitor.begin(self.trace)
        try:
            data = await read_body(self.request, body_limit_bytes(self.models.takes_media))
            self.kept = self._handover.keep(scope, data) if self._handover else None
            with self._in_flight.track(), self.tenant.admit(), self._held:
                await race(self.respond(data, send), self._wait_until_abandoned(receive))
        except (ClientDisconnect, asyncio.CancelledError):  # the client has left, or the server is stopping
            pass
        except RequestError as error:
            self.record(error)
            await error_response(error, self.error_body(error), self.reply_headers())(scope, receive, send)
        except Exception:
            self.trace.outcome = "error"
            raise
        finally:
            if self.kept:
                self.kept.release()
            self.tenant.charge(self.trace.completion_tokens)
            self._monitor.end(self.trace, monotonic())

    @abstractmethod
    async def respond(self, data: bytes, send: Send) -> None: ...

    def error_body(self, error: RequestError) -> Json:
        return error_body(error)

    async def parse(self, data: bytes, schema: type[Body]) -> Body:
        def work() -> Body:
            body = parse_body(data, schema, self.models.max_model_len)
            self._ignored_header = ignored_fields_header(body)
            return body

        return await in_thread(len(data), work)

    async def use_model(self, name: str | None, task: Task = "generate") -> ServedModel:
        """A drain of the model waits for this request from now on."""
        await self.models.wait_for_rejoin(name)
        model = self.models.for_task(name, task)
        self._held.enter_context(model.in_flight.track())
        self.trace.model = model.name
        return model

    def reply_headers(self) -> dict[str, str]:
        return self._ignored_header | self.tenant.limit_headers()

    async def send_json(self, content: str, send: Send) -> None:
        reply = Response(content, 200, self.reply_headers(), "application/json")
        await reply(self.request.scope, self.request.receive, send)

    def record(self, error: RequestError) -> None:
        self.trace.outcome = "error" if error.status >= 500 else "rejected"
        self.trace.error_code = error.code

    async def _wait_until_abandoned(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        if self.outlives_client:
            if self.kept:
                self.kept.release()
            await asyncio.Event().wait()
