"""`baton generate --input`: runs a file of prompts. However the run ends, every finished result is written out."""

import asyncio
import json
import signal
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton import BatonError
from baton.client.api_client import ApiClient
from baton.client.batches import ClientRetrier, run_all
from baton.client.errors import TransientError
from baton.terminal.input_line import InputLine, LineOutcome, Record
from baton.terminal.output_file import ResultFileWriter
from baton.terminal.text import warn
from baton_common.net.race import race

_MODELS_PATH = "/v1/models"
_PROBES_IN_TIMEOUT, _LONGEST_PROBE_S = 4, 30.0
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class StdoutResultWriter:
    """Prints results to standard output in the input's order, so that the two can be laid side by side."""

    how_to_resume = "With --output FILE, a run can be resumed."

    def __init__(self, lines: Sequence[InputLine]) -> None:
        self._unprinted = deque(lines)
        self._held: dict[int, Record] = {}  # results that wait for an earlier line to finish
        self.count, self.total = 0, len(lines)

    def begin(self, model: str | None) -> list[InputLine]:
        return list(self._unprinted)

    def add(self, line: InputLine, record: Record) -> None:
        self._held[line.number] = record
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
        self._ignored_fields = set[str]()  # the lists that have been warned of

    async def run(self, model: str | None) -> int:
        served, output = await self._served_model(), self._output
        model = model or served  # pinned in each request, in case the server restarts with another model
        lines = output.begin(model)
        if output.count:
            warn(f"{output.count} of {output.total} lines have their answers already.")
        with _progress(hidden=isinstance(output, StdoutResultWriter) and sys.stdout.isatty()) as progress:
            bar = progress.add_task("Generating", total=output.total, completed=output.count)

            def on_end(index: int, outcome: LineOutcome | BatonError) -> None:
                self._finish(lines[index], outcome)
                progress.advance(bar)

            await run_all((partial(self._ask, model, line) for line in lines), self._retrier, on_end)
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

    async def _ask(self, model: str | None, line: InputLine) -> LineOutcome:
        if line.problem is not None:
            return line.failure(line.problem, "invalid_request")
        return await line.ask(self._server, model)

    def _finish(self, line: InputLine, outcome: LineOutcome | BatonError) -> None:
        """A failure of the server is raised, so that it is not saved as a line's result."""
        if isinstance(outcome, TransientError):
            _give_up(str(outcome), self._retry_timeout_s)
        if isinstance(outcome, BatonError):
            raise outcome
        if outcome.error is not None:
            self._failed += 1
            warn(f"line {line.number}: {outcome.error}")
        if outcome.ignored_fields and outcome.ignored_fields not in self._ignored_fields:
            self._ignored_fields.add(outcome.ignored_fields)
            warn(f"line {line.number}: the server ignores {outcome.ignored_fields}, here and in any other line")
        self._output.add(line, outcome.record)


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
