"""Every load on every subject. They take turns, so that a drift in the machine's speed falls on each alike."""

import random
from collections import defaultdict

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.bench.sending import Round, send
from baton.bench.subject import Subject, Timing
from baton.bench.summary import Summary, summarize
from baton.bench.workload import Request
from baton.terminal.text import one_line
from common.latency import Limits


class Trial:
    def __init__(self, subjects: list[Subject], loads: dict[float | None, list[Request]]) -> None:
        self._subjects = subjects
        self._loads = loads  # by rate
        self._rounds = defaultdict[tuple[Subject, float | None], list[Round]](list)

    async def run(self, model: str | None, rounds: int, concurrency: int | None) -> None:
        for subject in self._subjects:
            await subject.warm_up(model)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        label, failures = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[failed]} failed")
        with Progress(label, *columns, failures, console=Console(stderr=True), refresh_per_second=2) as progress:
            total = rounds * len(self._subjects) * sum(map(len, self._loads.values()))
            task = progress.add_task("", total=total, failed=0)

            def count(timing: Timing) -> None:
                progress.update(task, advance=1, failed=progress.tasks[0].fields["failed"] + bool(timing.error))

            for rate, requests in list(self._loads.items()) * rounds:
                for subject in random.sample(self._subjects, len(self._subjects)):
                    progress.update(task, description=one_line(subject.name) + (f" at {rate:g}/s" if rate else ""))
                    self._rounds[subject, rate].append(await send(subject, requests, concurrency, count))

    def summaries(self, limits: Limits) -> list[Summary]:
        """Of the rounds that have ended."""
        pairs = [(subject, rate) for rate in self._loads for subject in self._subjects]
        return [summarize(*pair, self._rounds[pair], limits) for pair in pairs if self._rounds[pair]]
