"""`baton generate --input`: runs a file of prompts. However the run ends, every finished result is written out."""

import asyncio
import json
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton import BatonError, Result
from baton.client.answers import final_result, stream_request
from baton.client.api_client import ApiClient
from baton.client.batches import ClientRetrier, run_all
from baton.client.errors import TransientError
from baton.client.options import request_for
from baton.terminal.output_file import Record, ResultFileWriter
from baton.terminal.prompts import PromptFileLine
from baton.terminal.text import warn
from baton_common.net.race import race

_FIELDS = "text", "finish_reason", "prompt_tokens", "completion_tokens"
_MODELS_PATH = "/v1/models"
_SAME_FOR_EVERY_LINE = 401, 404  # the server has come back with another key or model
_PROBES_IN_TIMEOUT, _LONGEST_PROBE_S = 4, 30.0
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class StdoutResultWriter:
    """Prints results to standard output in the input's order, so that the two can be laid side by side."""

    how_to_resume = "With --output FILE, a run can be resumed."

    def __init__(self, lines: list[PromptFileLine]) -> None:
        self._unprinted = deque(lines)
        self._held: dict[int, Record] = {}  # results that wait for an earlier line to finish
        self.count, self.total = 0, len(lines)

    def begin(self, model: str | None) -> list[PromptFileLine]:
        return list(self._unprinted)

    def add(self, line: PromptFileLine, outcome: Record) -> None:
        self._held[line.number] = line.labels | outcome
        self.count += 1
        while self._unprinted and self._unprinted[0].number in self._held:
            self._print(self._unprinted.popleft().number)

    def close(self) -> None:
        for number in sorted(self._held):
            self._print(number)

    def _print(self, number: int) -> None:
        print(json.dumps(self._held.pop(number)), flush=True)


def run_batch(
    server: ApiClient, model: str | None, output: ResultFileWriter | StdoutResultWriter, retry_timeout_s: float
) -> int:
    """Runs every line that has no result yet, closes `output`, and returns the exit status."""

    async def run() -> int:
        batch = _PromptFileRun(server, output, retry_timeout_s)
        with _stop_signals() as signals:
            try:
                return await race(batch.run(model), _watch_server(server, retry_timeout_s), _until_stopped(signals))
            finally:
                output.close()
                if 0 < output.count < output.total:
                    warn(f"Stopped with {output.count} of {output.total} lines done. {output.how_to_resume}")

    return asyncio.run(run())


class _PromptFileRun:
    def __init__(
        self, server: ApiClient, output: ResultFileWriter | StdoutResultWriter, retry_timeout_s: float
    ) -> None:
        self._server = server
        self._output = output
        self._retry_timeout_s = retry_timeout_s
        self._retrier = ClientRetrier(retry_timeout_s, lambda error: warn(f"{error} Trying again."))
        self._failed = 0

    async def run(self, model: str | None) -> int:
        served, output = await self._served_model(), self._output
        model = model or served  # pinned in each request, in case the server restarts with another model
        lines = output.begin(model)
        if output.count:
            warn(f"{output.count} of {output.total} lines have their answers already.")
        with _progress(hidden=isinstance(output, StdoutResultWriter) and sys.stdout.isatty()) as progress:
            bar = progress.add_task("Generating", total=output.total, completed=output.count)

            def on_end(index: int, outcome: Result | BatonError) -> None:
                output.add(lines[index], self._record_of(lines[index], outcome))
                progress.advance(bar)

            await run_all((partial(self._generate, model, line) for line in lines), self._retrier, on_end)
        if self._failed:
            warn(f"{self._failed} of {output.total} lines failed.")
        return 1 if self._failed else 0

    async def _served_model(self) -> str | None:
        try:
            listing = await self._server.get(_MODELS_PATH)
        except TransientError as error:
            if error.status is None:  # nothing has ever answered there, so the URL may be wrong
                raise
            listing = await self._retrier.run(partial(self._server.get, _MODELS_PATH))
        match listing:
            case {"data": [{"id": str(name)}, *_]}:
                return name
        return None

    async def _generate(self, model: str | None, line: PromptFileLine) -> Result:
        if line.problem is not None:
            raise BatonError(line.problem)
        return await final_result(stream_request(self._server, model, request_for(line.prompt, line.options)))

    def _record_of(self, line: PromptFileLine, outcome: Result | BatonError) -> Record:
        """The output record for a line. A failure of the server is raised, so that it is not saved as a result."""
        if isinstance(outcome, Result):
            return {name: getattr(outcome, name) for name in _FIELDS}
        if isinstance(outcome, TransientError):
            _give_up(str(outcome), self._retry_timeout_s)
        if outcome.status in _SAME_FOR_EVERY_LINE:
            raise outcome
        self._failed += 1
        warn(f"line {line.number}: {outcome}")
        return {"error": str(outcome)}


async def _watch_server(server: ApiClient, timeout_s: float) -> NoReturn:
    """Raises when the server stops answering probes. A request may queue for any time, so its delay proves nothing.

    It counts probes and not seconds, since this process too may be held up, as by a pager or by Ctrl-Z.
    """
    missed, interval_s = 0, min(max(1.0, timeout_s / _PROBES_IN_TIMEOUT), _LONGEST_PROBE_S)
    while missed * interval_s <= timeout_s:
        has_replied, _ = await asyncio.gather(_replies_within(server, interval_s), asyncio.sleep(interval_s))
        missed = 0 if has_replied else missed + 1
    _give_up(f"The server at {server.url} does not answer.", timeout_s)


async def _replies_within(server: ApiClient, timeout_s: float) -> bool:
    try:
        await asyncio.wait_for(server.get(_MODELS_PATH), timeout_s)
    except TimeoutError:
        return False
    except BatonError as error:
        return error.status is not None
    return True


def _give_up(reason: str, timeout_s: float) -> NoReturn:
    raise BatonError(f"{reason} Gave up after {timeout_s:g} s; see --retry-timeout.")


@contextmanager
def _stop_signals() -> Iterator[asyncio.Queue[int]]:
    """Queues the first stop signal. A second kills a run that is blocked on output. Ignored signals stay ignored."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    caught = [number for number, handler in handlers.items() if handler != signal.SIG_IGN]

    def catch(number: int, _: object) -> None:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(signals.put_nowait, number)

    for number in caught:
        signal.signal(number, catch)
    try:
        yield signals
    finally:
        for number in caught:
            signal.signal(number, handlers[number])


async def _until_stopped(signals: asyncio.Queue[int]) -> int:
    return 128 + await signals.get()  # as a shell reports it


def _progress(*, hidden: bool) -> Progress:
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    disable = hidden or not console.is_terminal
    return Progress(*columns, console=console, redirect_stdout=False, transient=True, disable=disable)
