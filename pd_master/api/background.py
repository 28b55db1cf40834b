"""Background responses: they run on when their client leaves, and when their master dies.

The master that runs one leaves a record with a few nodes: the request, and the response as far as it has got. Any other
master answers from that record. If the first is gone, the other runs the request again from the tokens that the nodes
hold, which gives the same events under the same numbers. A cancellation reaches the first through the record too.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from baton_common.protocol.messages import HeldStream, KeepResponseCommand, ResponseStage
from pd_master.api.bodies import MAX_BODY_BYTES, in_thread, parse_json
from pd_master.api.dialects.responses_reply import ResponsesFormatter
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.event_ids import diverged, stream_key
from pd_master.api.responses import Json, encode_json, encode_json_in_slices
from pd_master.errors import invalid
from pd_master.serving.held_streams import NodeAnswer, StreamFinder
from pd_master.serving.request import DeltaBatches

_CHECK_S = 2.0
_EVENTS_PER_WRITE = 256


def response_key(tenant: str, response_id: str) -> str:
    return stream_key(tenant, response_id)


def record_body(data: bytes, body: ResponsesRequest) -> str:
    """The digest of a body as it was sent, and then its JSON with the stored items that it refers to."""
    known = {name: value for name, value in json.loads(data).items() if name not in (body.model_extra or ())}
    try:
        return f"{stream_key(data)} {json.dumps(known | {'input': body.given_items}, allow_nan=False)}"
    except ValueError:
        raise invalid(None, "A number in the body is too large.") from None


def recorded_json(text: str) -> str:
    return text.partition(" ")[2]


@dataclass(frozen=True)
class BackgroundRecord:
    answers: list[NodeAnswer]
    held: HeldStream  # the answer with the latest stage

    @property
    def is_orphan(self) -> bool:
        return self.held.stage is ResponseStage.RUNNING and not self.is_elsewhere

    @property
    def is_elsewhere(self) -> bool:
        """Whether another master, which still lives, runs it or has stored it."""
        return any(answer.held.runs_elsewhere for answer in self.answers)

    async def response(self) -> Json:
        return dict(await in_thread(len(self.held.response), parse_json, self.held.response))


class BackgroundRun:
    """One response that this master is generating. Its events are numbered by their place in the list."""

    def __init__(self, reply: ResponsesFormatter, *, with_ids: bool) -> None:
        self.reply = reply
        self.cancelled, self.ended = asyncio.Event(), asyncio.Event()
        self.is_deleted = False
        # On an inexact engine: the last event that the client who took the response over has from the earlier master.
        self.seen_by_client: int | None = None
        self._replayed_events: int | None = None  # how many came before the first token that was sampled anew
        self._with_ids = with_ids
        self._frames: list[str] = []
        self._changed = asyncio.Event()
        self.add(reply.first_events())

    async def generate(self, batches: DeltaBatches) -> None:
        async for batch in batches:
            if self._replayed_events is None and self.reply.trace.first_token_at is not None:
                self._replayed_events = len(self._frames)
            self.add(event for delta in batch for event in self.reply.events(delta))

    def add(self, events: Iterable[Json], *, numbered: bool = True) -> None:
        for event in events:
            event_id = f"id: {self.reply.id}:{len(self._frames)}\n" if numbered and self._with_ids else ""
            self._frames.append(event_id + self.reply.frame(event, encode_json(event)))
        self._wake()

    def end(self) -> None:
        self.ended.set()
        self._wake()

    async def follow(self, after: int, keep_alive_s: float) -> AsyncIterator[str]:
        """A silence is filled with comments, since an event would change the numbers of those after it."""
        sent, is_checked = after + 1, after == self.seen_by_client
        while sent < len(self._frames) or not self.ended.is_set():
            if is_checked and self._replayed_events is not None and self._replayed_events <= after:
                error = {"type": "error", **self.reply.error_body(diverged("starting_after"))}
                yield self.reply.frame(error, encode_json(error))
                return
            if frames := self._frames[sent : sent + _EVENTS_PER_WRITE]:
                sent += len(frames)
                yield "".join(frames)
                continue
            try:
                await asyncio.wait_for(self._changed.wait(), keep_alive_s)
            except TimeoutError:
                yield ": in progress\n\n"

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class BackgroundResponses:
    def __init__(self, finder: StreamFinder) -> None:
        self.runs: dict[str, BackgroundRun] = {}  # by key
        self._finder = finder

    async def find(self, key: str, *, whole: bool = False) -> BackgroundRecord | None:
        return _latest_record(await self._finder.find(key, whole=whole))

    async def keep(
        self, key: str, stage: ResponseStage, response: Json, body: str = "", earlier: BackgroundRecord | None = None
    ) -> None:
        """What is too large for a record is known only to this master."""
        text = await asyncio.to_thread(encode_json_in_slices, response)
        if len(text) + len(body) <= MAX_BODY_BYTES:
            self._finder.keep(KeepResponseCommand(key, stage, text, body), earlier.answers if earlier else ())

    async def check(self, key: str, run: BackgroundRun) -> BackgroundRecord | None:
        """Notices a cancellation at another master."""
        answers = await self._finder.find(key, whole=False)
        _note_stages(run, answers)
        return _latest_record(answers)

    async def watch(self, key: str, run: BackgroundRun, body: str | None) -> NoReturn:
        """Does so regularly. The owner, which gives the `body`, also replaces the copies that are lost with nodes."""
        while True:
            await asyncio.sleep(_CHECK_S)
            if body is None:
                await self.check(key, run)
                continue
            _note_stages(run, answers := await self._finder.ask_keepers(key))
            if any(answer.held.stage is None for answer in answers):
                await self.keep(key, ResponseStage.RUNNING, run.reply.in_progress(), body)

    @contextmanager
    def running(self, key: str, run: BackgroundRun) -> Iterator[None]:
        self.runs[key] = run
        try:
            yield
        finally:
            run.end()
            if self.runs.get(key) is run:
                del self.runs[key]


def _latest_record(answers: list[NodeAnswer]) -> BackgroundRecord | None:
    held = max((each.held for each in answers), key=lambda each: each.stage or 0, default=None)
    return None if held is None or held.stage in (None, ResponseStage.DELETED) else BackgroundRecord(answers, held)


def _note_stages(run: BackgroundRun, answers: list[NodeAnswer]) -> None:
    stages = {answer.held.stage for answer in answers}
    run.is_deleted |= ResponseStage.DELETED in stages
    if run.is_deleted or ResponseStage.CANCELLED in stages:
        run.cancelled.set()
